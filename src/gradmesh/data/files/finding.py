"""From paths, patterns and folders to open files of one format."""

import glob
import importlib.util
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from gradmesh.data.files.arrays import open_arrays
from gradmesh.data.files.base import File, unreadable
lazy from gradmesh.data.files.csv import open_csv
lazy from gradmesh.data.files.json_lines import JsonLinesFile
lazy from gradmesh.data.files.tables import ArrowFile, ParquetFile, open_tables

_FORMATS = {
    "npy": r"npy",
    "npz": r"npz",
    "Parquet": r"parquet|pq",
    "Arrow": r"arrows?|feather|ipc",
    "CSV": r"(csv|tsv|txt)(\.(gz|bz2|xz|zst))?",
    "JSON Lines": r"(jsonl?|ndjson)(\.(gz|bz2|xz|zst))?",
}
# What lies beside the data in a folder, from the surest to the least sure.
_NOTES = (r"(?i)readme|licen[cs]e|.*\.(md|ya?ml)", r"(?i).*\.txt", r"(?i).*\.json")


def _files_in(folder: str) -> list[Path]:
    found = [Path(folder, x) for x in sorted(glob.glob("**", root_dir=folder, recursive=True))]
    # Spark, for one, keeps its own files under names that start so.
    paths = [
        path
        for path in found
        if not any(x.startswith("_") and "=" not in x for x in path.relative_to(folder).parts)
    ]
    paths = [path for path in paths if not path.is_dir()]
    for notes in _NOTES:
        paths = [path for path in paths if not re.fullmatch(notes, path.name)] or paths
    return paths


def _matches(pattern: str | os.PathLike[str]) -> tuple[Path, list[Path]]:
    """The folder that the pattern names, and the files that it means."""
    text = os.path.abspath(os.path.expanduser(pattern))
    # A name such as "run[1].csv" means itself where that file exists.
    root = next(x for x in [Path(text), *Path(text).parents] if os.path.exists(x))
    if root == Path(text):
        root, paths = (root, _files_in(text)) if root.is_dir() else (root.parent, [root])
    else:
        names = glob.glob(os.path.relpath(text, root), root_dir=root, recursive=True)
        paths = [root / name for name in sorted(names) if not (root / name).is_dir()]
    if not paths:
        raise FileNotFoundError(f"from_files found no file that matches {text!r}")
    return root, paths


def _format_of(path: Path) -> str:
    for name, endings in _FORMATS.items():
        if re.search(rf"(?i)\.({endings})$", path.name):
            return name
    raise unreadable(
        str(path), "its name needs to end in .npy, .npz, .parquet, .arrow, .csv or .jsonl"
    )


def _keys(folders: Path) -> dict[str, str]:
    """The columns that folders such as `label=cat` give their files."""
    pairs = (part.replace("__HIVE_DEFAULT_PARTITION__", "").split("=", 1) for part in folders.parts)
    return {unquote(pair[0]): unquote(pair[1]) for pair in pairs if len(pair) == 2}


def open_files(
    pattern: Any, columns: Sequence[str] | None, csv: Mapping[str, Any]
) -> Sequence[File]:
    patterns = [pattern] if isinstance(pattern, str | os.PathLike) else list(pattern)
    if not patterns:
        raise FileNotFoundError("from_files needs at least one file, got an empty list")
    if columns is not None and (isinstance(columns, str) or not len(columns)):
        raise TypeError(f"from_files needs a list of names as columns=, got {columns!r}")
    columns = None if columns is None else list(dict.fromkeys(columns))
    roots, found = zip(*map(_matches, patterns), strict=True)
    paths, root = list(itertools.chain(*found)), os.path.commonpath(roots)
    kind = _format_of(paths[0])
    for path in paths:
        if _format_of(path) != kind:
            raise unreadable(str(path), f"it is not {kind} as {paths[0]} is; narrow the pattern")
    if csv and kind != "CSV":
        raise TypeError(f"from_files takes no {', '.join(csv)} for {kind} files like {paths[0]}")
    if kind in ("npy", "npz"):
        return open_arrays(list(map(str, paths)), columns, is_archive=kind == "npz")
    if importlib.util.find_spec("pyarrow") is None:
        raise ImportError(f'from_files needs pyarrow for {kind}: pip install "gradmesh[data]"')
    keyed = [(str(path), _keys(path.parent.relative_to(root))) for path in paths]
    if kind == "CSV":
        return open_csv(keyed, columns, csv)
    tables = {"Parquet": ParquetFile, "Arrow": ArrowFile, "JSON Lines": JsonLinesFile}
    return open_tables(tables[kind], keyed, columns)
