"""What every batch system must do. Slurm is real; LSF, PBS and Flux are stand-ins."""

import json
import os
import shlex
import shutil
import sys
import time
from pathlib import Path

import pytest
from msgspec.structs import replace

from ensemble.batch.base import BatchError
from ensemble.batch.registry import SYSTEMS
from ensemble.exceptions import Refused
from ensemble.model.job import JobHandle, JobRequest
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

    def submit(self, *setup, directory="session", held=False, more=()):
        """The product's own script, which ends after its `setup` lines and so starts no pilot."""
        if held and self.site:
            self.site.switch("hold")
        elif held:
            more = ("--begin=now+1hour",)
        request = replace(
            self.request, setup=(*setup, "_ens_end $?"), directives=(*self.request.directives, *more)
        )
        self.session = session = Session(Path(directory).absolute())
        (files := session.job_files("jobs/1")).directory.mkdir(parents=True)
        session.script.write_text(job_script.render(request, session, 1, os.getcwd()))
        return self.system.submit(replace(request, mark=files.mark), session.script, session.log)

    def until(self, job, phase):
        return wait_for(
            lambda: (now := self.system.status(job)) and now.phase == phase and now, f"{job}: {phase}"
        )

    def look(self):
        """Shell text that writes what the pilot would learn about its job."""
        Path("look.py").write_text(f"import sys; sys.path += {sys.path!r}\n{LOOK}")
        argv = [sys.executable, "look.py", self.system.name, str(self.request.launch_node)]
        return f"{shlex.join(argv)} >seen.new && mv seen.new seen"


@pytest.fixture(params=FOUR)
def queue(request, site):
    machine, rules, fields = SETUPS[request.param]
    if machine is None:
        request.getfixturevalue("slurm")
    return Queue(fields, machine and site(machine, **rules))


def only(*names):
    return pytest.mark.parametrize("queue", names, indirect=True)


def written(name):
    return wait_for(lambda: Path(name).exists() and Path(name).read_text(), f"the file {name}")


@only(*SETUPS)
def test_a_job_knows_itself_and_its_variables_mean_nothing_once_it_has_ended(queue, monkeypatch):
    job = queue.submit(queue.look())
    seen = json.loads(written("seen"))
    assert seen["job"] == job.id
    assert len(seen["nodes"]) == 2
    assert all(node.startswith(("cn", "node")) for node in seen["nodes"])
    assert 88 * 60 < seen["deadline"] - time.time() <= 90 * 60
    assert queue.until(job, "ended").ending is None

    for name, value in seen["env"].items():
        if name.startswith(("SLURM", "LSB_", "PBS_", "FLUX_")):
            monkeypatch.setenv(name, value)
    assert queue.system.current_job() is None
    queue.system.cancel(job)
    Path("seen").unlink()
    second = queue.submit(queue.look(), directory="second")
    assert json.loads(written("seen"))["job"] == second.id != job.id


def test_a_live_job_does_not_count_on_a_host_outside_it(queue, monkeypatch):
    queue.submit(queue.look(), WAIT)
    for name, value in json.loads(written("seen"))["env"].items():
        if name.startswith(("SLURM_JOB", "LSB_", "PBS_", "FLUX_")):
            monkeypatch.setenv(name, value)
    assert queue.system.current_job() is None


def test_a_waiting_job_says_why_and_can_be_canceled(queue):
    job = queue.submit("touch ran", held=True)
    is_silent = queue.system.name == "flux" and queue.site.is_real  # About a queue that is stopped.
    status = wait_for(lambda: ((now := queue.system.status(job)).words or is_silent) and now, "a reason")
    assert status.phase == "queued"
    assert status.start or queue.site.is_real  # A queue that is stopped makes no estimate.
    queue.system.cancel(job)
    assert queue.until(job, "ended").ending == "canceled"
    assert not Path("ran").exists()


def test_canceling_a_running_job_signals_it(queue):
    job = queue.submit(WAIT)
    written("started")
    assert queue.system.status(job).phase == "running"
    queue.system.cancel(job)
    assert queue.until(job, "ended").ending == "canceled"
    assert written("got") == ("INT\n" if queue.system.name == "lsf" else "TERM\n")


