"""The mirrors against a real RabbitMQ and a real MongoDB."""

import contextlib
import json
import os
import shutil
import signal
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

from ensemble.journal.records import SessionEnded
from ensemble.session.directory import Session
from ensemble.session.ownership import SessionJournal
from tests.support import journals, product
from tests.support.product import COMMAND, ensemble
from tests.support.servers import EXCHANGE, MARK, PASSWORD, Mongo, Queue, Rabbit
from tests.support.waiting import until, wait_for

RABBITMQ, MONGODB = "ENSEMBLE_RABBITMQ_URL", "ENSEMBLE_MONGODB_URL"
ONE_TASK = {"name": "one", "tasks": [{"name": "only", "command": "true"}]}
LIFE = ["task.pending", "task.waiting", "task.running"]

pytestmark = pytest.mark.filterwarnings("ignore:BlockingConnection is deprecated")


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        both = []
        for kind in (Rabbit, Mongo):
            both.append(stack.enter_context(contextlib.closing(kind(tmp_path_factory.mktemp(kind.__name__)))))
            both[-1].start()
        rabbit, mongo = both
        mongo.wait()
        mongo.add_user()
        rabbit.wait()
        yield rabbit, mongo


@pytest.fixture
def lab(servers, monkeypatch):
    """Both mirrors are on, with a new queue and a new database. The passwords are not percent-encoded."""
    rabbit, mongo = servers
    queue, database = Queue(rabbit), mongo.new_database()
    monkeypatch.setenv(RABBITMQ, rabbit.url(password=PASSWORD))
    monkeypatch.setenv(MONGODB, mongo.url(database.name, password=PASSWORD))
    yield SimpleNamespace(rabbit=rabbit, mongo=mongo, queue=queue, database=database)
    queue.delete()


def gated(name):
    return {"name": name, "command": until(f"{name}.go")}


def stories(events):
    found = {}
    for event in events:
        found.setdefault(event.get("name", "session"), []).append(event["event"])
    return found


def stored_states(database):
    return {task["name"]: task["state"] for task in database.tasks.find()}


def assert_level(database, events):
    """Both mirrors say what `ensemble inspect` says."""
    truth = product.inspect()
    fields = ("uid", "path", "state", "exit_code", "attempts", "started", "ended", "sandbox")

    def table(tasks):
        return {task["uid"]: [task[field] for field in fields] for task in tasks}

    last_words = {event["uid"]: event for event in events if "uid" in event}.values()
    assert table(database.tasks.find({"session": truth["session"]})) == table(truth["tasks"])
    assert table(event for event in last_words if event["event"] != "task.removed") == table(truth["tasks"])
    for session in (database.sessions.find_one({"session": truth["session"]}), events[-1]):
        assert session["state"] == truth["state"]
        assert +Counter(session["tasks"]) == Counter(task["state"] for task in truth["tasks"])


def test_the_servers_listen_on_loopback_only(servers):
    rabbit, mongo = servers
    assert rabbit.listeners(rabbit.epmd) | mongo.listeners() <= {"127.0.0.1", "::1"}


def test_a_run_arrives_whole_and_without_its_shell_text(lab):
    failures = Queue(lab.rabbit, "task.failed.study_v2.#")
    odd = "$set.a.b #* ü" + "x" * 300
    tasks = [
        {"name": odd, "command": "echo token-1", "environment": {"KEY": "token-2"}},
        {"name": "$where", "command": "true", "pre_exec": ["false token-3"], "retries": 1, "retry_pause": 0},
    ]
    stages = [{"name": "a.b", "tasks": tasks}, {"tasks": [{"name": "later", "command": "true"}]}]
    done = product.run({"name": "study.v2", "pipelines": [{"name": "$p", "stages": stages}]}, status=1)

    assert "behind" not in done.stderr
    events = lab.queue.events()
    assert stories(events) == {
        "session": ["session.queued", "session.running", "session.failed"],
        odd: [*LIFE, "task.done"],
        "$where": [*LIFE, "task.retried", "task.running", "task.failed"],
        "later": ["task.pending", "task.canceled"],
    }
    assert_level(lab.database, events)
    assert len({event["id"] for event in events}) == len(events)
    for _, properties, event in lab.queue.messages:
        assert (properties.message_id, properties.type) == (event["id"], event["event"])
        assert (properties.content_type, properties.delivery_mode) == ("application/json", 2)
    (failure,) = failures.events()
    assert failures.messages[0][0] == f"task.failed.study_v2.{failure['session_id']}._p.a_b._where"
    assert failure["cause"] == {"kind": "pre_exec", "rank": 0, "node": failure["nodes"][0]}
    assert next(event for event in events if event["event"] == "task.retried")["cause"] == failure["cause"]
    assert lab.database.tasks.find_one({"name": odd, "stage": "a.b", "pipeline": "$p"})["state"] == "DONE"
    assert "token-3" in product.tasks()["$where"]["cause"]["message"]
    assert "token-" not in str([events, *lab.database.tasks.find(), *lab.database.sessions.find()])
    plan = lab.database.tasks.find({"session_id": failure["session_id"], "state": "FAILED"}).explain()
    assert "IXSCAN" in str(plan["queryPlanner"]["winningPlan"])
    failures.delete()

    manual = (product.ROOT / "docs/mirrors.md").read_text()
    assert [field for field in {*failure, *events[-1]} if f"`{field}`" not in manual] == []


