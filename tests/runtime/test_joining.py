"""A process joins its job at first use. Until then it neither needs nor disturbs the others."""

import os
import subprocess
import sys

import pytest
from helpers import TESTS, launch
from job_sizes import job_sizes

from gradmesh.cli import launch as launch_command, main
from gradmesh.layout import machine

START = """
import os, subprocess, sys
rank = int(os.environ.get("PMI_RANK", os.environ.get("OMPI_COMM_WORLD_RANK", 0)))
"""
TOTAL = "float(gm.sum(gm.ones(4, device=gm.Layout(['d'], gm.Mesh({'d': 2 * gm.process_count()})))))"


@pytest.fixture
def job(tmp_path):
    def run(*lines, **settings):
        (script := tmp_path / "script.py").write_text("\n".join([START, *lines]))
        with launch(script, **settings) as started:
            try:
                output = started.communicate(timeout=120)[0]
            finally:
                started.terminate()
        return started.returncode, output

    return run


def test_independent_tasks_compute_and_are_told_how_to_stay_out():
    code = f"""
import os, sys, gradmesh as gm
assert float(gm.compile(gm.sum)(gm.ones(3))) == 3 and "mpi4py.MPI" not in sys.modules
try:
    gm.process_index()
except gm.Error as error:
    print(error)
os.environ["GRADMESH_JOB"] = "off"
assert (gm.process_count(), {TOTAL}) == (1, 4)
"""
    variables = {"SLURM_STEP_NUM_TASKS": "4", "PYTHONPATH": str(TESTS.parent / "src")}
    output = subprocess.check_output([sys.executable, "-c", code], env=os.environ | variables)
    assert b"GRADMESH_JOB=off" in output


def test_one_rank_of_an_mpi_program_may_import_it_and_so_may_a_child(job):
    status, output = job(
        "if rank: subprocess.run([sys.executable, '-c', 'import gradmesh'], check=True)",
        "from mpi4py import MPI",
        "if not rank: import gradmesh as gm; print('sum', gm.sum(gm.ones(3)).item())",
        "assert MPI.COMM_WORLD.allreduce(1) == 2",
    )
    assert (status, "sum 3" in output) == (0, True), output


def test_a_child_is_alone_and_all_processes_take_the_narrowest_vectors(job):
    status, output = job(
        "os.environ['GRADMESH_TARGET'] = ['avx512', 'sse2'][rank]",
        "import numpy as np, gradmesh as gm",
        "child = 'import gradmesh; assert gradmesh.process_count() == 1'",
        "if rank: subprocess.run([sys.executable, '-c', child], check=True)",
        "from gradmesh.layout.job import host_rank",
        "assert host_rank() == gm.process_index() == rank",
        "copies = gm.Layout([], gm.Mesh({'d': 2}))",
        "x = gm.relayout(np.random.default_rng(0).normal(size=(50, 999)).astype('f4'), copies)",
        "y = gm.compile(lambda x: gm.sum(gm.exp(x), axis=1))(x)",
        "gm.relayout(np.asarray(y), copies)  # This compares the processes' bits.",
    )
    assert status == 0, output


@pytest.mark.parametrize(
    ("lines", "options", "cause"),
    [
        (["if rank: sys.exit()", "import gradmesh as gm"], [], "exit"),
        (["import gradmesh as gm", "if rank: raise KeyError('the cause')"], [], "the cause"),
        (["from mpi4py import MPI", "import gradmesh as gm", "if rank: 1 / 0"], [], "ZeroDivision"),
        (["from mpi4py import MPI", "import gradmesh as gm", "if rank: sys.exit()"], [], "exited"),
        (["import gradmesh as gm", "if rank: sys.exit()"], ["--hosts", "localhost"], "exited"),
    ],
)
@pytest.mark.parametrize("processes", job_sizes(2))
def test_a_rank_that_ends_before_it_joins_ends_the_job(job, lines, options, cause, processes):
    status, output = job(*lines, f"print('Got', {TOTAL})", options=options, processes=processes)
    assert status != 0
    assert cause in output
    assert "Got 4" not in output


def test_processes_are_not_bound_and_may_outnumber_a_hosts_slots(job):
    status, output = job(
        f"assert os.sched_getaffinity(0) == {os.sched_getaffinity(0)}",
        "assert os.environ['GRADMESH_RESTARTS'] == '0'",
        options=["--hosts", "localhost"],
    )
    assert status == 0, output


def test_open_mpi_is_told_to_forward_the_variables(monkeypatch):
    commands = []
    monkeypatch.setattr(launch_command, "is_open_mpi", lambda path: True)
    monkeypatch.setattr(launch_command, "_attempt", lambda command, *_: commands.append(command))
    monkeypatch.setenv("SOME_SETTING", "1")
    assert main(["run", "-n", "2", "--hosts", "a,b", __file__]) == 0
    assert all(
        f"-x {name} " in " ".join(*commands) for name in ("GRADMESH_RESTARTS", "SOME_SETTING")
    )


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, float("inf")),
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, 3),
        (
            "4:memory:/x\n3:cpu,cpuacct:/docker/1",
            {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"},
            2,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "1"}, float("inf")),
    ],
)
def test_quotas_of_both_versions(membership, files, cores, tmp_path, monkeypatch):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(machine, "_GROUPS", tmp_path)
    assert machine.cpu_quota.__wrapped__() == cores


def test_info_gives_its_reasons(capsys):
    assert main(["info"]) == 0
    output = capsys.readouterr().out
    assert all(
        words in output for words in ("affinity allows", "CPU quota", "bits for", "no launcher")
    )