@only(*STAND_INS)
def test_a_job_at_its_walltime_is_signaled_and_says_so(queue):
    job = queue.submit(WAIT)
    written("started")
    queue.site.jobs()[0].ask("expire")
    assert queue.until(job, "ended").ending == "walltime"
    assert written("got").strip() == {"lsf": "USR2", "pbs": "TERM", "flux": "ALRM"}[queue.system.name]


def test_a_refusal_quotes_the_system(queue):
    option = {"slurm": "--partition=nowhere", "flux": "--queue=nowhere"}.get(queue.system.name, "-q nowhere")
    with pytest.raises(
        Refused, match=rf"(?is){queue.system.title} refused the job:.*(nowhere|unknown queue)"
    ):
        queue.submit(more=(option,))


def test_a_job_that_was_never_there_has_ended(queue):
    job = {"flux": "fZZZZ"}.get(queue.system.name, "999999")
    job = JobHandle(queue.system.name, job)
    assert queue.system.status(job).phase == "ended"
    queue.system.cancel(job)


def test_the_job_has_the_submitters_environment_and_a_module_command(queue, monkeypatch):
    Path("modules/init").mkdir(parents=True)
    Path("modules/init/bash").write_text('module() {\n    export LOADED="$2"\n}\n')
    Path("bin").mkdir()
    shutil.copy("/bin/echo", "bin/my-tool")
    monkeypatch.setenv("MODULESHOME", os.path.abspath("modules"))
    monkeypatch.setenv("PATH", f"{os.path.abspath('bin')}:{os.environ['PATH']}")
    monkeypatch.setenv("MINE", 'a "b", c\\d')
    for name, value in {
        "SBATCH_EXPORT": "NONE",
        "BSUB_QUIET": "1",
        "PBS_DPREFIX": "#X",
        "LSB_HOSTS": "old",
    }.items():
        monkeypatch.setenv(name, value)
    rank = "bash -c 'module load fftw; echo $LOADED'"
    job = queue.submit("module load gcc", f'my-tool "$MINE|$LOADED|$({rank})|$LSB_HOSTS" >result')
    queue.until(job, "ended")
    assert Path("result").read_text() == 'a "b", c\\d|gcc|fftw|\n'
    assert queue.session.log.read_text() == ""


@pytest.mark.parametrize("directory", ['it\'s a "b" #1, %j %J {{id}} $HOME a:b é', "back\\slash %j"])
def test_a_job_that_dies_early_leaves_its_words_in_the_log_whatever_the_path(queue, directory):
    job = queue.submit("echo out", "echo err >&2", "no-such-program", directory=directory)
    queue.until(job, "ended")
    lines = [line for line in queue.session.log.read_text().splitlines() if " broker.err[0]: " not in line]
    assert lines[:2] == ["out", "err"]
    assert lines[-1] == "this setup line failed with status 127: no-such-program"
    assert queue.session.job_files("jobs/1").exit_status() == 1
    assert os.listdir() == [directory]


def test_setup_text_is_never_a_directive(queue):
    text = "#BSUB -q nowhere\n#PBS -q nowhere\n#flux: --queue=nowhere\n#SBATCH -p nowhere\n'\\n\t\r\u2028é\n"
    queue.until(queue.submit(f"cat >copy <<'END'\n{text}END"), "ended")
    assert Path("copy").read_bytes() == text.encode()


@only(*STAND_INS)
def test_banners_change_nothing_and_an_outage_is_no_news(queue):
    queue.site.switch(
        "banner", text='Cannot connect to LSF. Please wait ...\n{"motd": 1} {\n2030\nfinished\n4.2'
    )
    job = queue.submit(queue.look(), WAIT)
    seen = json.loads(written("seen"))
    assert (seen["job"], len(seen["nodes"])) == (job.id, 2)
    assert 88 * 60 < seen["deadline"] - time.time() <= 90 * 60
    queue.site.switch("outage")
    assert queue.system.status(job) is None
    with pytest.raises(BatchError):
        queue.system.cancel(job)
    queue.site.switch("outage", on=False)
    assert queue.system.status(job).phase == "running"
