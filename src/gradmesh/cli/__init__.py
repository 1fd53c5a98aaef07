"""The command line."""

import argparse
from collections.abc import Sequence

from gradmesh.cli import demo, info, launch


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="gradmesh")
    commands = parser.add_subparsers(required=True, metavar="command")
    demo.register(commands.add_parser("demo", help="fit a neural ODE on this machine's cores"))
    info.register(commands.add_parser("info", help="show versions, cores and backends"))
    launch.register(commands.add_parser("run", help="run a script as a job of several processes"))
    options = parser.parse_args(arguments)
    status: int = options.command(options)
    return status
