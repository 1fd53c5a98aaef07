"""Files as users save them give the clean file's rows, or a message that names the cause."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gradmesh.data import Dataset

CLEAN = 'id,price,name\n1,2.5,"Smith, J"\n2,3.0,Åse\n3,-1e3,Li\n'
COLUMNS = {"id": [1, 2, 3], "price": [2.5, 3.0, -1000.0], "name": ["Smith, J", "Åse", "Li"]}
SEMICOLONS = "id;price;name\n1;2,5;Smith, J\n2;3,0;Åse\n3;-1000;Li\n"


def read(path, **options):
    (batch,) = Dataset.from_files(path, **options).batch(100)
    return {name: column.tolist() for name, column in batch.items()}


def written(folder, text, encoding="utf-8", name="table.csv"):
    (folder / name).write_bytes(text.encode(encoding))
    return folder / name


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "\n" + CLEAN.replace("\n2", "\n,,\n\n2") + ",,\n",
        CLEAN[:-1],
    ],
)
def test_a_spreadsheets_csv_reads_as_the_clean_one(tmp_path, text):
    assert read(written(tmp_path, text, name="TABLE.CSV")) == COLUMNS


@pytest.mark.parametrize(
    ("text", "encoding", "words", "options"),
    [
        (SEMICOLONS, "utf-8", "delimiter=';'", {"delimiter": ";", "decimal": ","}),
        (CLEAN, "cp1252", "encoding=", {"encoding": "cp1252"}),
        (CLEAN, "utf-16", "encoding=", {"encoding": "utf-16"}),
        ("Prices in May,,\n" + CLEAN, "utf-8", "skip_rows=1", {"skip_rows": 1}),
        (CLEAN.split("\n", 1)[1], "utf-8", "names=", {"names": list(COLUMNS)}),
    ],
)
def test_other_forms_name_the_argument_that_reads_them(tmp_path, text, encoding, words, options):
    path = written(tmp_path, text, encoding)
    with pytest.raises(ValueError, match=words) as caught:
        read(path)
    assert "table.csv" in str(caught.value)
    assert read(path, **options) == COLUMNS


def test_dates_with_dots_are_text_not_grouped_numbers(tmp_path):
    days = ["13.01.2024", "1.2.24"]
    assert read(written(tmp_path, "\n".join(["day", *days]))) == {"day": days}


def test_a_late_fraction_decides_the_dtype_of_every_batch(tmp_path):
    dataset = Dataset.from_files(written(tmp_path, "x\n" + "1\n" * 200_000 + "0.5\n")).batch(10)
    assert next(iter(dataset))["x"].dtype == np.float64


@pytest.mark.parametrize("suffix", ["npy", "npz", "parquet", "csv"])
def test_several_files_shuffle_and_resume(tmp_path, suffix):
    for number, values in enumerate(np.array_split(np.arange(1000), 3)):
        path = tmp_path / f"part{number}.{suffix}"
        {
            "npy": lambda: np.save(path, np.array(values, [("x", "i8")])),
            "npz": lambda: np.savez_compressed(path, x=values),
            "parquet": lambda: pq.write_table(pa.table({"x": values}), path, row_group_size=50),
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
        Dataset.from_files(written(tmp_path, CLEAN, name="d.parquet"))
