"""The views of a session with pools, on journals that are written record by record."""

import json
import random

import msgspec
import pytest

from ensemble.batch.base import FORGOTTEN, JobStatus
from ensemble.journal import node_hours, records
from ensemble.journal.state import SessionState
from ensemble.mirrors import profiles
from ensemble.mirrors.documents import Documents
from ensemble.model.attempt import AttemptEnd
from ensemble.model.cause import Cause
from ensemble.model.task import RunningLimit
from ensemble.session import output
from ensemble.summary import store
from ensemble.summary.partial import PartialState
from ensemble.views import export, inspect
from ensemble.views.progress import Progress
from ensemble.views.status import StatusView
from tests.support.pooled_records import PREEMPTED, PooledRecords, overlapping_jobs
from tests.support.simulator.specs import bag, pipeline, stage, task
from tests.support.states import everything


def status(played, observer=None):
    observer = observer or played.observer()
    return json.loads(msgspec.json.encode(StatusView(observer, played.now).as_json(None)))


def text(played, observer=None):
    return StatusView(observer or played.observer(), played.now).text()


def rows(page):
    return [" ".join(line.split()) for line in page.splitlines()]


def why(played, name):
    observer = played.observer()
    found = StatusView(observer, played.now).as_json([observer.state.tasks[played.uid(name)]])
    return tuple(found["tasks"][0]["waits"].values())


def test_status_shows_each_job_and_why_no_further_one_is_submitted():
    played = PooledRecords(bag(task("md", gpus=1), task("fit", cores=3)), max_node_hours=50)
    first, second = played.start("sim", "n0", "n1"), played.start("post", "n1")
    played.run(first, "md", "n0", [0], [0]).run(second, "fit", "n1", [0, 1, 2])
    played.words[played.turn_away("sim").submit("sim", 8, min_nodes=2)] = JobStatus(
        "queued", "Priority", "12:30"
    )
    played.add(records.NodesReleased, ("n1",), job=first).wait(360).request("post")
    played.add(records.PoolHeld, "sim", "site_limit", "the site allows no more jobs")
    page = rows(text(played.add(records.Notice, "Pool post submits no job for the moment.", "pools")))
    assert not any("for the moment" in line for line in page)
    assert (
        "Jobs 2 running, 1 queued, 1 to be submitted" in page and "In use 4 of 8 cores, 1 of 2 GPUs" in page
    )
    assert any(line.startswith("Node hours 0.2 held, of a budget of 50;") for line in page)
    start = page.index("JOB ID POOL QUEUE STATE NODES IN USE NOTE")
    assert page[start + 1 : start + 8] == [
        "1 101 sim sim-queue RUNNING 2, 1 given back 1 of 4 cores, 1 of 2 GPUs running for 6 min 0 s; 54 min 0 s left",
        "2 102 post post-queue RUNNING 1 3 of 4 cores running for 6 min 0 s; 54 min 0 s left",
        "4 104 sim sim-queue QUEUED 2 to 8 submitted 6 min 0 s ago (Priority); estimated start 12:30",
        "5 post post-queue QUEUED 1 it waits for somebody who can submit it",
        "",
        "No more jobs are submitted:",
        "sim: the site allows no more jobs",
    ]
    found = status(played)
    assert (found["cores"], found["queue"], found["deadline"]) == ({"held": 4, "total": 8}, None, 1e9 + 3600)
    assert [(job["id"], job["pool"], job["queue"], job["gpus"]) for job in found["jobs"][:2]] == [
        ("101", "sim", "sim-queue", {"held": 1, "total": 2}),
        ("102", "post", "post-queue", {"held": 0, "total": 0}),
    ]
    assert found["jobs"][2]["waits"] == {"reason": "Priority", "start": "12:30"}
    assert found["jobs"][2]["size"] == {"nodes": 8, "min_nodes": 2, "walltime": 60, "min_walltime": 60}
    assert [(hold["pool"], hold["kind"]) for hold in found["holds"]] == [("sim", "site_limit")]
    assert inspect.listing([played.session])[0]["summary"].endswith(
        "jobs: 2 running, 1 queued, 1 to be submitted"
    )


