import os
import subprocess
from pathlib import Path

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

    def jobs(self, states="PENDING,CONFIGURING,RUNNING,COMPLETING"):
        return self.output("squeue", "-h", "-t", states, "-o", "%i").split()

    def cancel_all(self):
        if jobs := self.jobs():
            self.output("scancel", *jobs)
            wait_for(lambda: not self.jobs(), "the test bed to be empty")
