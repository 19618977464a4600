import os
import shlex
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.faults.scenes import LOCAL, SLURM
from tests.standins.sites import site
from tests.support import product
from tests.support.needs import need, unavailable
from tests.support.testbed import TestBed
from tests.support.waiting import wait_for

__all__ = ["site"]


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
    if request.param == "srun":
        request.getfixturevalue("slurm")
        return SLURM
    if request.param == "fork":
        return LOCAL
    need(request.param)
    return {"resource": "local.localhost", "cpus": 8, "launcher_command": request.param}


@pytest.fixture
def own_slurm(_own_environment, monkeypatch):
    """A test bed of three nodes for one test, since a node that has crashed stays down."""
    need("slurmctld", "slurmd", "munged", "sbatch", "ip", root=True)
    bed = TestBed(Path(tempfile.mkdtemp(prefix="bed-", dir="/tmp")))
    bed.control("up", "3")
    try:
        exports = (word for word in shlex.split(bed.control("env")) if "=" in word)
        bed.variables = dict(word.split("=", 1) for word in exports)
        for name, value in bed.variables.items():
            monkeypatch.setenv(name, value)
        yield bed
    finally:
        bed.control("down")
        shutil.rmtree(bed.directory, ignore_errors=True)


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
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk], check=False).returncode:
        unavailable("needs the right to mount a tmpfs")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)