def test_many_ended_jobs_are_summed_up():
    played = PooledRecords(bag(task("t")))
    for number in range(30):
        played.turn_away("sim").end(played.start("sim", "n0"), None if number % 3 else PREEMPTED).wait(1)
    played.submit("sim")
    assert "... and 27 earlier jobs: 18 idle, 9 preempted; --json has all." in text(played)
    assert "... and 21 earlier jobs: 14 idle, 7 preempted" in inspect.overview(played.observer())
    assert len(status(played)["jobs"]) == 31 and "QOS" not in text(played)


@pytest.mark.parametrize("has_had_a_job", [False, True])
def test_status_says_that_no_job_is_left(has_had_a_job):
    played = PooledRecords(bag(task("t")))
    if has_had_a_job:
        played.run(job := played.start("sim", "n0"), "t", "n0", [0])
        played.words[job] = JobStatus("ended", ending="preempted")
    page = text(played.wait(100))
    assert "no job is running or queued" in page and "To continue where it stopped: ensemble resume" in page
    assert "no job is running or queued" in inspect.overview(played.observer())


def test_status_says_at_once_that_a_requested_job_has_nobody_to_submit_it():
    played = PooledRecords(bag(task("t")))
    played.request("sim")
    page = rows(text(played))
    assert page[3:5] == [
        "Jobs none runs or is queued; 1 to be submitted",
        "No client is there to submit any. To continue: ensemble resume played",
    ]
    assert status(played.wait(100))["jobs"] == []


def test_a_colleague_does_not_take_hidden_jobs_for_ended(monkeypatch):
    played = PooledRecords(bag(task("t")))
    played.words[played.submit("sim")] = FORGOTTEN
    assert status(played)["state"] != "QUEUED"
    monkeypatch.setattr("ensemble.views.observer.other_owner", lambda directory: "ada")
    assert status(played)["state"] == "QUEUED" and "no word of it from here" in text(played)


def test_each_jobs_launchers_have_a_log_of_their_own():
    played = PooledRecords(bag(task("a", ranks=2, logged=True), task("b", ranks=2, logged=True)))
    for name, node in (("a", "n0"), ("b", "n1")):
        played.run(job := played.start("sim", node), name, node, [0])
        log = played.session.for_job(played.state.jobs[job - 1]).node_log("")
        log.parent.mkdir(exist_ok=True)
        log.write_text(f"{played.uid(name)} 1 out| from {name}\n")
    tails = [output.tail(played.session, each, "stdout", 5) for each in played.state.tasks.values()]
    assert tails == [["from a"], ["from b"]]


def test_a_task_waits_for_a_job_of_its_pool_or_for_a_place_in_the_one_that_holds_it():
    sims = [task(name, gpus=2, pool="sim") for name in ("a", "b", "c")]
    others = task("post", pool="post"), task("wide", ranks=3, cores=4), task("long", duration=4000)
    limited = [task(name, limit=RunningLimit("copy", 1)) for name in ("held", "next")]
    played = PooledRecords(bag(*sims, *others, *limited))
    played.submit("sim")
    assert why(played, "a") == ("queue", "it waits for a job of pool sim; 1 queued")
    job = played.start("sim", "n0")
    assert why(played, "a") == ("turn", "there is room in Slurm job 102, which has not been given it yet")
    played.run(job, "a", "n0", [0], [0, 1]).assign(job, "b", "held")
    played.add(records.PoolHeld, "post", "max_node_hours", "a further job could pass the budget")
    lack = "it needs 1 core and 2 GPUs, and 3 cores and 0 GPUs are free"
    assert why(played, "b") == ("resources", f"Slurm job 102 holds it; {lack}")
    assert why(played, "c") == (
        "resources",
        f"no running job of pool sim has room for it; in Slurm job 102, {lack}",
    )
    assert why(played, "post")[1].endswith(
        "of pool post; none is submitted: a further job could pass the budget"
    )
    assert why(played, "wide") == ("queue", "it waits for a job that it fits; 1 queued")
    assert [why(played, name)[0] for name in ("long", "held", "next")] == ["walltime", "turn", "max_running"]
    played.add(records.JobClosing, "own", PREEMPTED, job=job)
    assert why(played, "b") == ("queue", "Slurm job 102, which holds it, is ending; it needs another job")


