"""Where the time of one compiled call went."""

import json
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gradmesh.backends.lowered import Lowered
from gradmesh.errors import LayoutError
from gradmesh.ir import Constant
from gradmesh.layout.job import process_index
from gradmesh.transforms.effects import has_callbacks
lazy from gradmesh.backends.native.executable import NativeExecutable


class Row(NamedTuple):
    """The work of one kind from one line. `seconds` and `runs` are averages over the threads."""

    kind: str
    source: str
    seconds: float
    runs: float


class Profile:
    """Print it for a table, or `save` it as a trace.

    Attributes:
        rows: The kernels, products, collectives and Python calls of each line, slowest first.
            A fused kernel counts for the first of its lines, and a collective includes its wait.
    """

    def __init__(self, lowered: Lowered, inputs: Sequence[Constant]) -> None:
        if lowered.mesh.backend != "native":
            raise LayoutError("profile needs the native backend; on XLA, use jax.profiler")
        executable = NativeExecutable(lowered, timed=True)
        if not has_callbacks(lowered.program):
            # A first run spends much of its time on touching new pages.
            executable(lowered.with_copies(inputs))
            for words in executable.workspaces[0].timings:
                words[:] = 0
        executable(lowered.with_copies(inputs))
        timings, threads = executable.workspaces[0].timings, executable.image.threads
        nanoseconds, runs = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
        self._events: list[Any] = []
        for number, (words, thread) in enumerate(zip(timings, threads, strict=True)):
            first = 1 + 2 * len(thread.timed)
            for key, (total, count) in zip(
                thread.timed, words[1:first].reshape(-1, 2), strict=True
            ):
                nanoseconds[key] += int(total)
                runs[key] += int(count)
            events = words[first : first + 3 * words[0]].reshape(-1, 3).tolist()
            self._events += [(number, *thread.timed[n], start, end) for n, start, end in events]
        self.rows = [
            Row(*key, total / 1e9 / len(threads), runs[key] / len(threads))
            for key, total in nanoseconds.most_common()
            if runs[key]
        ]

    def __repr__(self) -> str:
        total = sum(row.seconds for row in self.rows) or 1
        lines = [f"{'ms':>10} {'share':>6} {'runs':>9}  {'kind':12} source"]
        lines += [
            f"{row.seconds * 1e3:10.3f} {row.seconds / total:6.1%} {row.runs:9,.0f}  "
            f"{row.kind:12} {os.path.basename(row.source)}"
            for row in self.rows
        ]
        return "\n".join(lines)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the Trace Event JSON that Perfetto opens: each thread's first 100,000 events."""
        events = [
            {
                "name": f"{kind} {os.path.basename(source)}",
                "cat": kind,
                "ph": "X",
                "ts": start / 1e3,
                "dur": (end - start) / 1e3,
                "pid": process_index(),
                "tid": thread,
                "args": {"source": source},
            }
            for thread, kind, source, start, end in self._events
        ]
        Path(path).write_text(json.dumps({"traceEvents": events}), "utf-8")
