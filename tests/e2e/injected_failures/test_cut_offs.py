"""A task that is cut off is never done, whatever its exit status, and one that had finished stays done."""

import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.support import product
from tests.support.injected_failures import begin, ends, here
from tests.support.resources import LOCAL, SLURM
from tests.support.waiting import wait_for

# Each task leaves a file in `begun`, and a line in `finished` if it gets to its end. The long ones do so only in a
# later job, which finds the file `go`.
SAVER = """\
#!/bin/bash
trap 'exit 0' TERM
: >{here}/begun/$1
[ -e {here}/go ] || {{ sleep $2 & wait $! || exit 0; }}
[ $ENSEMBLE_RANK != 0 ] || echo $1 >>{here}/finished
"""
WORKFLOW = """\
import os, signal, time
from pathlib import Path
from ensemble import AppManager, Pipeline, Stage, Task

here = Path.cwd()

def call(name):
    signals = []
    signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
    (here / "begun" / name).touch()
    while not (here / "go").exists():
        if signals:
            return "half of it"
        time.sleep(0.05)
    with open(here / "finished", "a") as stream:
        print(name, file=stream)

def program(name, seconds=200, **fields):
    return Task(name=name, executable=str(here / "saver"), arguments=[name, str(seconds)], **fields)

def shell(name, trap, **fields):
    work = f"[ -e {{here}}/go ] || {{{{ sleep 200 & wait $! || exit; }}}}"
    end = f"[ $ENSEMBLE_RANK != 0 ] || echo {{name}} >>{{here}}/finished"
    return Task(name=name, command=f"{{trap}}; : >{{here}}/begun/{{name}}; {{work}}; {{end}}", **fields)

saves = "trap 'exit 0' TERM"
long = [
    task
    for n in range({each})
    for task in (
        program(f"program-{{n}}"),
        shell(f"shell-{{n}}", saves),
        shell(f"plain-{{n}}", ":"),
        Task(name=f"call-{{n}}", function=call, args=(f"call-{{n}}",)),
        program(f"ranks-{{n}}", ranks=2),
        shell(f"rankshells-{{n}}", saves, ranks=2),
    )
]
short = [program(f"short-{{n}}", 0.01) for n in range({short})]
manager = AppManager()
manager.resource_desc = {resource}
manager.workflow = [Pipeline(stages=[Stage(tasks=[program("early-0", 0)]), Stage(tasks=long + short)])]
manager.run()
"""


def finished():
    return Counter(Path("finished").read_text().split())


def start_workflow(resource, each=1, short=400):
    """Returns the client, once all long tasks are under way and the short ones follow each other."""
    Path("begun").mkdir()
    Path("finished").touch()
    Path(product.write(SAVER.format(here=Path.cwd()), "saver")).chmod(0o755)
    script = product.write(WORKFLOW.format(resource=resource, each=each, short=short), "script.py")
    client = product.start(sys.executable, script)

    def is_under_way():
        assert client.poll() is None, client.communicate()
        kinds = Counter(file.name.partition("-")[0] for file in Path("begun").iterdir())
        return kinds.pop("short", 0) > short / 10 and kinds.total() == 6 * each + 1

    wait_for(is_under_way, "the tasks to begin")
    return client


def check_cut_off(client, kind):
    """Checks the session as it was cut off, and after a resume. Returns the tasks that were cut off."""
    product.finish(client, None)
    before, cut_off = ends(), {file.name for file in Path("begun").iterdir()} - set(finished())
    done = {name for name, (state, _) in before.items() if state == "DONE"}
    assert "early-0" in done and done <= set(finished())
    assert {cause for state, cause in before.values() if state != "DONE"} == {kind}
    Path("go").touch()
    product.ensemble("resume", "last")
    assert set(finished()) == set(before) and all(finished()[name] == 1 for name in done)
    return cut_off


@pytest.mark.parametrize("options", [[], ["--signal=TERM", "--full"]], ids=["cancel", "bare_signal"])
def test_what_scancel_cuts_off_runs_again(slurm, options):
    client = start_workflow(SLURM)
    slurm.output("scancel", *options, *slurm.jobs())
    check_cut_off(client, "canceled")


def test_what_preemption_cuts_off_runs_again(own_slurm):
    slurm = own_slurm(2, features="partitions")
    client = start_workflow(SLURM | {"queue": "preempt"})
    slurm.output("sbatch", "--partition=cpu", "--exclusive", "--output=/dev/null", "--wrap=:")
    check_cut_off(client, "preempted")


def test_what_ensemble_cancel_cuts_off_runs_again():
    client = start_workflow(LOCAL | {"cpus": 12})
    product.ensemble("cancel", "last")
    check_cut_off(client, "canceled")


def test_a_task_that_exits_0_at_its_timeout_has_failed():
    command = f"trap 'echo >{here('saved')}; exit 0' TERM; sleep 200 & wait"
    product.finish(begin(LOCAL, [{"name": "saver", "command": command, "timeout": 2}]), 1)
    assert Path("saved").exists() and ends() == {"saver": ("FAILED", "timeout")}