def test_the_estimate_goes_by_the_jobs_that_can_take_each_task():
    def tasks(pool, number):
        return [task(f"{pool}{i}", cores=4, duration=100, pool=pool) for i in range(number)]

    played = PooledRecords(bag(*tasks("sim", 12), *tasks("post", 8)))
    played.start("sim", "n0"), played.start("sim", "n1", "n2")
    finish = status(played)["finish"]
    assert (finish["time"] - played.now, finish["at_least"]) == (400, True)
    assert finish["basis"].endswith("with the 2 jobs running now, which cannot take 8 tasks")
    played.start("post", "n3")
    finish = status(played)["finish"]
    assert (finish["time"] - played.now, finish["at_least"]) == (800, False)


def test_inspect_adds_up_node_hours_and_shows_each_attempts_job():
    played = overlapping_jobs()
    observer = played.observer()
    tasks = list(observer.state.tasks.values())
    found = json.loads(b"".join(export.as_json(observer, tasks, is_whole=True)))
    assert found["node_hours"] == {
        "held": 0.3,
        "busy": 0.2,
        "idle": 0.1,
        "pools": [
            {"pool": "sim", "held": 0.15, "busy": 0.1, "idle": 0.05},
            {"pool": "post", "held": 0.15, "busy": 0.1, "idle": 0.05},
        ],
    }
    assert node_hours.used(played.state.jobs, played.now) == pytest.approx(0.3)
    assert [(job["id"], job["pool"], list(job["released"])) for job in found["jobs"]] == [
        ("101", "sim", ["n1"]),
        ("103", "post", []),
        ("104", "post", []),
    ]
    assert [each["job"] for each in found["tasks"]] == ["101", "104"]
    assert "in all 0.3 0.2 (67%) 0.1" in rows(inspect.overview(observer))
    details = rows(inspect.details(observer, tasks[1:], colour=False))
    assert "Attempt 1 in Slurm job 103 (pool post): [preempted] the batch job was preempted" in details
    assert "Job Slurm job 104 (pool post)" in details


def test_a_suspended_job_holds_nothing_and_is_not_busy():
    played = PooledRecords(bag(task("t", cores=4)))
    played.run(job := played.start("post", "n0"), "t", "n0", range(4)).wait(180)
    played.add(records.JobSuspended, job=job).wait(900).add(records.JobContinued, job=job).wait(180)
    played.finish("t").end(job).add(records.SessionEnded, "DONE")
    assert "in all 0.1 0.1 (100%) 0" in rows(inspect.overview(played.observer()))


def test_progress_tells_of_each_job_once_and_of_no_request_that_met_the_limit(capsys):
    history = overlapping_jobs().history
    state = SessionState()
    progress = Progress(None, state)
    for record in history:
        state.apply(record)
        progress.note(record)
        for _ in range(2):
            progress.jobs(
                lambda job: JobStatus("queued", "Priority") if job.number == 1 else JobStatus("running")
            )
    assert [line.lstrip("0123456789: ") for line in capsys.readouterr().err.splitlines()][:9] == [
        "Submitted Slurm job 101 (pool sim) for 2 nodes, 60 min, in queue sim-queue.",
        "Slurm job 101 (pool sim) is waiting in the queue (Priority).",
        "Slurm job 101 (pool sim) is running on 2 nodes.",
        "Slurm job 101 (pool sim) has given back 1 node.",
        "Submitted Slurm job 103 (pool post) for 1 shared node, 60 min, in queue post-queue.",
        "Slurm job 103 (pool post) is running on 1 node.",
        "Slurm job 101 (pool sim) has ended, since it was idle.",
        "Slurm job 103 (pool post) has ended: [preempted] the batch job was preempted",
        "Submitted Slurm job 104 (pool post) for 1 node, 60 min, in queue post-queue.",
    ]


def test_progress_gives_a_warning_once_for_all_jobs(capsys):
    progress = Progress(None, PooledRecords(bag(task("t"))).state)
    for node in ("n0", "n1"):
        progress.note(records.Notice(0, f"Some ranks on {node} run unpinned.", "unpinned"))
    assert capsys.readouterr().err == "warning: Some ranks on n0 run unpinned.\n"


