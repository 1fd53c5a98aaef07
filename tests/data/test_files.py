"""Files as users save them give the clean file's rows, or a message that names the cause."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.feather as feather
import pyarrow.parquet as pq
import pytest

from gradmesh.data import Dataset
from gradmesh.data.files import text as texts


def read(path, **options):
    (batch,) = Dataset.from_files(path, **options).batch(100)
    return {name: column.tolist() for name, column in batch.items()}


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def plain(x):
    """A row in Python's types, with None for NaN."""
    if isinstance(x, dict):
        return {key: plain(value) for key, value in x.items()}
    if isinstance(x, tuple):
        return tuple(map(plain, x))
    if isinstance(x, np.ndarray):
        return list(map(plain, x))
    return None if x != x else x.item() if isinstance(x, np.generic) else x


def rows(path, **options):
    """The rows, which the temporary copy of a shuffle must also keep."""
    dataset = Dataset.from_files(path, **options)
    found = list(map(plain, dataset))
    assert sorted(map(repr, map(plain, dataset.shuffle(0)))) == sorted(map(repr, found))
    assert dataset.cardinality == len(found)
    return found


def written(folder, text, encoding="utf-8", name="table.jsonl"):
    (folder / name).write_bytes(text.encode(encoding))
    return folder / name


@pytest.mark.parametrize("suffix", ["npy", "npz", "parquet", "feather", "jsonl", "csv"])
def test_several_files_shuffle_and_resume(tmp_path, suffix, monkeypatch):
    monkeypatch.setattr(texts, "CHUNK_LENGTH", 500)
    for number, values in enumerate(np.array_split(np.arange(1000), 3)):
        path = tmp_path / f"part{number}.{suffix}"
        {
            "npy": lambda: np.save(path, np.array(values, [("x", "i8")])),
            "npz": lambda: np.savez_compressed(path, x=values),
            "parquet": lambda: pq.write_table(pa.table({"x": values}), path, row_group_size=50),
            "feather": lambda: feather.write_feather(pa.table({"x": values}), path, chunksize=50),
            "jsonl": lambda: path.write_text(lines({"x": x} for x in values.tolist())),
            "csv": lambda: np.savetxt(path, values, "%d", header="x", comments=""),
        }[suffix]()
    files = Dataset.from_files(tmp_path / f"*.{suffix}")
    assert np.concatenate([x["x"] for x in files.batch(64)]).tolist() == list(range(1000))
    for dataset in (files.batch(64), files.shuffle(0).batch(64)):
        first, second = iter(dataset), iter(dataset)
        begun = [next(first)["x"] for _ in range(7)]
        second.restore(first.state())
        rest = [batch["x"] for batch in second]
        assert np.array_equal(np.concatenate(rest), np.concatenate([batch["x"] for batch in first]))
        assert sorted(np.concatenate(begun + rest)) == list(range(1000))


def test_bad_files_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="nothing"):
        Dataset.from_files(tmp_path / "nothing*.csv")
    np.save(tmp_path / "a.npy", np.zeros((2, 3)))
    np.save(tmp_path / "b.npy", np.zeros((2, 4)))
    with pytest.raises(ValueError, match=r"b\.npy"):
        Dataset.from_files(tmp_path / "*.npy")
    np.save(tmp_path / "c.npy", np.array([{}, {}]))
    with pytest.raises(ValueError, match="pickled"):
        Dataset.from_files(tmp_path / "c.npy")
    with pytest.raises(ValueError, match=r"d\.parquet"):
        Dataset.from_files(written(tmp_path, "x\n1\n", name="d.parquet"))


@pytest.mark.filterwarnings("ignore:Stored array in format")
@pytest.mark.parametrize("names", [["温度", "é"], [f"field_{n}" for n in range(600)]])
def test_any_header_that_numpy_writes(tmp_path, names):
    table = np.array([tuple(range(len(names)))] * 2, [(name, "f4") for name in names])
    np.save(tmp_path / "a.npy", table)
    np.savez(tmp_path / "a.npz", table=table)
    expected = {name: n for n, name in enumerate(names)}
    assert rows(tmp_path / "a.npy") == [expected] * 2
    assert rows(tmp_path / "a.npz") == [{"table": expected}] * 2


NESTED = [
    {"n": 1, "ids": [1, None], "meta": {"a": 1, "ok": True}, "day": "2024-01-13", "grid": [[1]]},
    {"n": None, "ids": None, "meta": {"a": None, "ok": None}, "day": None, "grid": [[], [2, 3]]},
    {"n": 3, "ids": [], "meta": {"a": 2, "ok": False}, "day": "2024-01-14", "grid": []},
]


def write_stream(table, path):
    with pa.ipc.new_stream(path, table.schema) as stream:
        stream.write_table(table, 1)


WRITERS = {
    "a.parquet": pq.write_table,
    "b.parquet": lambda table, path: pq.write_table(table, path, 1, write_statistics=False),
    "a.feather": feather.write_feather,
    "a.arrow": write_stream,
    "a.jsonl": lambda table, path: path.write_text(lines(table.to_pylist())),
}


@pytest.mark.parametrize("name", WRITERS)
def test_nulls_at_any_depth(tmp_path, name, monkeypatch):
    monkeypatch.setattr(texts, "CHUNK_LENGTH", 1)
    WRITERS[name](pa.Table.from_pylist(NESTED), tmp_path / name)
    assert rows(tmp_path / name) == NESTED
    first = next(iter(Dataset.from_files(tmp_path / name)))
    assert (first["meta"]["a"].dtype, first["grid"].dtype) == (np.float64, np.int64)


