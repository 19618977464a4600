"""Pretended sites for tests. Their rules are written down apart from the machine files, so as to check those."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support import fluxbed, pbsbed, product
from tests.support.needs import need
from tests.support.site_controls import Switches
from tests.support.standins.cluster import SUMMIT
from tests.support.standins.spool import Spool
from tests.support.waiting import wait_for

PROJECT = "ABC123"
_LSF = {"system": "lsf", "launch_node": True, "submit_by": "stdin"}
_PBS = {"system": "pbs", "history": True, "queues": ["prod", "debug", "debug-scaling", "capacity"]}
SITES = {
    "ornl.summit": _LSF
    | {"submit_by": "argument", "project": "P", "queues": ["batch", "debug"], "slots": 42},
    "llnl.lassen": _LSF | {"project": "G", "queues": ["pbatch", "pdebug"], "slots": 40},
    "anl.polaris": _PBS,
    "anl.aurora": _PBS,
    "ncar.derecho_gpu": _PBS | {"queues": ["main", "develop", "preempt"], "required": ["walltime"]},
    "llnl.tuolumne": {"system": "flux", "queues": ["pbatch", "pdebug"]},
}
_HARDWARE = {
    "ornl.summit": SUMMIT,
    "llnl.lassen": "cores=44 threads=4 gpus=4 reserved=0,1,22,23",
    "anl.polaris": "cores=32 threads=2 gpus=4 numbering=strided",
    "anl.aurora": "cores=104 threads=2 gpus=6 reserved=0,52 numbering=strided",
    "ncar.derecho_gpu": "cores=64 threads=2 gpus=4 numbering=strided",
    "llnl.tuolumne": "cores=96 threads=2 gpus=4 numbering=strided",
}
PROGRAMS = Path(__file__).parent / "bin"


class Site(Switches, Spool):
    is_real = False

    def crash(self, node):
        """Kills the jobs' processes that have this node's name, which is not the first of its job."""
        self.switch(f"crashed-{node}")
        for process in product.processes():
            name = ["nsenter", "--uts", f"--target={process.pid}", "hostname"]
            if subprocess.run(name, capture_output=True, text=True, check=False).stdout.strip() == node:
                with suppress(psutil.NoSuchProcess):
                    process.kill()

    def take_offline(self, node, comment):
        self.switch(f"offline-{node}", text=comment)

    def wait_until_empty(self):
        """The command lines of what the jobs left running."""
        wait_for(lambda: not self.live(), "the site's jobs to end")
        return [line for job in self.jobs() for line in job.read()["leftovers"]]


@pytest.fixture
def site(request, tmp_path_factory, monkeypatch):
    """`site("ornl.summit")` puts this process on that machine's login node. All its jobs end with the test.

    Flux and PBS are real where they are installed, unless a test needs them `pretended=True`.
    """
    opened = []

    def log_in(machine, **rules):
        need("unshare", root=True)
        if SITES[machine]["system"] == "flux" and fluxbed.is_installed() and not rules.get("pretended"):
            real = request.getfixturevalue("_real_flux")("cn", rules.get("hardware", _HARDWARE[machine]))
            real.log_in(monkeypatch)
            request.addfinalizer(real.log_out)
            return real
        directory = tmp_path_factory.mktemp("spool")
        path = os.pathsep.join([str(PROGRAMS), str(Path(sys.executable).parent), os.environ["PATH"]])
        common = {"prefix": "cn", "projects": [PROJECT], "home": str(directory), "path": path}
        rules = common | {"hardware": _HARDWARE[machine]} | SITES[machine] | rules
        (directory / "site.json").write_text(json.dumps(rules))
        monkeypatch.setenv("PATH", path)
        monkeypatch.setenv("STANDIN_SPOOL", str(directory))
        monkeypatch.setenv("STANDIN_STEP_CGROUP", "n" if machine == "llnl.lassen" else "y")
        # A machine's scratch directory must not be used, even if this computer happens to have it.
        monkeypatch.setenv("ENSEMBLE_SESSIONS", str(Path("sessions").absolute()))
        if rules["system"] == "pbs" and pbsbed.is_installed() and not rules.get("pretended"):
            real = request.getfixturevalue("_real_pbs")
            real.log_in(monkeypatch, rules)
            request.addfinalizer(real.log_out)
            return real
        opened.append(Site(directory))
        return opened[-1]

    yield log_in
    for one in opened:
        for job in one.live():
            job.ask("cancel")
        one.wait_until_empty()
        assert [(job.directory / "runner.log").read_text() for job in one.jobs()] == [""] * len(one.jobs())
