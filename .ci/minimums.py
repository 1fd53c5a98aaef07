"""Print the project's required packages, pinned to the oldest versions that it declares."""

import argparse
import tomllib
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--or-later", action="store_true", help="do not pin them")
relation = ">=" if parser.parse_args().or_later else "=="
settings = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))
for requirement in settings["project"]["dependencies"]:
    print(requirement.replace(">=", relation))
