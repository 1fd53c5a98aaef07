"""`python -m gradmesh` is the `gradmesh` command."""

import sys

from gradmesh.cli import main

sys.exit(main())
