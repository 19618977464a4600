"""A reader that starts from a summary has to show what one shows that replays the journal."""

import random
import shutil
from collections import Counter
from itertools import islice

import pytest

from ensemble.batch import local
from ensemble.journal import records
from ensemble.journal.segments import Position
from ensemble.journal.state import SessionState
from ensemble.journal.writer import JournalWriter
from ensemble.model.job import JobHandle
from ensemble.session import ownership
from ensemble.session.directory import Session
from ensemble.session.host import Host
from ensemble.session.ownership import SessionJournal
from ensemble.session.salvage import salvage
from ensemble.summary import index, rows, store
from ensemble.summary.partial import PartialState
from ensemble.views import task_names
from ensemble.views.observer import Observer, briefly
from ensemble.views.status import StatusView
from tests.support import journals
from tests.support.simulator.played_session import Simulation
from tests.support.simulator.random_session import random_session
from tests.support.simulator.specs import after, bag, node, pipeline, stage, task
from tests.support.simulator.workers import Fate
from tests.support.states import everything, shown

_SEEDS = 0, 2, 3, 19
_COMMON = records.TaskStarted, records.TaskEnded, records.StageOpened, records.RequestAnswered


class _StoppedClock(Host):
    def time(self):
        return 2e9


@pytest.fixture(autouse=True)
def _small_pages(monkeypatch):
    monkeypatch.setattr(index, "TASKS_PER_PAGE", 4)
    monkeypatch.setattr(index, "PIPELINES_PER_PAGE", 2)


@pytest.mark.parametrize("seed", _SEEDS)
def test_summary_plus_tail_equals_replay(seed):
    played, chance = random_session(seed), random.Random(seed)
    directory = played.session.directory.with_name("cut")
    shutil.copytree(played.session.directory, directory, ignore=shutil.ignore_patterns("journal"))
    session = Session(directory, _StoppedClock())
    writer, replayed = JournalWriter(directory, Position(), None, journals.UnsyncedDisk()), None
    for cut, record in enumerate(journals.records(played.session.directory)):
        writer.append([record])
        writer.commit()
        if replayed is None and type(record).__name__ != "JobSubmitted":
            continue
        # The session's job is this process, so only a further job that nobody submits counts as abandoned.
        if replayed is None or replayed.has_concluded:
            replayed = Observer(session)
        replayed.look()
        if not (directory / "summary").exists() or chance.random() < 0.1:
            store.advance(directory)
        elif chance.random() < 0.02 and not replayed.has_concluded:
            shutil.rmtree(directory / "summary")
            store.update(directory, replayed.state, writer.position, record.time)
        if isinstance(record, _COMMON) and chance.random() < 0.8:
            continue
        observer = Observer(session, from_summary=True)
        assert isinstance(observer.state, PartialState)
        first, second = chance.sample(list(replayed.state.tasks.values()), 2)
        names, now = (first.spec.uid, second.path), record.time + chance.choice([0, 3])
        assert shown(observer, now, names) == shown(replayed, now, names), (cut, record)
        assert everything(observer.state) == everything(replayed.state), (cut, record)
    writer.close()


def test_the_random_sessions_have_the_records_that_change_tasks_or_pipelines():
    kinds = Counter()
    for seed in _SEEDS:
        directory = random_session(seed, f"seed-{seed}").session.directory
        kinds.update(type(each).__name__ for each in journals.records(directory))
    assert kinds.keys() >= {
        "StagesRevised", "PipelineSuspended", "CallbackDue", "CallbackReturned", "PipelineEnded", "NodeLost",
        "InputsStaged", "OutputsDue", "TaskRetried", "TaskRevised", "SessionEnded", "SessionResumed", "JobEnded",
        "TasksReleased",
    }  # fmt: skip


def half_played(shape):
    if shape == "one stage":
        made = bag(*(task(f"t{i}") for i in range(2000)))
    else:
        made = [
            pipeline(f"p{i}", stage("s", task("t0")), stage(f"then-{i}", task("t1"))) for i in range(1000)
        ]
    played = Simulation(made, lambda started: Fate(10 + started.index % 7))
    store.advance(played.session.directory)
    played.start(2, node(4))
    for _ in range(6):
        played.run(200)
        store.advance(played.session.directory)
    return played.run(20)


def view_of(played):
    names = list(islice(played.state.tasks, 1900, 1901)), [played.named("t1").path]
    return lambda observer: shown(observer, played.now, [*names[0], *names[1]])


@pytest.mark.parametrize("shape", ["one stage", "many pipelines"])
def test_a_reader_loads_little_and_writes_nothing(shape):
    played = half_played(shape)
    before = journals.files(played.session.directory)
    observer = Observer(played.session, from_summary=True)
    assert view_of(played)(observer) == view_of(played)(played.observer())
    assert len(observer.state.loaded_tasks) < 60 and len(observer.state.loaded_pipelines) < 70
    assert journals.files(played.session.directory) == before
    assert len(list(played.session.directory.glob("summary/*"))) < 12


def test_the_opening_of_a_large_stage_loads_only_the_tasks_that_start():
    played = Simulation(bag(*(task(f"t{i}") for i in range(500))))
    store.advance(played.session.directory)
    state = Observer(played.start(2, node(4)).session, from_summary=True).state
    assert (state.counts["WAITING"], len(state.loaded_tasks)) == (492, 8)