def test_mirrors_do_not_take_a_jobs_end_for_the_sessions(tmp_path):
    played = overlapping_jobs()
    documents, events = Documents(played.session), []
    for line, record in enumerate(played.history):
        events += map(documents.event, documents.timeline.apply(record, line))
    assert [(each["state"], each["nodes"]) for each in events if "continues" in each] == [
        ("QUEUED", []),
        ("RUNNING", ["n0", "n1"]),
        ("RUNNING", ["n0"]),
        ("RUNNING", ["n0", "n1"]),
        ("RUNNING", ["n1"]),
        ("QUEUED", []),
        ("RUNNING", ["n2"]),
        ("QUEUED", []),
        ("DONE", []),
    ]
    assert [each["cause"]["kind"] for each in events if each["event"] == "task.retried"] == ["preempted"]
    profiles.export(played.session, tmp_path)
    tasks, pilots = (tmp_path / "tasks.prof").read_text(), (tmp_path / "pilots.prof").read_text()
    assert tasks.count("task_run_start") == tasks.count("task_run_stop") == 3
    assert ".attempt.1,FAILED,preempted" in tasks and pilots.count(",NEW,") == 3


def play_at_random(played, chance, steps):
    """Yields after each of so many moves of the jobs, each of which has one node and runs a task on each core."""
    played.submit("sim")  # It stays in the queue, so that the session never counts as abandoned.
    for _ in range(steps):
        jobs = [job for job in played.wait(1).state.live_jobs if job.ready]
        if len(jobs) < 3:
            played.start(chance.choice(["sim", "post"]), f"n{len(played.state.jobs)}")
            continue
        job, tasks = chance.choice(jobs), played.state.tasks.values()
        own = [each for each in tasks if each.holder == job.number]
        running, waiting = ([each for each in own if each.state == state] for state in ("RUNNING", "WAITING"))
        free = {0, 1, 2, 3} - {each.layout.runs[0].slots[0].cpus[0] for each in running}
        luck = chance.random()
        if luck < 0.03:
            played.end(job.number, PREEMPTED)
        elif luck < 0.1 and waiting:
            played.add(records.TasksReturned, (waiting[0].spec.uid,), job=job.number)
        elif luck < 0.15 and running:
            played.add(
                records.TaskRetried, running[0].spec.uid, AttemptEnd(1, Cause("exit", "it has failed"))
            )
        elif luck < 0.4 and running:
            played.finish(running[0].spec.name)
        elif free and waiting:
            played.run(job.number, waiting[0].spec.name, job.nodes[0], [min(free)])
        else:
            ready = (each for each in tasks if each.state == "WAITING" and not each.holder)
            names = [each.spec.name for each in ready if each.spec.pool in ("", job.pool)]
            played.assign(job.number, *names[:2])
            played.add(records.PoolHeld, job.pool, "enough", f"{len(names)} tasks are ready")
        yield


def sweep(pipelines, width):
    pools = ("", "sim", "post")
    return [
        pipeline(f"p{i}", stage("s", *(task(f"t{i}-{j}", pool=pools[j % 3]) for j in range(width))))
        for i in range(pipelines)
    ]


def test_summary_plus_tail_equals_replay():
    played, chance = PooledRecords(sweep(12, 4)), random.Random(1)
    store.advance(played.session.directory)
    for _ in play_at_random(played, chance, 150):
        if chance.random() < 0.15:
            store.advance(played.session.directory)
        if chance.random() < 0.3:
            quick, whole = played.observer(from_summary=True), played.observer()
            assert isinstance(quick.state, PartialState)
            assert (status(played, quick), text(played, quick)) == (
                status(played, whole),
                text(played, whole),
            )
            assert everything(quick.state) == everything(whole.state)
    assert {type(each) for each in played.history} >= {
        records.TasksReturned,
        records.TaskRetried,
        records.JobEnded,
    }


@pytest.mark.parametrize(("pipelines", "width"), [(1, 1500), (300, 5)])
def test_status_loads_few_tasks_and_a_watcher_moves_on(pipelines, width):
    played = PooledRecords(sweep(pipelines, width))
    moves = play_at_random(played, random.Random(2), 100)
    next(moves)
    store.advance(played.session.directory)
    observer = played.observer(from_summary=True)
    for number, _ in enumerate(moves):
        if number == 80:
            store.advance(played.session.directory)
    observer.look()
    assert text(played, observer) == text(played) and "3 running, 1 queued" in text(played)
    assert len(observer.state.loaded_tasks) < 40 and len(observer.state.loaded_pipelines) < 40
