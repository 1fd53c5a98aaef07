"""CSV as users save it gives the clean file's rows, or a message that names the cause."""

import csv
import io
import math

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from gradmesh.data import Dataset
from gradmesh.data.files import csv as reader, text as texts

CLEAN = 'id,price,name\n1,2.5,"Smith, J"\n2,3.0,Åse\n3,-1e3,Li\n'
COLUMNS = {"id": [1, 2, 3], "price": [2.5, 3.0, -1000.0], "name": ["Smith, J", "Åse", "Li"]}
SEMICOLONS = "id;price;name\n1;2,5;Smith, J\n2;3,0;Åse\n3;-1.000;Li\n"
nan = math.nan


@pytest.fixture(params=[1, 1 << 20], ids=["a chunk for each row", "one chunk"])
def read(request, tmp_path, monkeypatch):
    monkeypatch.setattr(texts, "CHUNK_LENGTH", request.param)
    monkeypatch.setattr(reader, "_COLUMN_LENGTH", 0)

    def read(text, name="table.csv", saved_as="utf-8", **options):
        (tmp_path / name).write_bytes(text.encode(saved_as))
        return columns_of(tmp_path / name, **options)

    return read


def columns_of(path, **options):
    (batch,) = Dataset.from_files(path, **options).batch(10**6)
    return {name: column.tolist() for name, column in batch.items()}


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n" + CLEAN.replace("\n2", "\n  \n\n2") + ",,\n,,\n",
        CLEAN[:-1],
        CLEAN.replace("\n", ",\n"),
        SEMICOLONS,
        SEMICOLONS.replace("2,5", "2.5")
        .replace("3,0", "3")
        .replace(".000", "000")
        .replace(";", "\t"),
        "Report\n" + CLEAN,
        "Prices, May\n" + CLEAN,
        "Prices in May,,\n,,\n" + CLEAN,
        "Rows,3\nYear,2024\n\n" + CLEAN,
        "Report, May 2024\n\n" + SEMICOLONS,
        "# by id, price, name\n#more\n" + CLEAN.replace("\n2", "\n# a, b, c\n#so\n2") + "# end",
        "# " + CLEAN,
        "sep=,\n" + CLEAN,
        "sep=;\r\n" + SEMICOLONS,
        "```csv\n" + CLEAN + "```\n",
        'id, price, name\n1, 2.5, "Smith, J"\n2, 3.0, Åse\n3, \u22121e3, Li\n',
        ' id  price  name\n  1    2.5  "Smith, J"\n  2    3.0  Åse  \n  3  -1000  Li\n',
        '"id","price","name"\n"1","2.5","Smith, J"\n"+2","3","Åse"\n"3","-1,000.0","Li"\n',
    ],
)
def test_other_forms_read_as_the_clean_one(read, text):
    assert repr(read(text, name="TABLE [1].CSV")) == repr(COLUMNS)


def test_utf_16_is_known_by_its_mark(read):
    assert read(CLEAN, saved_as="utf-16") == read("\ufeff" + CLEAN, saved_as="utf-16-be") == COLUMNS


