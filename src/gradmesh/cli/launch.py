"""`gradmesh run`: a thin front for `mpiexec`."""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
from importlib.util import find_spec

from gradmesh.cli.arguments import at_least
from gradmesh.layout.launcher import MEMBER, SWITCH

_HOST = re.compile(r"\w[\w.@-]*(:\d+)?")
RESTARTS = "GRADMESH_RESTARTS"
# Open MPI reads other characters as patterns, and sets its own variables itself.
_FORWARDED = re.compile(r"(?!OMPI_|PMIX_|PRTE_|HOSTNAME$)\w+", re.ASCII)


def find_mpiexec() -> str | None:
    """The launcher that was installed with this Python comes first, since its MPI does too."""
    return shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec")


def is_open_mpi(mpiexec: str) -> bool:
    version = subprocess.run([mpiexec, "--version"], capture_output=True, text=True).stdout
    return "Open MPI" in version or "OpenRTE" in version


def _environment(options: argparse.Namespace) -> dict[str, str]:
    own = {name: value for name, value in os.environ.items() if name != MEMBER}
    # A process cannot see that one on another host has exited, so that one must say so.
    return ({SWITCH: "on"} if options.hosts else {}) | own | {RESTARTS: "0"}


def _as_mpich(options: argparse.Namespace) -> list[str]:
    """Open MPI would bind each process, count slots, and keep variables from other hosts."""
    placement = "node" if options.hosts and ":" not in options.hosts else "slot"
    words = ["--bind-to", "none", "--map-by", f"{placement}:OVERSUBSCRIBE"]
    names = filter(_FORWARDED.fullmatch, _environment(options)) if options.hosts else ()
    return [*words, *(word for name in names for word in ("-x", name))]


def _hosts(text: str) -> str:
    if not all(map(_HOST.fullmatch, text.split(","))):
        raise argparse.ArgumentTypeError(f"needs names such as a,b or a:2,b:2, got {text!r}")
    return text


def _command(options: argparse.Namespace) -> list[str]:
    if not os.path.exists(options.script):
        sys.exit(f"gradmesh run: no such script: {options.script}")
    program = [sys.executable, os.path.abspath(options.script), *options.arguments]
    if options.n == 1 and not options.hosts:
        return program
    if not find_spec("mpi4py") or not (mpiexec := find_mpiexec()):
        sys.exit('gradmesh run: a job of several processes needs MPI; pip install "gradmesh[mpi]"')
    if ":" in options.arguments:
        sys.exit(
            "gradmesh run: mpiexec would take the argument ':' as the start of another program"
        )
    hosts = ["-host", options.hosts] if options.hosts else []
    flags = _as_mpich(options) if is_open_mpi(mpiexec) else []
    return [mpiexec, "-n", str(options.n), *hosts, *flags, *program]


def _attempt(command: list[str], environment: dict[str, str], stops: list[int]) -> int:
    with subprocess.Popen(command, env=environment) as job:

        def stop(signal_number: int, _: object) -> None:
            stops.append(signal_number)
            job.send_signal(signal_number)

        for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(each, stop)
        status = job.wait()
    return 128 - status if status < 0 else status


def run(options: argparse.Namespace) -> int:
    command, stops = _command(options), list[int]()
    for number in range(options.max_restarts + 1):
        status = _attempt(command, _environment(options) | {RESTARTS: str(number)}, stops)
        if signal.SIGINT in stops:
            # Open MPI ends its processes by another signal, so they say nothing themselves.
            print("gradmesh run: the job was stopped by KeyboardInterrupt", file=sys.stderr)
        if stops or not status:
            return 128 + stops[0] if stops else 0
        is_last = number == options.max_restarts
        step = "" if is_last else f"; restart {number + 1} of {options.max_restarts}"
        killed = ", as when a process is killed by SIGKILL" * (status in (9, 128 + 9))
        print(f"gradmesh run: the job failed with status {status}{killed}{step}", file=sys.stderr)
    return status


def register(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-n", type=at_least(1), required=True, help="the number of processes")
    parser.add_argument("--hosts", type=_hosts, help="host names, separated by commas")
    parser.add_argument(
        "--max-restarts", type=at_least(0), default=0, help="start a failed job again this often"
    )
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    parser.set_defaults(command=run)
