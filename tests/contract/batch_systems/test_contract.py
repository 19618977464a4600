"""What every batch system must do. Slurm is real; LSF, PBS and Flux are stand-ins."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest

from ensemble.batch.base import BatchError
from ensemble.exceptions import Refused
from ensemble.model.job import JobHandle
from tests.support.batch_queues import FOUR, SETUPS, STAND_INS, WAIT, only, queue_of, written
from tests.support.waiting import wait_for


@pytest.fixture(params=FOUR)
def queue(request):
    return queue_of(request.param, request)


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
