"""The sizes of the jobs in tests that suit any. `GRADMESH_JOB_SIZES="2 5 8"` asks for others."""

import os


def job_sizes(*usual):
    return list(map(int, os.environ.get("GRADMESH_JOB_SIZES", "").split())) or usual
