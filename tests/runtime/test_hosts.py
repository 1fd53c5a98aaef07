"""Two hosts on one machine: network namespaces, joined by a virtual cable."""

import json
import os
import subprocess
import sys
import time

import digits
import numpy as np
import pytest
from helpers import TESTS

from gradmesh.cli.launch import find_mpiexec

OPTIONS = ["--epochs", "1", "--float64", "--losses"]


def ip(*words):
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


@pytest.fixture
def hosts():
    names, made = [f"gradmesh-{os.getpid()}-{end}" for end in "ab"], []
    try:
        try:
            for name in names:
                ip("netns", "add", name)
                made.append(name)
            ip("-n", names[0], "link", "add", "eth0", "type", "veth", "peer", "eth0", "netns", name)
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"cannot make network namespaces: {getattr(error, 'stderr', error)}")
        for number, name in enumerate(names, 1):
            ip("-n", name, "address", "add", f"192.0.2.{number}/24", "dev", "eth0")
            ip("-n", name, "link", "set", "eth0", "up")
            ip("-n", name, "link", "set", "lo", "up")
        while not all("state UP" in ip("-n", name, "link", "show", "eth0") for name in names):
            time.sleep(0.05)
        yield names
    finally:
        for name in made:
            ip("netns", "delete", name)


def on_hosts(hosts, *words):
    first, second = (["-n", "1", "ip", "netns", "exec", h, sys.executable, *words] for h in hosts)
    # Without both of these, MPICH would find the shared memory.
    network = {"MPIR_CVAR_NOLOCAL": "1", "UCX_TLS": "tcp,self"}
    paths = os.pathsep.join(map(str, [TESTS, TESTS.parent / "src"]))
    job = subprocess.run(
        [find_mpiexec(), *first, ":", *second],
        env=os.environ | network | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
        timeout=60,
    )
    return job.returncode, job.stdout + job.stderr


def test_a_stalled_host_does_not_keep_a_failed_job_alive(hosts):
    faults = TESTS / "runtime" / "test_faults.py"
    status, output = on_hosts(hosts, TESTS / "call.py", faults, "misbehave", "'stalls'", "False")
    assert status != 0
    assert "CollectiveTimeout" in output


def test_digits_over_tcp_gives_the_losses_of_one_process(hosts, tmp_path):
    digits.main(["--devices", "1", *OPTIONS, str(tmp_path / "one")])
    status, output = on_hosts(hosts, digits.__file__, "--devices", "4", *OPTIONS, tmp_path / "two")
    assert status == 0, output
    one, two = (json.loads((tmp_path / name).read_text()) for name in ("one", "two"))
    np.testing.assert_allclose(two, one, rtol=0, atol=1e-8)
    (cable,) = json.loads(ip("-n", hosts[0], "-json", "-stats", "link", "show", "eth0"))
    # Each step's gradients have crossed it.
    assert cable["stats64"]["tx"]["bytes"] > len(one) * 8 * digits.HIDDEN**2
