"""`gradmesh info`: what this installation would use."""

import argparse
import platform
from importlib import metadata

lazy from threadpoolctl import threadpool_info

import gradmesh as gm
from gradmesh.cli.launch import find_mpiexec
from gradmesh.layout.job import core_count
lazy from gradmesh.backends.native import disk_cache
lazy from gradmesh.backends.native.target import current_target


def _version(package: str, extra: str = "") -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f'not installed; pip install "gradmesh[{extra}]"'


def run(options: argparse.Namespace) -> int:
    host = current_target()
    libraries = [x for x in threadpool_info() if x["user_api"] == "blas"]
    rows = {
        "gradmesh": gm.__version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "libraries": ", ".join(map(_version, ("numpy", "scipy", "llvmlite"))),
        "cores": f"{core_count()} ({host.cpu}, {8 * host.vector_bytes}-bit vectors)",
        "BLAS": ", ".join(f"{x['internal_api']} {x['version']}" for x in libraries) or "unknown",
        "process": f"{gm.process_index()} of {gm.process_count()}",
        "MPI": f"{_version('mpi4py', 'mpi')}; launcher: {find_mpiexec() or 'none found'}",
        "XLA": _version("jax", "xla"),
        "tables": _version("pyarrow", "data"),
        "code cache": disk_cache.location() or "off",
    }
    print("\n".join(f"{name:12}{value}" for name, value in rows.items()))
    return 0


def register(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(command=run)