@pytest.mark.parametrize("suffix", texts.COMPRESSIONS)
def test_compressed_files(tmp_path, suffix):
    path, data = tmp_path / f"a.csv{suffix}", texts.COMPRESSIONS[suffix].compress(CLEAN.encode())
    path.write_bytes(data)
    assert columns_of(path) == COLUMNS
    path.write_bytes(data[:-5])
    with pytest.raises(ValueError, match="damaged"):
        columns_of(path)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            'y,t\n1,"Great film\n0,bad\n1,fine\n',
            {"y": [1, 0, 1], "t": ['"Great film', "bad", "fine"]},
        ),
        ('y\tt\n1\t"a\n0\t"b" c\n1\t5" d\n', {"y": [1, 0, 1], "t": ['"a', '"b" c', '5" d']}),
        ('y,t\n1,"a\n\n# b ""c"""\n0,5" d\n', {"y": [1, 0], "t": ['a\n\n# b "c"', '5" d']}),
        ("y,t\n1,'tis\n0,cats'\n1,C# #1\n", {"y": [1, 0, 1], "t": ["'tis", "cats'", "C# #1"]}),
        ("x,y\n1.0,4.0\n,\n3.0,6.0\n", {"x": [1.0, nan, 3.0], "y": [4.0, nan, 6.0]}),
        ('y\n1\n""\n\n \n3\n""\n', {"y": [1.0, nan, 3.0]}),
        ("x,y\n,\n1,a\n", {"x": [nan, 1.0], "y": ["", "a"]}),
        ("id\n1152921504606846977\n2\n", {"id": [2**60 + 1, 2]}),
        ('code,y\n"007",0\n"07",0.5\n', {"code": ["007", "07"], "y": [0.0, 0.5]}),
        ("code\n0x1F\n12\n", {"code": ["0x1F", "12"]}),
        ("land,2020,2021\nDE,1,2\n", {"land": ["DE"], "2020": [1], "2021": [2]}),
        ("Report\nland,2020\nDE,1\n", {"land": ["DE"], "2020": [1]}),
        ("#so,far\nx,y\n1,2\n", {"x": [1], "y": [2]}),
        ("0,1,label\n0.5,2,a\n", {"0": [0.5], "1": [2], "label": ["a"]}),
        ("id,5,10\n1,2,3\n", {"id": [1], "5": [2], "10": [3]}),
        (",0\n0,7\n1,8\n", {"index": [0, 1], "0": [7, 8]}),
        (",index,x\n0,5,7\n", {"level_0": [0], "index": [5], "x": [7]}),
        (",x\n,7\n", {"x": [7]}),
        ("# x,y\n1.0e+00 2.0e+00\n3.0e+00 4.0e+00\n", {"x": [1.0, 3.0], "y": [2.0, 4.0]}),
        ("# x y\n0 1\n2 3\n", {"x": [0, 2], "y": [1, 3]}),
        ("# x\n1\n2\n", {"x": [1, 2]}),
        ("#,hue\n1,#fff\n", {"#": [1], "hue": ["#fff"]}),
        ("hue,n\n#fff,1\n# 2,2\n", {"hue": ["#fff", "# 2"], "n": [1, 2]}),
        ("x\n1\nA\n2\nB7\n3\n", {"x": ["1", "A", "2", "B7", "3"]}),
        ('x\n1\n"Once upon\na time"\n7\n', {"x": ["1", "Once upon\na time", "7"]}),
        ("day\n13.01.2024\n1.2.24\n", {"day": ["13.01.2024", "1.2.24"]}),
        ("text\na;b\nc;d\n", {"text": ["a;b", "c;d"]}),
        ("my text\nso good\nNA\n", {"my text": ["so good", "NA"]}),
        ("a, kg;b, m\n1,5;2,5\n", {"a, kg": [1.5], "b, m": [2.5]}),
        ("n;x\n12.000;0,5\n7;1\xa0234,5\n", {"n": [12000, 7], "x": [0.5, 1234.5]}),
        ("n;x\n1.500;2\n", {"n": [1.5], "x": [2]}),
        ("a,b\nTRUE,true\nfalse,\n", {"a": [True, False], "b": [1.0, nan]}),
    ],
)
def test_values(read, text, expected):
    assert repr(read(text)) == repr(expected)