@pytest.mark.parametrize("name", WRITERS)
def test_long_integers_are_exact_or_refused(tmp_path, name):
    WRITERS[name](pa.table({"id": [2**60 + 1, None], "y": [2**60 + 1, 2]}), tmp_path / name)
    assert rows(tmp_path / name, columns=["y"]) == [{"y": 2**60 + 1}, {"y": 2}]
    with pytest.raises(ValueError, match="'id': it has gaps"):
        rows(tmp_path / name)


def test_a_map_is_a_list_of_pairs(tmp_path):
    pairs = [[("a", 1), ("b", None)], None, []]
    table = pa.table({"m": pa.array(pairs, pa.map_(pa.string(), pa.int32()))})
    pq.write_table(table, tmp_path / "a.parquet")
    assert rows(tmp_path / "a.parquet") == table.to_pylist()


def test_row_groups_count_where_the_footer_says_zero(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"x": range(6)}), path, store_schema=False)
    # In Thrift's compact form: the count of 6, and then the list of one row group.
    path.write_bytes(path.read_bytes().replace(b"\x16\x0c\x19\x1c\x19", b"\x16\x00\x19\x1c\x19"))
    assert pq.read_metadata(path).num_rows == 0
    assert read(path) == {"x": list(range(6))}


def test_partitions_and_unnamed_dates_are_columns(tmp_path):
    days = np.arange(3).astype("M8[ms]")
    table = {"x": [1, 2, 3], "label": ["a/b", "c", None], "year": [9, 10, 10]}
    folder = tmp_path / "run=[1] 'x'"
    pq.write_to_dataset(pa.table(table | {"__index_level_0__": days}), folder, ["label", "year"])
    for name in ("_SUCCESS", ".part.crc", "README.md", "dataset_info.json"):
        (folder / name).write_text("")
    for pattern in (folder, folder / "**" / "*.parquet", sorted(folder.rglob("*.parquet"))):
        found = sorted(rows(pattern), key=lambda row: row["x"])
        assert {key: [row[key] for row in found] for key in found[0]} == table | {
            "index": days.tolist()
        }
    assert sorted(read(folder, columns=["year"])["year"]) == [9, 10, 10]
    (folder / "more.zip").write_text("")
    with pytest.raises(ValueError, match=r"more\.zip"):
        Dataset.from_files(folder)


RECORDS = [{"a.b": 1, "x'; --": "é"}, {"a.b": 2.5, "x'; --": "2024-01-13"}]


@pytest.mark.parametrize("chunk", [1, 1000])
@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + lines(RECORDS).replace("\n", "\r\n\n  \n"),
        "// notes\n" + lines(RECORDS).replace("\n", ",\n"),
        json.dumps(RECORDS, indent=1),
        "".join(json.dumps(record, indent=1) for record in RECORDS),
    ],
)
def test_json_as_people_save_it(tmp_path, text, chunk, monkeypatch):
    monkeypatch.setattr(texts, "CHUNK_LENGTH", chunk)
    assert rows(written(tmp_path, text)) == RECORDS


def test_fields_that_json_lines_leave_out(tmp_path, monkeypatch):
    monkeypatch.setattr(texts, "CHUNK_LENGTH", 1)
    path = written(tmp_path, lines([{"x": 1}, {}, {"x": 3, "y": {"z": 4}}]))
    nothing = {"z": None}
    assert rows(path) == [
        {"x": 1, "y": nothing},
        {"x": None, "y": nothing},
        {"x": 3, "y": {"z": 4}},
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"x": 1}\n{"x": 2\n{"x": 3}\n', "line 2"),
        ('{"x": {}}\n', "empty objects"),
        ('{"x": 1}\n{"x": ', "line 2"),
        ('{"x": 1}\nnull\n', "line 2"),
        ('null\n{"x": 1}\n', "line 1"),
        ('[{"x": 1}]\n[{"x": 2}]\n', "line 1"),
        ('{"x": 1}\n{"x": "a"}\n', r"column 'x': it mixes \[1, 'a'\]"),
        ('{"x": 18446744073709551615}\n', "column 'x'"),
        ("", "empty"),
    ],
)
def test_bad_json_is_named(tmp_path, text, words):
    with pytest.raises(ValueError, match=words):
        rows(written(tmp_path, text))


def test_json_with_pythons_nan_and_infinity(tmp_path):
    path = written(tmp_path, lines({"x": x, "y": [x]} for x in (1, np.nan, -np.inf)))
    assert rows(path) == [{"x": x, "y": [x]} for x in (1, None, -np.inf)]


def test_a_field_of_several_types_can_be_left_out(tmp_path):
    path = written(tmp_path, lines([{"x": 1, "y": 1}, {"x": "a", "y": 2}]))
    assert read(path, columns=["y"]) == {"y": [1, 2]}


@pytest.mark.parametrize(("name", "text"), [("a.csv", "x\n1\n2\n"), ("a.jsonl", '{"x": 1}\n' * 2)])
@pytest.mark.parametrize("more", [-1, 1])
def test_a_file_that_changes_is_noticed(tmp_path, name, text, more):
    dataset = Dataset.from_files(written(tmp_path, text, name=name))
    parts = text.splitlines(keepends=True)
    written(tmp_path, "".join([*parts, parts[-1]][: len(parts) + more]), name=name)
    with pytest.raises(ValueError, match="changed"):
        list(dataset)
