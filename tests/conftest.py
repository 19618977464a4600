import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support import fluxbed, pbsbed, testbed
from tests.support.long_tests import LONG
from tests.support.needs import need
from tests.support.sshd import Sshd
from tests.support.standins.sites import site

__all__ = ["site"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

TESTS = Path(__file__).parent
_OUTER_JOB = ("SLURM_", "SBATCH_", "SRUN_", "LSB_", "PBS_", "FLUX_", "ENSEMBLE_", "RADICAL_", "OMP_")


def pytest_runtest_setup(item):
    if item.nodeid.startswith(LONG) and not os.environ.get("LONG_TESTS"):
        pytest.skip("takes long; set LONG_TESTS=1 to run it")


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch, tmp_path):
    """No test sees the caller's batch job, GPUs, sessions or Python settings."""
    for name in list(os.environ):
        if name.startswith(_OUTER_JOB) or name.endswith("_VISIBLE_DEVICES"):
            monkeypatch.delenv(name)
    # Container images set both. Unbuffered, `print` writes word by word, and the lines of two ranks mingle.
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setenv("OMPI_ALLOW_RUN_AS_ROOT", "1")
    monkeypatch.setenv("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def _cluster():
    with testbed.started() as bed:
        yield bed


@pytest.fixture(scope="session")
def _real_pbs():
    """What `site` gives in place of the stand-ins, where OpenPBS is on PATH."""
    with pbsbed.started() as bed:
        yield bed


@pytest.fixture
def slurm(_cluster, _own_environment, monkeypatch):
    """A real Slurm: node1 to node4, each with 2 sockets x 4 cores x 2 threads and 4 GPUs."""
    _cluster.log_in(monkeypatch)
    yield _cluster
    _cluster.cancel_all()


@pytest.fixture
def own_slurm(_own_environment, monkeypatch):
    """`own_slurm(nodes, features=..., edit=...)` starts a Slurm with rules of its own, for one test."""
    with contextlib.ExitStack() as stack:

        def start(nodes=2, **settings):
            bed = stack.enter_context(testbed.started(str(nodes), **settings))
            bed.log_in(monkeypatch)
            return bed

        yield start


@pytest.fixture
def sshd(_own_environment, monkeypatch, tmp_path_factory):
    """A real sshd on loopback. The `ssh` on PATH knows only that server."""
    # Not under pytest's directory: socket paths have a length limit.
    with (
        tempfile.TemporaryDirectory(prefix="ssh-", dir="/tmp") as sockets,
        contextlib.closing(Sshd(tmp_path_factory.mktemp("sshd"), sockets)) as server,
    ):
        server.start()
        monkeypatch.setenv("PATH", f"{server.ssh.parent}:{os.environ['PATH']}")
        yield server


@pytest.fixture(scope="session")
def _real_flux():
    """What `site` gives in place of the stand-ins, where Flux is on PATH."""
    with fluxbed.sites() as start:
        yield start


@pytest.fixture(scope="session")
def allreduce(tmp_path_factory):
    """`allreduce("openmpi")` or `allreduce("mpich")` is the path of the MPI program, built with that MPI."""
    directory = tmp_path_factory.mktemp("mpi")

    def build(mpi):
        need(f"mpicc.{mpi}")
        program = directory / f"allreduce-{mpi}"
        if not program.exists():
            subprocess.run(
                [f"mpicc.{mpi}", TESTS / "support/programs/allreduce.c", "-o", program], check=True
            )
        return program

    return build
