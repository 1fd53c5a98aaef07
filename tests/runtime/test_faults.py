"""Devices that disagree, stall, raise or die end in an error that names the cause."""

import contextlib
import os
import select
import signal
import sys
import threading
import time

import numpy as np
import pytest
from helpers import TESTS, in_job, launch, passes_in_job
from job_sizes import job_sizes

import gradmesh as gm
from gradmesh.runtime import operation, processes

ONES = np.ones(4, np.float32)
# What ranks 0 and 1 call, and words of the message.
MISMATCHES = {
    "lengths": (lambda c: c.all_reduce(ONES[:2]), lambda c: c.all_reduce(ONES), ["[2]", "[4]"]),
    "large": (
        lambda c: c.all_reduce(np.ones(10**6)),
        lambda c: c.all_reduce(ONES),
        ["[1000000]", "[4]"],
    ),
    "dtypes": (
        lambda c: c.all_reduce(ONES),
        lambda c: c.all_reduce(ONES.astype("i4")),
        ["float32", "int32"],
    ),
    "ops": (lambda c: c.all_reduce(ONES), lambda c: c.all_reduce(ONES, "max"), ["sum", "max"]),
    "kinds": (
        lambda c: c.broadcast(ONES),
        lambda c: c.all_reduce(ONES),
        ["broadcast", "all_reduce"],
    ),
    "roots": (lambda c: c.broadcast(ONES), lambda c: c.broadcast(ONES, 1), ["root=0", "root=1"]),
    "groups": (
        lambda c: c.barrier(),
        lambda c: c.split([[1, 0, *range(2, c.size)]]).barrier(),
        ["[0, 1", "[1, 0"],
    ),
}
COLLECTIVES = {
    "all_reduce": (ONES,),
    "reduce_scatter": (ONES,),
    "all_gather": (ONES,),
    "all_to_all": (ONES,),
    "broadcast": (ONES,),
    "permute": (ONES, [(0, 2)]),
    "barrier": (),
}


def mesh_of(least, **options):
    """A mesh with at least this many devices, whatever the job's size."""
    return gm.Mesh({"d": least + -least % gm.process_count()}, **options)


def check_mismatch(name, least=2):
    *calls, words = MISMATCHES[name]

    def disagree(comm):
        with pytest.raises(gm.CollectiveMismatch) as caught:
            calls[comm.rank == 1](comm)
        return str(caught.value)

    mesh = mesh_of(least)
    assert all(word in message for message in gm.run(disagree, mesh) for word in words)
    with contextlib.nullcontext() if mesh.is_local else pytest.raises(gm.Error):
        assert list(map(int, gm.run(lambda comm: comm.all_reduce(1), mesh))) == [least] * least


def check_mismatch_of_many(name):
    """Between processes, these ranks hear of each other through a tree."""
    check_mismatch(name, 3)


def check_timeout(name):
    def absent(comm):
        if comm.rank == 1:
            time.sleep(0.6)
            return [1]
        with pytest.raises(gm.CollectiveTimeout) as caught:
            getattr(comm, name)(*COLLECTIVES[name], timeout=0.2)
        return caught.value.missing

    assert all(missing == [1] for missing in gm.run(absent, mesh_of(4)))


def check_timeout_on_a_ring():
    """The others wait for their neighbours, and some for the rest of a stream."""
    mesh = mesh_of(4)
    rows, x = gm.Layout(["d"], mesh), np.ones(mesh.size << 13)
    total = gm.compile(gm.per_device(lambda c, x: c.all_reduce(x, timeout=0.3), [rows], rows))
    placed = gm.pack([x] * len(mesh.local_device_ids), rows)
    assert all((np.asarray(own) == mesh.size).all() for own in gm.unpack(total(placed)))
    if gm.process_index() == 1:
        time.sleep(1)
    elif not mesh.is_local:
        with pytest.raises(gm.CollectiveTimeout) as caught:
            total(placed)
        assert caught.value.missing == [len(mesh.local_device_ids)]


