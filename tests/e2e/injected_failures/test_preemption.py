"""A preempted job gives its tasks their checkpoint signals and the grace time, and the work goes on in another job."""

import subprocess
from pathlib import Path

from tests.support import product
from tests.support.injected_failures import begin
from tests.support.needs import need
from tests.support.resources import SLURM
from tests.support.waiting import wait_for

GRACE = 15
SLOW = 6
"""Longer than a task has that is stopped."""
# In the next job each task finds that it has begun before, and is done at once.
BEGIN = "[ $ENSEMBLE_ATTEMPT = 1 ] || exit 0; {traps}; : >begun.$ENSEMBLE_RANK"
SAVE = f"sleep {SLOW}; : >saved.$ENSEMBLE_RANK"
ENDLESS = "while :; do sleep 1; done"


def shell(name, traps, work="sleep 200 & wait", **fields):
    return {"name": name, "command": f"{BEGIN.format(traps=traps)}; {work}", "sandbox": name, **fields}


def workload():
    need("mpicc.openmpi")
    source = product.ROOT / "tests/support/programs/checkpointer.c"
    subprocess.run(["mpicc.openmpi", source, "-o", "checkpointer"], check=True)
    warned, across = {"checkpoint_signal": "USR1"}, {"ranks": 2, "ranks_per_node": 1}
    finishes = {"traps": "trap 'kill -KILL $!' USR1", "work": "sleep 200 & wait; sleep 1"}
    return [
        shell("saves", f"trap '{SAVE}; exit 3' USR1", **warned),
        {"name": "mpi", "command": f"{Path.cwd()}/checkpointer {SLOW}", "sandbox": "mpi", **warned, **across},
        shell("finishes", **finishes, **warned),
        shell("ranks_finish", **finishes, **warned, **across),
        shell(
            "saves_on_term", f"trap 'trap \"\" TERM; {SAVE}; exit 0' TERM", ENDLESS, checkpoint_signal="TERM"
        ),
        shell("ranks_exit_0", "trap 'exit 0' TERM", **across),
        shell("plain", ":"),
        shell("endless", "trap : USR1", ENDLESS, **warned),
        {"name": "later", "command": "true", "after": ["finishes"]},
    ]


def marks(name):
    return sorted(
        f"{file.parent.name}{file.suffix}" for file in Path().glob(f"sessions/*/sandbox/*/{name}.?")
    )


def preempt(slurm, ranks):
    wait_for(lambda: len(marks("begun")) == ranks, "the tasks to begin")
    slurm.output(
        "sbatch", "--begin=now+2", "--partition=cpu", "--exclusive", "--output=/dev/null", "--wrap=:"
    )


def test_tasks_use_the_grace_time_and_go_on_in_another_job(own_slurm, monkeypatch):
    monkeypatch.setenv("TESTBED_GRACE_SECONDS", str(GRACE))
    slurm = own_slurm(2, features="partitions")
    client = begin(SLURM | {"queue": "preempt"}, workload(), max_allocations=2)
    preempt(slurm, 11)
    assert "A job is being preempted" in product.finish(client).stderr
    assert marks("saved") == ["mpi.0", "mpi.1", "saves.0", "saves_on_term.0"]
    first, second = product.inspect()["jobs"]
    assert first["cause"]["kind"] == "preempted"
    done_in = {name: task["job"] for name, task in product.tasks().items()}
    assert done_in == dict.fromkeys(done_in, second["id"]) | dict.fromkeys(
        ["finishes", "ranks_finish"], first["id"]
    )