def test_a_gather_over_a_large_stage_is_explained_without_loading_it():
    groups, runs = {}, [task(f"t{i}") for i in range(6000)]
    played = Simulation(bag(*runs, task("mean", after=after(*runs, groups=groups))), groups=groups)
    store.advance(played.session.directory)
    observer = Observer(played.start(2, node(4)).run(15).session, from_summary=True)
    found = StatusView(observer, played.now).as_json(None)
    assert found["waiting"][-1]["message"] == (
        "it comes after * (6,000 tasks), of which p/s/t5800 and perhaps others have not ended"
    )
    assert found["finish"]["at_least"] and len(observer.state.loaded_tasks) < 250


def test_a_watcher_moves_on_to_later_summaries():
    played = half_played("one stage")
    observer = Observer(played.session, from_summary=True)
    for _ in range(5):
        store.advance(played.run(300).session.directory)
        observer.look()
        assert view_of(played)(observer) == view_of(played)(played.observer())
    assert len(observer.state.loaded_tasks) < 60


def _change_every_page(file):
    file.write_bytes(bytes(byte ^ (position % 16 == 0) for position, byte in enumerate(file.read_bytes())))


_HARM = {
    "deleted": lambda file: file.unlink(),
    "empty": lambda file: file.write_bytes(b""),
    "short": lambda file: file.write_bytes(file.read_bytes()[: file.stat().st_size // 2]),
    "changed": _change_every_page,
}


@pytest.mark.parametrize("files", ["*.summary", "*.index"])
def test_damage_costs_only_time_and_the_next_writer_mends_it(files):
    played = half_played("one stage")
    directory, view = played.session.directory, view_of(played)
    right = view(played.observer())
    for name, harm in _HARM.items():
        for file in directory.glob(f"summary/{files}"):
            harm(file)
        assert briefly(played.session, view) == right, name
        if name == "short":
            store.advance(directory, check=True)
        else:
            store.update(directory, played.state, played.position, played.now)
        observer = Observer(played.session, from_summary=True)
        assert view(observer) == right and isinstance(observer.state, PartialState), name


def test_a_summary_of_another_journal_or_of_a_longer_one_is_not_used(tmp_path):
    played = Simulation(bag(*(task(f"t{i}") for i in range(20)))).start(1)
    earlier = shutil.copytree(played.session.directory, tmp_path / "earlier")
    store.advance(played.run(25).session.directory)
    other = Simulation(bag(task("t")), name="other").session.directory
    for directory in (earlier, other):
        shutil.copytree(played.session.directory / "summary", directory / "summary")
        assert store.open_latest(directory) is None
    assert store.open_latest(played.session.directory).counts["DONE"] == 8


def test_a_summary_from_before_a_salvage_is_not_believed():
    gone = JobHandle("local", f"{local.own_id()}0")
    played = Simulation(bag(*(task(f"t{i}") for i in range(20))), handle=gone).start(1).run()
    directory = played.session.directory
    store.advance(directory)
    journals.damage_last("TaskStarted", directory)
    assert salvage(played.session)
    counts = played.observer().state.counts
    assert counts["DONE"] < 20
    assert briefly(played.session, lambda observer: observer.state.counts) == counts
    store.advance(directory)
    assert Observer(played.session, from_summary=True).state.counts == counts


def test_another_versions_summary_is_not_used(monkeypatch):
    directory = Simulation(bag(task("t"))).session.directory
    store.advance(directory)
    assert store.open_latest(directory)
    monkeypatch.setattr(rows, "LAYOUT", "[2]")
    assert store.open_latest(directory) is None


def _forget_a_task(journal):
    journal.state.tasks.popitem()
    return journal


def _leave_the_last_record_out(journal):
    behind = SessionState(journals.records(journal.session.directory)[:-1])
    return journal.handed_to(behind, lambda record: None)


@pytest.mark.parametrize("spoil", [None, _forget_a_task, _leave_the_last_record_out])
def test_a_commit_leaves_a_summary_only_of_a_state_that_is_the_journals(monkeypatch, spoil):
    monkeypatch.setattr(ownership, "FEWEST_TASKS", 1)
    played = Simulation(bag(task("a"), task("b"))).start(1).run()
    journal = SessionJournal(played.session)
    journal.read_all()
    journal = spoil(journal) if spoil else journal
    journal.commit(lambda: [records.Notice(played.now, "last")])
    journal.release()
    stored = store.open_latest(played.session.directory)
    assert stored is None if spoil else everything(stored) == everything(played.observer().state)


def test_the_shell_completes_from_the_summary(monkeypatch):
    directory = half_played("many pipelines").session.directory
    monkeypatch.setattr(task_names, "_MOST_BYTES_REPLAYED", 20_000)
    assert task_names.completions(directory, "p99", 3) == ["p99", "p990", "p991"]
    assert task_names.completions(directory, "p999", 9) == ["p999/s", "p999/then-999"]
    assert task_names.completions(directory, "p999/t", 9) == ["p999/then-999/t1"]
    shutil.rmtree(directory / "summary")
    assert task_names.completions(directory, "p99", 3) == []
