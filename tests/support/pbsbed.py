"""A real PBS, where one is installed, that offers to tests what the stand-ins' `Site` does."""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support.needs import need
from tests.support.site_controls import RealSite

SCRIPT = Path(__file__).parent.parent / "testbed" / "pbs-testbed"
_QUEUES = ("prod", "debug", "debug-scaling", "capacity", "main", "develop", "preempt")
_STATES = {"Q": "queued", "H": "queued", "F": "ended"}
# The site's own rules, which a real one enforces with a hook too.
_HOOK = """\
import json, pbs
event, rules = pbs.event(), json.load(open({rules!r}))
wanted = event.job.Resource_List
if event.job.Account_Name not in rules["projects"]:
    event.reject("Request rejected.  Reason: No active allocation found for the project")
for name in rules.get("required", ("walltime", "filesystems")):
    if wanted[name] is None:
        event.reject("Resource: %s is required to be set." % name)
wanted["walltime"] = pbs.duration(int(wanted["walltime"]) - rules.get("seconds_used", 0))
"""


def is_installed():
    return bool(shutil.which("pbs_server") and shutil.which("pbs_mom"))


class Job:
    def __init__(self, site, name):
        self._site, self.name = site, name

    def read(self):
        fields = self._site.listed().get(self.name, {"job_state": "F"})
        walltime = fields.get("Resource_List.walltime", "0").split(":")
        return {
            "state": _STATES.get(fields["job_state"], "running"),
            "seconds": sum(int(n) * 60**i for i, n in enumerate(reversed(walltime))),
            "hosts": int(fields.get("Resource_List.nodect", 0)) * [""],
        }

    def ask(self, ending):
        command = ["qdel"] if ending == "cancel" else ["qalter", "-l", "walltime=1"]
        self._site.output(*command, self.name, check=False)


class Site(RealSite):
    is_real = True

    def __init__(self, directory):
        self.directory, self.variables = directory, {}
        self._earlier, self._crashed = set(), []

    def control(self, verb, *arguments):
        done = subprocess.run(
            [SCRIPT, verb, self.directory, *arguments], capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, f"pbs-testbed {verb} failed: {done.stderr}"
        return done.stdout

    def output(self, program, *arguments, check=True):
        """Runs one of PBS's commands past `banner`, `outage` and `calls`."""
        path = Path(shutil.which("pbs_server")).resolve().parent.parent / "bin" / program
        setting = f"PBS_CONF_FILE={self.directory}/etc/pbs.conf"
        argv = [SCRIPT, "login", self.directory, "env", setting, path, *arguments]
        done = subprocess.run(argv, capture_output=True, errors="replace", check=False)
        assert done.returncode == 0 or not check, f"{program} {arguments} failed: {done.stderr}"
        return done.stdout

    def manage(self, *commands):
        for command in commands:
            self.output("qmgr", "-c", command)

    def log_in(self, monkeypatch, rules):
        (self.directory / "rules.json").write_text(json.dumps(rules))
        self._history = rules["history"]
        self.manage(f"set server job_history_enable = {self._history}")
        self._earlier = set(self.listed())
        for name, value in self.variables.items():
            monkeypatch.setenv(
                name, f"{self.directory}/bin:{os.environ['PATH']}" if name == "PATH" else value
            )
        # There is no real PALS, so jobs find its stand-in.
        profile = {"PATH": f"{self.directory}/bin:{rules['path']}", "STANDIN_NODE": rules["hardware"]}
        (self.directory / "etc/profile.d/site.sh").write_text(
            "".join(f"export {name}={shlex.quote(value)}\n" for name, value in profile.items())
        )

    def log_out(self):
        for job in self.live():
            job.ask("cancel")
        while self._crashed:
            self.control("boot", self._crashed.pop())
        self.wait_until_empty()
        for name in ("hold", "banner", "outage", "calls"):
            self.switch(name, on=False)
        self.output("pbsnodes", "-r", "-C", "", *(f"cn{number}" for number in range(1, 5)))

    def hold(self, on):
        self.manage(*(f"set queue {queue} started = {not on}" for queue in _QUEUES))

    def listed(self):
        """Returns the jobs' fields. Not from JSON, which a backslash in one job's path would break."""
        records = self.output("qstat", *["-x"] * self._history, "-f").split("Job Id: ")[1:]
        return {
            text.split()[0]: dict(re.findall(r"^    (\S+) = (.*)", text, re.MULTILINE)) for text in records
        }

    def jobs(self):
        return [Job(self, name) for name in self.listed() if name not in self._earlier]

    def live(self):
        return [Job(self, name) for name, fields in self.listed().items() if fields["job_state"] != "F"]

    def crash(self, node):
        self._crashed.append(node)
        self.control("crash", node)

    def take_offline(self, node, comment):
        self.output("pbsnodes", "-o", "-C", comment, node)

    def is_of_a_job(self, variables):
        return "PBS_JOBCOOKIE" in variables and variables.get("PBS_CONF_FILE", "").startswith(
            f"{self.directory}/"
        )


@contextlib.contextmanager
def started():
    """A cluster with the nodes cn1 to cn4, and with the queues of ALCF and NCAR."""
    need("ip", "unshare", "nsenter", root=True)
    site = Site(Path(tempfile.mkdtemp(prefix="pbs-bed-", dir="/var/spool")))
    site.control("up")
    try:
        site.variables = dict(word.split("=", 1) for word in shlex.split(site.control("env")) if "=" in word)
        (hook := site.directory / "hook.py").write_text(_HOOK.format(rules=f"{site.directory}/rules.json"))
        site.manage(
            "create resource filesystems type=string",
            "create resource ngpus type=long,flag=nh",
            *(f"create queue {name} queue_type=execution,enabled=true,started=true" for name in _QUEUES),
            "set node @default resources_available.ncpus = 128",
            "create hook rules event=queuejob",
            f"import hook rules application/x-python default {hook}",
        )
        yield site
    finally:
        site.control("down")
