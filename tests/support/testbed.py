import contextlib
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.needs import need
from tests.support.waiting import wait_for

SCRIPT = Path(__file__).parent.parent / "testbed" / "slurm-testbed"


class TestBed:
    __test__ = False

    def __init__(self, directory):
        self.directory = directory
        self.variables = {}

    def control(self, verb, *arguments):
        return self.output(SCRIPT, verb, self.directory, *arguments)

    def output(self, *argv):
        clean = {name: value for name, value in os.environ.items() if not name.startswith("SLURM_")}
        done = subprocess.run(argv, env=clean | self.variables, capture_output=True, text=True, check=False)
        assert done.returncode == 0, f"{argv} failed: {done.stderr}"
        return done.stdout

    def log_in(self, monkeypatch):
        for name, value in self.variables.items():
            monkeypatch.setenv(name, value)

    def jobs(self, states="PENDING,CONFIGURING,RUNNING,COMPLETING"):
        return self.output("squeue", "-h", "-t", states, "-o", "%i").split()

    def cancel_all(self):
        if jobs := self.jobs():
            self.output("scancel", *jobs)
            wait_for(lambda: not self.jobs(), "the test bed to be empty")


@contextlib.contextmanager
def started(*arguments, features="", edit="", cached=""):
    """A test bed that is up. The arguments are those of the script's `up`.

    `features` is its TESTBED_WITH, and `edit` is shell text that changes the files in its etc directory.
    Each host sees the directory `cached` through a cache of its own.
    """
    need("slurmctld", "slurmd", "munged", "sbatch", "ip", root=True)
    if "accounting" in features:
        need("slurmdbd", "mariadbd", "mariadb")
    if "cgroups" in features and not has_cgroups():
        pytest.skip("needs cgroup v1, which this kernel does not offer")  # Even in CI.
    # Not under pytest's directory: socket paths have a length limit.
    bed = TestBed(Path(tempfile.mkdtemp(prefix="bed-", dir="/tmp")))
    bed.variables = {"TESTBED_WITH": features, "TESTBED_EDIT": edit, "TESTBED_CACHED": str(cached)}
    bed.control("up", *arguments)
    try:
        bed.variables = dict(word.split("=", 1) for word in shlex.split(bed.control("env")) if "=" in word)
        yield bed
    finally:
        bed.control("down")
        shutil.rmtree(bed.directory, ignore_errors=True)


def has_cgroups():
    controllers = ("cpuacct", "devices", "freezer", "memory")
    return all(os.access(f"/sys/fs/cgroup/{name}/tasks", os.W_OK) for name in controllers)
