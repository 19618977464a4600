"""A campaign goes on by its jobs alone."""

import json
from pathlib import Path

from ensemble.journal.reader import JournalReader
from tests.support import product
from tests.support.waiting import until, wait_for


def state_of(session):
    return JournalReader(Path(session)).replay()


def busy_jobs(state):
    """By pool, a job in which a task is running."""
    numbers = {task.holder for task in state.tasks.values() if task.state == "RUNNING"}
    return {job.pool: job for job in state.live_jobs if job.number in numbers}


def test_a_sweep_on_three_partitions_outlives_its_coordinator_and_a_preemption(own_slurm, monkeypatch):
    monkeypatch.setenv("ENSEMBLE_NODE_TIMEOUT", "5")
    monkeypatch.setenv("TESTBED_GRACE_SECONDS", "2")
    monkeypatch.setenv("TESTBED_KILL_SECONDS", "3")
    bed = own_slurm(4, features="partitions")
    product.write("extends: generic.slurm\nbatch: {poll_seconds: 1}\n", "bed.yaml")
    simulation = f'(({{{{t}}}} <= 2)) || {until("gate")}; test -n "$CUDA_VISIBLE_DEVICES" && echo $(({{{{t}}}} * 3)) >e'
    document = {
        "resource": {"resource": "bed.yaml", "walltime": 10, "nodes": 1},
        "pools": {"sim": {"queue": "gpu"}, "cheap": {"queue": "preempt"}, "post": {"queue": "cpu"}},
        "max_node_hours": 5,
        "tasks": [
            {
                "name": "md-{{t}}",
                "sweep": {"t": list(range(1, 17))},
                "command": simulation,
                "gpus_per_rank": 1,
            },
            {
                "name": "fit-{{t}}",
                "sweep": {"t": list(range(1, 17))},
                "command": f"{until('gate')}; echo energy $(cat {{{{sandbox:md-{{{{t}}}}}}}}/e)",
                "results": {"energy": r"energy (\d+)"},
                "pool": "post",
            },
        ],
    }
    session = product.run(document, "--detach").stdout.strip()

    def all_three_at_work(apart_from=0):
        state = state_of(session)
        jobs = busy_jobs(state)
        is_so = len(jobs) == 3 and all(job.number != apart_from for job in state.live_jobs)
        return is_so and state.role.job in (job.number for job in jobs.values()) and state

    state = wait_for(all_three_at_work, "tasks in all three partitions")
    assert sorted(bed.output("squeue", "-ht", "RUNNING", "-o", "%P").split()) == ["cpu", "gpu", "preempt"]
    coordinator = state.jobs[state.role.job - 1]
    bed.control("crash", coordinator.nodes[0])
    wait_for(lambda: coordinator.id not in bed.jobs("RUNNING"), "Slurm to notice the crash")
    bed.control("reboot", coordinator.nodes[0])

    cheap = busy_jobs(wait_for(lambda: all_three_at_work(coordinator.number), "a replacement"))["cheap"]
    bed.output(
        "sbatch", "-p", "gpu", "-w", cheap.nodes[0], "--exclusive", "-o", "/dev/null", "--wrap", "true"
    )
    wait_for(lambda: state_of(session).jobs[cheap.number - 1].ended, "the preempted job's end")
    Path("gate").touch()
    wait_for(lambda: state_of(session).ended and not bed.jobs(), "the end, and an empty queue")

    rows = json.loads(product.ensemble("results", session, "fit-*", "--json").stdout)
    assert [(int(row["t"]), row["energy"], row["state"]) for row in rows] == [
        (t, 3 * t, "DONE") for t in range(1, 17)
    ]
    found = product.inspect(session)
    causes = {job["id"]: job["cause"] and job["cause"]["kind"] for job in found["jobs"]}
    assert (found["state"], causes[coordinator.id], causes[cheap.id]) == ("DONE", "node_lost", "preempted")
    assert not product.processes()