def test_servers_that_hang_and_restart_in_the_middle_of_a_run_miss_nothing(lab):
    many = {"name": "t{{i}}", "sweep": {"i": list(range(10))}, "command": "true"}
    stages = [
        [gated("first")],
        [many],
        [{"name": "mark", "command": f"echo yes >{Path.cwd()}/mark"}, gated("last")],
    ]
    client = product.start(*COMMAND, "run", product.write({"stages": [{"tasks": each} for each in stages]}))
    try:
        wait_for(lambda: stored_states(lab.database).get("first") == "RUNNING", "the first task in MongoDB")
        wait_for(lambda: "task.running" in stories(lab.queue.events()).get("first", ()), "its event")
        lab.rabbit.bind_at_start(lab.queue)
        # What is sent now is taken by the kernel, and dies with the server.
        lab.rabbit.freeze()
        lab.mongo.freeze()
        try:
            Path("first.go").touch()
            product.wait_for_file("mark")
            wait_for(lambda: product.tasks()["mark"]["state"] == "DONE", "the run to go on")
        finally:
            for server in (lab.rabbit, lab.mongo):
                server.kill()
                server.start()
            lab.mongo.wait()
            lab.rabbit.wait()
        wait_for(lambda: stored_states(lab.database).get("mark") == "DONE", "MongoDB to catch up")
        wait_for(lambda: "task.done" in stories(lab.queue.events()).get("mark", ()), "RabbitMQ to catch up")
    finally:
        Path("first.go").touch()
        Path("last.go").touch()
        done = product.finish(client)
        print(done.stderr, stories(lab.queue.events()))

    assert "behind" not in done.stderr
    assert MARK not in done.stderr
    events = lab.queue.distinct()
    assert [story for name, story in stories(events).items() if name != "session"] == 13 * [
        [*LIFE, "task.done"]
    ]
    assert_level(lab.database, events)


def test_a_wrong_password_costs_one_line_and_the_command_in_it_catches_up(lab, monkeypatch):
    with monkeypatch.context() as wrong:
        wrong.setenv(RABBITMQ, lab.rabbit.url(password=f"{MARK}%2Fwrong"))
        wrong.setenv(MONGODB, lab.mongo.url(lab.database.name, password=f"{MARK}@wrong"))
        run = product.run(ONE_TASK)
        again = ensemble("mirror", "last", status=1)
    (line,) = (line for line in run.stderr.splitlines() if "behind" in line)
    assert line.count("refused the user") == again.stderr.count("refused the user") == 2
    assert MARK not in run.stdout + run.stderr + again.stdout + again.stderr
    assert lab.queue.events() == []

    assert ensemble(*line.partition("To catch up: ensemble ")[2].split()).stdout.count("is up to date") == 2
    assert_level(lab.database, lab.queue.events())


def test_each_destination_has_its_own_cursor_and_repeats_change_nothing(lab, monkeypatch):
    product.run(ONE_TASK)
    events, documents = lab.queue.events(), list(lab.database.tasks.find())

    monkeypatch.setenv(RABBITMQ, lab.rabbit.url(user="writer"))  # Who may not declare the exchange.
    ensemble("mirror", "last")
    assert lab.queue.events() == events

    ensemble("mirror", "last", "--from-start")
    assert lab.queue.events() == 2 * events
    assert list(lab.database.tasks.find()) == documents

    queue, database = Queue(lab.rabbit, vhost="other"), lab.mongo.new_database()
    monkeypatch.setenv(RABBITMQ, lab.rabbit.url("other"))
    monkeypatch.setenv(MONGODB, lab.mongo.url(database.name))
    ensemble("mirror", "last")
    assert queue.events() == events
    assert list(database.tasks.find()) == documents
    queue.delete()


def test_the_mirror_declares_its_exchange_and_waits_for_a_full_queue(lab, monkeypatch):
    monkeypatch.delenv(MONGODB)
    monkeypatch.setenv(RABBITMQ, lab.rabbit.url("other"))
    with lab.rabbit.channel("other") as channel:
        channel.exchange_delete(EXCHANGE)
    assert "behind" not in product.run(ONE_TASK).stderr

    full = Queue(lab.rabbit, vhost="other", arguments={"x-max-length": 2, "x-overflow": "reject-publish"})
    assert "a queue may be full" in ensemble("mirror", "last", "--from-start", status=1).stderr
    full.delete()
    roomy = Queue(lab.rabbit, vhost="other")
    ensemble("mirror", "last")
    assert stories(roomy.events())["only"] == [*LIFE, "task.done"]


