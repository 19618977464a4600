"""A real Flux, where one is installed, that offers to tests what the stand-ins' `Site` does."""

import contextlib
import json
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support.needs import need
from tests.support.site_controls import RealSite

SCRIPT = Path(__file__).parent.parent / "testbed" / "flux-testbed"
_STAND_INS = Path(__file__).parent / "standins"
_STATES = {"RUN": "running", "CLEANUP": "running", "INACTIVE": "ended"}


def is_installed():
    return bool(found := shutil.which("flux")) and not Path(found).resolve().is_relative_to(
        _STAND_INS.resolve()
    )


def inside_slurm(directory):
    """Returns the variables for a real instance in a job on the Slurm test bed, which keep it on this computer."""
    # Flux asks for the job's time limit without Slurm's variables, and squeue would then ask a name server.
    squeue = directory / "for-flux" / "squeue"
    squeue.parent.mkdir()
    own = shlex.join(["env", f"SLURM_CONF={os.environ['SLURM_CONF']}", shutil.which("squeue")])
    squeue.write_text(f'#!/bin/bash\nexec {own} "$@"\n')
    squeue.chmod(0o755)
    return {"FLUX_IPADDR_INTERFACE": "lo", "PATH": f"{squeue.parent}:{os.environ['PATH']}"}


class Job:
    def __init__(self, site, name):
        self._site, self.name = site, name

    def read(self):
        fields = json.loads(self._site.output("jobs", "--json", self.name))
        state, hosts = _STATES.get(fields["state"], "queued"), fields["nnodes"] * [""]
        return {
            "state": state,
            "seconds": fields["duration"],
            "hosts": hosts,
            "used": fields.get("runtime", 0),
        }

    def ask(self, ending):
        if ending == "cancel":
            self._site.output("cancel", self.name, check=False)
        else:  # Flux refuses a limit that has passed.
            self._site.output("update", self.name, f"duration={self.read()['used'] + 5}s")


class Site(RealSite):
    is_real = True

    def __init__(self, prefix, hardware):
        """`hardware` is written as for the stand-ins."""
        need("unshare", "lstopo-no-graphics", root=True)
        # Not under pytest's directory: socket paths have a length limit.
        self.directory = Path(tempfile.mkdtemp(prefix="flux-bed-", dir="/tmp"))
        self.path = f"{self.directory}/bin:{os.environ['PATH']}"
        self._flux, self._earlier, self._crashed = shutil.which("flux"), set(), []
        node = dict(item.split("=") for item in hardware.split())
        self._control(
            "up",
            "4",
            "1",
            node["cores"],
            node.get("threads", "1"),
            node.get("gpus", "0"),
            TESTBED_PREFIX=prefix,
        )

    def close(self):
        self._control("down")
        shutil.rmtree(self.directory, ignore_errors=True)

    def output(self, *arguments, check=True):
        """Runs one of Flux's commands past `banner`, `outage` and `calls`."""
        variables = os.environ | {
            "FLUX_URI": f"local://{self.directory}/login/local",
            "FLUX_F58_FORCE_ASCII": "1",
        }
        done = subprocess.run(
            [self._flux, *arguments], env=variables, capture_output=True, text=True, check=False
        )
        assert done.returncode == 0 or not check, f"flux {arguments} failed: {done.stderr}"
        return done.stdout

    def log_in(self, monkeypatch):
        self._earlier = set(self._listed("-a"))
        monkeypatch.setenv("PATH", self.path)
        monkeypatch.setenv("ENSEMBLE_SESSIONS", str(Path("sessions").absolute()))

    def log_out(self):
        self.output("cancel", "--all", check=False)
        self.wait_until_empty()
        for name in ("hold", "banner", "outage", "calls"):
            self.switch(name, on=False)
        while self._crashed:
            self._control("boot", self._crashed.pop())

    def hold(self, on):
        self.output("queue", "stop" if on else "start", "--all")

    def jobs(self):
        return [Job(self, name) for name in reversed(self._listed("-a")) if name not in self._earlier]

    def live(self):
        return [Job(self, name) for name in self._listed()]

    def crash(self, node):
        self._crashed.append(node)
        self._control("crash", node)

    def is_of_a_job(self, variables):
        return "ENSEMBLE_MARK" in variables and variables.get("FLUX_SHELL_RC_PATH") == str(self.directory)

    def _listed(self, *options):
        return self.output("jobs", "--no-header", "--format={id.f58}", *options).split()

    def _control(self, verb, *arguments, **variables):
        argv, path = [SCRIPT, verb, self.directory, *arguments], self.path.partition(":")[2]
        done = subprocess.run(
            argv, env=os.environ | variables | {"PATH": path}, capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, f"flux-testbed {verb} failed: {done.stderr}"


@contextlib.contextmanager
def sites():
    """Gives a function that returns the cluster of four such nodes, and starts it the first time."""
    started = {}

    def site(prefix, hardware):
        if (prefix, hardware) not in started:
            started[prefix, hardware] = Site(prefix, hardware)
        return started[prefix, hardware]

    try:
        yield site
    finally:
        for each in started.values():
            each.close()