@pytest.mark.parametrize(
    ("text", "words", "options", "expected"),
    [
        ('"t"\n"a\nb\n', "line 2 .*quoted=False", {"quoted": False}, {'"t"': ['"a', "b"]}),
        (
            'y\tt\n1\t"a\n0\t5"\n',
            "line 2 .*quoted=False",
            {"quoted": False},
            {"y": [1, 0], "t": ['"a', '5"']},
        ),
        ('y\tt\n1\t"a\n0\t5"\n', "quoted=True", {"quoted": True}, {"y": [1], "t": ["a\n0\t5"]}),
        ("id,y\n1152921504606846977,1\n,2\n", "'id' have gaps", {"columns": ["y"]}, {"y": [1, 2]}),
        (
            "id\n1152921504606846977\nNaN\n",
            "'id' have gaps",
            {"dtypes": {"id": float}},
            {"id": [2.0**60, nan]},
        ),
        (f"id\n{2**64 - 1}\n", "'id' fit no int64", {"dtypes": {"id": "u8"}}, {"id": [2**64 - 1]}),
        ("x\n1\n2\noops\n", "row 3 has 'oops'", {"missing": ["oops", "2"]}, {"x": [1.0, nan, nan]}),
        ("x\n$1\n$2\n", r"row 1 has '\$1'", {"dtypes": {"x": str}}, {"x": ["$1", "$2"]}),
        ('x\n"1,234"\n', "decimal=',' or thousands=','", {"thousands": ","}, {"x": [1234]}),
        ('x\n"1,2"\n', "decimal=','", {"decimal": ","}, {"x": [1.2]}),
        (
            "Al,1990\nBo,1985\n",
            "names=",
            {"names": ["a", "b"]},
            {"a": ["Al", "Bo"], "b": [1990, 1985]},
        ),
        (
            "t,n\na,1\nTotal,1\n,\n",
            "skip_totals=True",
            {"skip_totals": True},
            {"t": ["a"], "n": [1]},
        ),
        ("n,m\n1,2\nSum,2\n", "skip_totals=True", {"skip_totals": True}, {"n": [1], "m": [2]}),
        ("t\na\ntotal\n", "skip_totals=False", {"skip_totals": False}, {"t": ["a", "total"]}),
        ("5,10\n1,2\n", "skip_rows=0", {"skip_rows": 0}, {"5": [1], "10": [2]}),
        ("tags\na,b\nc,d\n", "skip_rows=1", {"skip_rows": 1}, {"a": ["c"], "b": ["d"]}),
        ("# a,b\nc,d\n", "skip_rows=0", {"skip_rows": 0}, {"a": ["c"], "b": ["d"]}),
        ("a b\nroom 1\n", "one column", {"delimiter": ","}, {"a b": ["room 1"]}),
        ("a b\nroom 1\n", "delimiter=' '", {"delimiter": " "}, {"a": ["room"], "b": [1]}),
        ("t\na, b\nc\n", "line 3|line 2", {"delimiter": "\t"}, {"t": ["a, b", "c"]}),
    ],
)
def test_a_refusal_names_the_argument_that_reads_the_file(read, text, words, options, expected):
    with pytest.raises(ValueError, match=rf"table\.csv.*({words})"):
        read(text)
    assert repr(read(text, **options)) == repr(expected)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("x,y\n1,2\n3,4,5\n6,7,8\n", "line 3"),
        ("x;y\n1;2;3\n4;5;6\n", "line 2"),
        ("x,y\n1,2\n\n3\n4,5\n", "line 4"),
        ("x,y\n1,2\n#N/A,3\n#DIV/0!,4\n5,6\n", "#DIV/0!"),
        ("x,y\n1,2\n3,4\nTotal,6\n", "Total"),
        ("city  n\nNew York  1\nRome  2\n", "line 2"),
        ("x,x\n1,2\n", "two columns"),
        ("x,\n1,2\n", "no name"),
        ("0,1,cat\n1,0,cat\n", "names="),
        ("", "empty"),
    ],
)
def test_no_row_is_dropped_to_make_a_table(read, text, words):
    with pytest.raises(ValueError, match=words):
        read(text)


def test_the_arguments(read):
    with pytest.raises(ValueError, match="encoding="):
        read(CLEAN, saved_as="cp1252")
    assert read(CLEAN, saved_as="cp1252", encoding="cp1252") == COLUMNS
    assert read(SEMICOLONS, delimiter=";", decimal=",", thousands=".") == COLUMNS
    assert read("a\nb\n" + CLEAN, skip_rows=3, names=list(COLUMNS)) == COLUMNS
    assert read(CLEAN.replace("\n2", "\n,,\n2"), skip_empty_rows=True) == COLUMNS
    assert read("a b c\n1  x\n", delimiter=" ", columns=["c", "a"]) == {"c": ["x"], "a": [1]}
    assert read("a,b\n07,1\n", dtypes={"a": int, "b": bool}) == {"a": [7], "b": [True]}


def test_a_late_cell_decides_for_every_batch(tmp_path):
    rows = [f"{n}\t1\tsome words to fill a line\n" for n in range(50_000)]
    rows[40_000:40_001] = ['40000\t0.5\t"Great film\n']
    (tmp_path / "a.tsv").write_text("".join(["n\tx\ttext\n", *rows]))
    batches = list(Dataset.from_files(tmp_path / "a.tsv").batch(1000))
    assert np.concatenate([batch["n"] for batch in batches]).tolist() == list(range(50_000))
    assert (batches[0]["x"].dtype, batches[40]["text"][0]) == (np.float64, '"Great film')


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.text("a1 ,;\t|\"'#\n\\é", max_size=8), min_size=1, max_size=8),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from([1, 20, 1000]),
)
def test_whatever_python_writes_comes_back(tmp_path_factory, cells, delimiter, quoting, chunk):
    text, path = io.StringIO(), tmp_path_factory.getbasetemp() / "written.csv"
    rows = [("n", "text"), *enumerate(cells)]
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows(rows)
    path.write_bytes(text.getvalue().encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(texts, "CHUNK_LENGTH", chunk)
        patch.setattr(reader, "_COLUMN_LENGTH", 0)
        found = columns_of(path, dtypes={"text": str}, quoted=True)
    assert found == {"n": list(range(len(cells))), "text": cells}