def check_circle_of_groups():
    def circle(comm):
        pair = {comm.rank, (comm.rank + 1) % comm.size}
        comm.split([sorted(pair), list(set(range(comm.size)) - pair)]).barrier()

    with pytest.raises(gm.CollectiveMismatch, match="different groups"):
        gm.run(circle, mesh_of(4))


def check_late_rank_and_compiling():
    def slowly_traced(x):
        # Compiled code would put `time.sleep` off until it runs.
        select.select([], [], [], 0.8)
        return x + 1

    def late(comm):
        time.sleep(0.3 * (comm.rank == 1))
        first = comm.all_reduce(1, timeout=20)
        own = gm.compile(slowly_traced)(1) if comm.rank == 1 else 1
        return int(first), int(comm.all_reduce(own, timeout=0.5))

    mesh = mesh_of(2)
    assert set(gm.run(late, mesh)) == {(mesh.size, mesh.size + 1)}


CHECKS = [
    *((check_mismatch, name) for name in MISMATCHES),
    *((check_mismatch_of_many, name) for name in MISMATCHES),
    *((check_timeout, name) for name in COLLECTIVES),
    (check_timeout_on_a_ring,),
    (check_circle_of_groups,),
    (check_late_rank_and_compiling,),
]


@pytest.mark.parametrize("check", CHECKS, ids=lambda c: "-".join([c[0].__name__, *c[1:]]))
def test_on_threads(check):
    check[0](*check[1:])


def check_in_turn():
    """A failure stays for good in a job, so all processes wipe it together between the checks."""
    gm.process_count()
    link = processes.link
    for check, *arguments in CHECKS:
        check(*arguments)
        link.world.Barrier()
        # A notice never overtakes an earlier one, so this is the last from each process.
        link.publish(f"checked {link.rank}", [check.__name__, arguments])
        topics = [f"checked {process}" for process in range(link.size)]
        assert link.wait(lambda: not all(topic in link.board for topic in topics), 60, False)
        link.board.clear()
        operation._operations.clear()
        link.boxes.clear()
        link.world.Barrier()


@pytest.mark.parametrize("processes", job_sizes(2))
def test_on_processes(processes):
    passes_in_job(check_in_turn, processes=processes)


def test_the_first_real_exception_is_raised_and_a_stuck_device_is_left_behind():
    mesh, release = gm.Mesh({"d": 3}), threading.Event()

    def failing(comm):
        if comm.rank == 2:
            raise KeyError("the cause")
        release.wait() if comm.rank == 0 else comm.barrier()

    with pytest.raises(KeyError, match="the cause"):
        gm.run(failing, mesh)
    release.set()
    assert list(map(int, gm.run(lambda comm: comm.all_reduce(comm.rank), mesh))) == [3] * 3


def test_a_rank_that_returns_is_missed_without_waiting_for_the_timeout():
    with pytest.raises(gm.CollectiveTimeout, match="has returned") as caught:
        gm.run(lambda comm: comm.rank or comm.barrier(), gm.Mesh({"d": 2}))
    assert caught.value.missing == [1]


def test_an_error_of_a_future_that_nobody_reads_is_raised():
    with pytest.raises(gm.CollectiveMismatch):
        gm.run(lambda comm: comm.all_reduce(ONES[comm.rank :], wait=False), gm.Mesh({"d": 2}))


def test_a_stall_in_compiled_code_times_out():
    mesh = gm.Mesh({"d": 2}, devices=[0, 0])
    layout = gm.Layout(["d"], mesh)

    def endless_on_one(comm, x):
        x = gm.while_loop(lambda x: x[0] * comm.rank > 0, lambda x: x + 0, x)
        return comm.all_reduce(x, timeout=0.2)

    with pytest.raises(gm.CollectiveTimeout) as caught:
        gm.per_device(endless_on_one, [layout], layout)(np.ones(2))
    assert caught.value.missing == [1]


