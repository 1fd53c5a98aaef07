"""`gradmesh info`: what this installation would use, and why."""

import argparse
import math
import os
import platform
from importlib import metadata

lazy from threadpoolctl import threadpool_info

import gradmesh as gm
from gradmesh.cli.launch import find_mpiexec, is_open_mpi
from gradmesh.layout import job, launcher
from gradmesh.layout.machine import allowed_cores, cpu_quota
lazy from gradmesh.backends.native import disk_cache
lazy from gradmesh.backends.native.target import current_target


def _version(package: str, extra: str = "") -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f'not installed; pip install "gradmesh[{extra}]"'


def _process() -> str:
    found = launcher.detect()
    reason = found if isinstance(found, str) else f"by {found.size}"
    return f"{gm.process_index()} of {gm.process_count()} ({reason})"


def _cores() -> str:
    reasons = [f"the machine has {os.cpu_count()}", f"the affinity allows {len(allowed_cores())}"]
    if cpu_quota() < len(allowed_cores()):
        reasons.append(f"the quota {cpu_quota()}")
    if job.neighbours() > 1:
        reasons.append(f"{job.neighbours()} processes share them")
    return f"{job.core_count()} ({', '.join(reasons)})"


def _vectors() -> str:
    target, reason = current_target(), "the processor's widest"
    if job.common_target():
        reason = "the widest that all processes have"
    elif os.environ.get("GRADMESH_TARGET"):
        reason = "by GRADMESH_TARGET"
    return f"{8 * target.vector_bytes} bits for {target.cpu} ({reason})"


def _launcher() -> str:
    if not (path := find_mpiexec()):
        return "no mpiexec found"
    return f"{path} ({'Open MPI' if is_open_mpi(path) else 'taken to be like MPICH'})"


def _mpi() -> str:
    """The library that mpi4py finds, which can say so without being started."""
    try:
        import mpi4py

        mpi4py.rc(initialize=False)
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        return f'{str(error).splitlines()[0]}; pip install "gradmesh[mpi]"'
    vendor, version = MPI.get_vendor()
    return f"{vendor} {'.'.join(map(str, version))}, through {_version('mpi4py')}"


def run(options: argparse.Namespace) -> int:
    libraries = [x for x in threadpool_info() if x["user_api"] == "blas"]
    rows = {
        "gradmesh": gm.__version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "libraries": ", ".join(map(_version, ("numpy", "scipy", "llvmlite"))),
        "process": _process(),
        "cores": _cores(),
        "CPU quota": "none" if math.isinf(cpu_quota()) else f"{cpu_quota()} (by a control group)",
        "vectors": _vectors(),
        "BLAS": ", ".join(f"{x['internal_api']} {x['version']}" for x in libraries) or "unknown",
        "MPI": _mpi(),
        "launcher": _launcher(),
        "XLA": _version("jax", "xla"),
        "tables": _version("pyarrow", "data"),
        "code cache": disk_cache.location() or "off",
    }
    print("\n".join(f"{name:12}{value}" for name, value in rows.items()))
    return 0


def register(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(command=run)
