"""Submits the product's batch script to each batch system, for the tests of their contract."""

import os
import shlex
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from ensemble.batch.registry import SYSTEMS
from ensemble.model.job import JobRequest
from ensemble.session import job_script
from ensemble.session.directory import Session
from tests.support.standins.sites import PROJECT
from tests.support.waiting import wait_for

# name: the site, what differs from its rules, the request's fields
SETUPS = {
    "slurm": (None, {}, {"system": "slurm", "directives": ("--gres=gpu:4",)}),
    "lsf": (
        "ornl.summit",
        {},
        {"system": "lsf", "directives": (f"-P {PROJECT}",), "submit_by": "argument", "launch_node": True},
    ),
    "plain-lsf": ("llnl.lassen", {"launch_node": False, "project": None}, {"system": "lsf"}),
    "pbs": (
        "anl.polaris",
        {},
        {"system": "pbs", "directives": (f"-A {PROJECT} -q debug -l filesystems=home",)},
    ),
    "flux": ("llnl.tuolumne", {}, {"system": "flux", "directives": (f"--setattr=bank={PROJECT}",)}),
}
STAND_INS = ["lsf", "pbs", "flux"]
FOUR = ["slurm", *STAND_INS]
WAIT = """\
trap '' HUP
for signal in INT TERM USR2 ALRM; do trap "echo $signal >got; kill \\$!; exit 9" $signal; done
sleep 100 & echo >started; wait"""
LOOK = """\
import json, os, sys
from ensemble.batch.registry import SYSTEMS
system = SYSTEMS[sys.argv[1]]
granted = system.allocation(sys.argv[2] == "True")
seen = {"job": system.current_job(), "nodes": list(granted.nodes), "deadline": granted.deadline}
print(json.dumps(seen | {"env": dict(os.environ)}))
"""


class Queue:
    def __init__(self, fields, site):
        self.site, self.system = site, SYSTEMS[fields["system"]]
        self.request = JobRequest(name="contract", nodes=2, minutes=90, **fields)

    def submit(self, *setup, directory="session", held=False, more=(), runs_the_pilot=False, **fields):
        """The product's own script, which as a rule ends after its `setup` lines and so starts no pilot."""
        if held and self.site:
            self.site.switch("hold")
        elif held:
            more = ("--begin=now+1hour",)
        request = replace(
            self.request,
            setup=setup if runs_the_pilot else (*setup, "_ens_end $?"),
            directives=(*self.request.directives, *more),
            **fields,
        )
        self.session = session = Session(Path(directory).absolute())
        (files := session.job_files("jobs/1")).directory.mkdir(parents=True)
        session.script.write_text(job_script.render(request, session, 1, os.getcwd()))
        self.submitted = replace(request, mark=files.mark)
        return self.system.submit(self.submitted, session.script, session.log)

    def until(self, job, phase):
        return wait_for(
            lambda: (now := self.system.status(job)) and now.phase == phase and now, f"{job}: {phase}"
        )

    def look(self):
        """Shell text that writes what the pilot would learn about its job."""
        Path("look.py").write_text(f"import sys; sys.path += {sys.path!r}\n{LOOK}")
        argv = [sys.executable, "look.py", self.system.name, str(self.request.launch_node)]
        return f"{shlex.join(argv)} >seen.new && mv seen.new seen"


def only(*names):
    return pytest.mark.parametrize("queue", names, indirect=True)


def written(name):
    return wait_for(lambda: Path(name).exists() and Path(name).read_text(), f"the file {name}")


def queue_of(name, request, **rules):
    """`request` is pytest's, and `rules` are for a pretended site."""
    if name == "local":
        return Queue({"system": "local"}, None)
    machine, own_rules, fields = SETUPS[name]
    if machine is None:
        request.getfixturevalue("slurm")
    return Queue(fields, machine and request.getfixturevalue("site")(machine, **own_rules, **rules))
