"""The file that says what a checkpoint holds. Replacing it is what commits a save."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

from gradmesh.errors import CheckpointError
from gradmesh.storage.errors import Missing, damaged
from gradmesh.storage.folders import sync_folder

NAME = "index.json"
FORMAT, VERSION = "gradmesh checkpoint", 1
MOST_BYTES = 1 << 30
# Each save has a token of its own, so it never touches the files of the one before.
SHARD_NAME = re.compile(r"shard-[0-9a-f]{16}-\d+\.safetensors")
DRAFT_NAME = re.compile(r"index-[0-9a-f]{16}\.draft")


def shard_name(token: str, process: int) -> str:
    return f"shard-{token}-{process}.safetensors"


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def commit(folder: Path, token: str, content: dict[str, Any]) -> None:
    draft = folder / f"index-{token}.draft"
    with open(draft, "x", encoding="utf-8") as file:
        file.write(
            json.dumps(
                {
                    "format": FORMAT,
                    "version": VERSION,
                    "sha256": _digest(content),
                    "content": content,
                }
            )
        )
        file.flush()
        os.fsync(file.fileno())
    # The shards' names must be on the disk before the index that needs them.
    sync_folder(folder)
    draft.replace(folder / NAME)
    sync_folder(folder)


def read(folder: Path) -> dict[str, Any]:
    path = folder / NAME
    if not path.is_file():
        raise Missing(f"load found no checkpoint in {folder}: it has no {NAME}")
    if path.stat().st_size > MOST_BYTES:
        raise damaged(path, f"an index has at most {MOST_BYTES:,} bytes")
    try:
        index = json.loads(path.read_bytes())
        if index["format"] != FORMAT:
            raise ValueError(f"its format is {index['format']!r}")
        if index["version"] > VERSION:
            raise CheckpointError(
                f"load reads checkpoints up to version {VERSION}, but {folder} has the newer "
                "version "
                f"{index['version']}; upgrade gradmesh"
            )
        if index["version"] != VERSION or index["sha256"] != _digest(index["content"]):
            raise ValueError("its checksum fails")
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise damaged(path, repr(error)) from None
    content: dict[str, Any] = index["content"]
    return content


def shard_path(folder: Path, name: str) -> Path:
    """Where a file that an index names is, which must be in the index's own folder."""
    if not SHARD_NAME.fullmatch(name):
        raise damaged(folder / NAME, f"it names {name!r}, which is no shard file of this folder")
    path = folder / name
    # A link may lead only where the index's own does, as in a cache of linked files.
    if path.resolve().parent not in (folder.resolve(), (folder / NAME).resolve().parent):
        raise damaged(path, "it is a link to a file outside the checkpoint")
    return path
