import os
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support import product, testbed
from tests.support.needs import unavailable
from tests.support.resources import for_launcher
from tests.support.waiting import wait_for


@pytest.fixture(autouse=True)
def _leave_nothing(_own_environment):
    """A test that fails may have frozen a process of its session."""
    yield
    for process in product.processes():
        with suppress(psutil.Error):
            process.kill()


@pytest.fixture
def resource(request):
    """For the launcher that is the parameter."""
    return for_launcher(request)


@pytest.fixture
def disposable_slurm(_own_environment, monkeypatch):
    """A test bed of three nodes for one test, since a node that has crashed stays down."""
    with testbed.started("3") as bed:
        bed.log_in(monkeypatch)
        yield bed


@pytest.fixture
def cgroup():
    """`cgroup("memory" or "pids", limit)` makes one, and gives the file that a process joins it by."""
    made = []

    def make(controller, limit):
        own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
        version = controller if controller in own else ""
        directory = Path(f"/sys/fs/cgroup/{version}{own.get(version, '')}/ensemble-test-{os.getpid()}")
        name = "memory.limit_in_bytes" if version == "memory" else f"{controller}.max"
        try:
            directory.mkdir()
            made.append(directory)
            (directory / name).write_text(str(limit))
        except OSError as error:
            unavailable(f"needs a {controller} cgroup of its own: {error}")
        for swap in ("memory.swappiness", "memory.swap.max"):
            if (directory / swap).exists():
                (directory / swap).write_text("0")
        return directory / "cgroup.procs"

    yield make
    for directory in made:
        wait_for(lambda members=directory / "cgroup.procs": not members.read_text(), "the cgroup to be empty")
        directory.rmdir()


@pytest.fixture
def small_disk(_own_environment):
    """Holds the sessions."""
    Path("sessions").mkdir()
    disk = Path("sessions").absolute()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk], check=False).returncode:
        unavailable("needs the right to mount a tmpfs")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)