def misbehave(fault, compiled):
    mesh = mesh_of(4, timeout=1 if fault == "stalls" else 300)
    x = gm.relayout(np.arange(8.0), gm.Layout(["d"], mesh))
    reduce = gm.sum
    if gm.process_index() == 1:
        if fault == "raises":
            raise KeyError("the cause")
        if fault == "is killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "exits":
            sys.exit(0)
        if fault == "stalls":
            time.sleep(600)
        reduce = gm.max if fault == "takes the maximum" else gm.sum
        x = x.astype(gm.int32) if fault == "has another dtype" else x
        x = gm.ones(9, device=x.layout) if fault == "has another length" else x
    scale = gm.process_index() if fault == "has another number" else 1
    function = (
        gm.compile(lambda x, scale: reduce(x * scale)) if compiled else lambda x, _: reduce(x)
    )
    print("Got", float(function(x, scale)))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raises", "KeyError: 'the cause'"),
        ("is killed", "SIGKILL"),
        ("exits", "has exited"),
        ("stalls", "CollectiveTimeout"),
        ("takes the maximum", "CollectiveMismatch"),
        ("has another dtype", "CollectiveMismatch"),
        ("has another length", "CollectiveMismatch"),
    ],
)
@pytest.mark.parametrize("processes", job_sizes(2))
def test_a_job_ends_with_the_cause(fault, cause, compiled, processes):
    status, output = in_job(misbehave, fault, compiled, processes=processes)
    assert status != 0
    assert cause in output
    assert "Got " not in output


@pytest.mark.parametrize("processes", job_sizes(2))
def test_host_values_of_a_compiled_call_must_agree(processes):
    status, output = in_job(misbehave, "has another number", True, processes=processes)
    assert status != 0
    assert "host value" in output


def spin(compiled):
    mesh = mesh_of(2)
    x = gm.relayout(np.ones(4), gm.Layout(["d"], mesh))

    def endless(x):
        gm.callback(lambda: os.write(1, f"pid {os.getpid()}\n".encode()))
        return gm.while_loop(lambda x: gm.sum(x) > 0, lambda x: x * x, x)

    (gm.compile(endless) if compiled else endless)(x)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("processes", job_sizes(2))
def test_ctrl_c_ends_a_job_and_leaves_no_process(compiled, processes):
    with launch(TESTS / "call.py", __file__, "spin", compiled, processes=processes) as job:
        ids = [int(job.stdout.readline().split()[1]) for _ in range(processes)]
        job.send_signal(signal.SIGINT)
        output = job.communicate(timeout=60)[0]
    assert job.returncode == 130
    assert "KeyboardInterrupt" in output
    for id in ids:
        with pytest.raises(ProcessLookupError):
            for _ in range(100):
                os.kill(id, 0)
                time.sleep(0.05)


def test_ctrl_c_ends_a_run():
    def wait_for_ever(comm):
        if comm.rank:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        comm.barrier(key=comm.rank)

    with pytest.raises(KeyboardInterrupt):
        gm.run(wait_for_ever, gm.Mesh({"d": 2}))


def check_shared_memory():
    assert gm.process_count() == 2
    with open("/proc/self/maps") as maps:
        assert all("(deleted)" in line for line in maps if "/dev/shm/mpich" in line)


def test_a_running_job_has_no_file_in_shared_memory_that_a_crash_could_leave():
    if not os.path.exists("/proc/self/maps"):
        pytest.skip("needs Linux")
    passes_in_job(check_shared_memory)


def test_a_job_without_mpi_says_what_to_install(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys\nsys.modules['mpi4py'] = None\nimport gradmesh\ngradmesh.process_index()"
    )
    with launch(script) as job:
        assert 'pip install "gradmesh[mpi]"' in job.communicate(timeout=60)[0]
    assert job.returncode != 0