def test_a_salvaged_session_replaces_what_was_cut_off(lab):
    once = f"mkdir {Path.cwd()}/ran"
    product.run({"stages": [{"tasks": [{"name": n, "command": c}]} for n, c in (("a", "true"), ("b", once))]})
    before = lab.queue.events()
    segment, _ = journals.damage_last("TaskEnded")
    assert "--salvage" in ensemble("mirror", "last", status=2).stderr
    # As if MongoDB had taken a task from the lost part, and the feeder had ended before it heard so.
    (cursor,) = segment.parent.parent.glob("mirrors/mongodb-*")
    cursor.write_text(json.dumps(json.loads(cursor.read_text()) | {"confirmed": 1}))
    lab.database.tasks.insert_one({"session_id": before[0]["session_id"], "name": "lost", "state": "DONE"})

    ensemble("resume", "last", "--salvage", status=1)

    assert stored_states(lab.database) == {"a": "DONE", "b": "FAILED"}
    news = lab.queue.distinct()[len(before) :]
    assert stories(news)["b"] == ["task.failed", *LIFE, "task.failed"]
    assert "a" not in stories(news)
    assert_level(lab.database, lab.queue.distinct())


def test_a_script_is_mirrored_with_its_callbacks_and_runs_share_a_database(lab):
    script = product.script(
        """
        import logging, sys
        from ensemble import AppManager, Pipeline, Stage, Task

        logging.basicConfig(level=logging.DEBUG)

        def stage(name):
            made = Stage(name=name)
            made.add_tasks(Task(name=name, executable="true"))
            return made

        for adaptive in (False, True):
            pipeline, first = Pipeline(name="p"), stage("first")
            if adaptive:
                first.post_exec = lambda: pipeline.add_stages(stage("added"))
            pipeline.add_stages(first)
            manager = AppManager(name="series")
            manager.workflow = [pipeline]
            manager.run()
        assert not [name for name in sys.modules if name.startswith("radical")]
        """
    )
    assert MARK not in script.stderr
    assert "behind" not in script.stderr
    assert [each["tasks"]["DONE"] for each in lab.database.sessions.find().sort("created")] == [1, 2]
    assert lab.database.tasks.count_documents({"ensemble": "series", "path": "p/first/first"}) == 2
    assert stories(lab.queue.events())["added"] == [*LIFE, "task.done"]


def test_an_executors_calls_are_mirrored_without_their_arguments_or_results(lab):
    product.script(
        """
        from ensemble import Executor

        with Executor() as pool:
            assert list(pool.map(str.lower, ["token-1", "token-2"])) == ["token-1", "token-2"]
        """
    )
    events = lab.queue.events()
    assert_level(lab.database, events)
    assert [event["event"] for event in events].count("task.done") == 2
    assert "token-" not in str(events)


def test_a_detached_run_is_followed_to_the_death_of_its_pilot(lab):
    left = product.run({"tasks": [gated("stuck")]}, "--detach")
    command = left.stderr.partition("To feed them: ensemble ")[2].split()
    follower = product.start(*COMMAND, *command)
    try:
        wait_for(lambda: stored_states(lab.database) == {"stuck": "RUNNING"}, "the task in MongoDB")
        pilot = product.pilot()
        os.kill(pilot.pid, signal.SIGKILL)
        product.finish(follower)
    finally:
        Path("stuck.go").touch()
    assert lab.database.sessions.find_one()["cause"]["kind"] == "pilot"
    assert_level(lab.database, lab.queue.events())


def test_a_feeder_that_lags_does_not_undo_the_writes_of_another(lab, monkeypatch):
    monkeypatch.delenv(RABBITMQ)
    client = product.start(*COMMAND, "run", product.write({"tasks": [gated("only")]}))
    try:
        wait_for(lambda: stored_states(lab.database) == {"only": "RUNNING"}, "the task in MongoDB")
        (session,) = Path("sessions").iterdir()
        wait_for(
            lambda: any(b'"confirmed":0' not in f.read_bytes() for f in session.glob("mirrors/m*")),
            "a cursor",
        )
        lagging = shutil.copytree(session, Path("lagging", session.name))
    finally:
        Path("only.go").touch()
        product.finish(client)
    # The copy is a reader to which the end of the journal has not come through yet.
    SessionJournal(Session(lagging)).commit(lambda: [SessionEnded(1, "CANCELED")])

    ensemble("mirror", lagging)

    assert lab.database.sessions.find_one()["state"] == "DONE"
