"""A sweep that stays compact has to run, and to be shown, exactly as its copies would if they were listed."""

import random
import shutil

import pytest
from msgspec.structs import replace

from ensemble.client.resume import work_left
from ensemble.journal import records
from ensemble.journal.copying import copy_of
from ensemble.journal.listing import Listing
from ensemble.journal.queries import ended_early
from ensemble.journal.state import SessionState
from ensemble.model.attempt import Usage
from ensemble.model.cause import Cause
from ensemble.model.sweep import Numbers, filler, mark, values_at
from ensemble.model.sweep_search import positions_with
from ensemble.model.task import FilePlace, RunningLimit, Transfer
from ensemble.pilot.core import events, feeds
from ensemble.session.messages import Cancel, Request
from ensemble.session.result_table import ResultTable
from ensemble.summary import index, store
from ensemble.summary.partial import PartialState
from ensemble.summary.tally import Tally
from ensemble.views import summary
from ensemble.views.observer import Observer
from tests.support import journals
from tests.support.simulator.played_session import Simulation
from tests.support.simulator.specs import after, bag, edit_of, node, pipeline, stage, sweep, task
from tests.support.simulator.workers import FAILURE, Fate
from tests.support.states import everything, shown

_COPY = (Transfer("copy", FilePlace("origin", "a"), FilePlace("task", "a")),)
_KINDS = (
    {},
    {},
    {},
    {"retries": 1, "retry_pause": 2},
    {"outputs": _COPY},
    {"duration": 25},
    {"ranks": 3},
    {"cores": 2},
    {"colocate": "x"},
    {"limit": RunningLimit("entry", 2)},
)


@pytest.fixture(autouse=True)
def _small_windows(monkeypatch):
    monkeypatch.setattr(feeds, "_AHEAD", 2)
    monkeypatch.setattr(index, "TASKS_PER_PAGE", 4)


def listed(pipelines):
    return [
        replace(each, stages=tuple(replace(s, tasks=tuple(s.tasks)) for s in each.stages))
        for each in pipelines
    ]


def random_workflow(chance):
    """Returns pipelines, and the groups that their tasks come after: whole entries, and parts of them."""
    first, groups, earlier = task("first"), {}, []

    def entry():
        fields = chance.choice(_KINDS) | ({"after": after(first)} if chance.random() < 0.15 else {})
        is_sweep = chance.random() > 0.3
        if earlier and chance.random() < (0.25 if is_sweep else 0.7):
            entries = chance.sample(earlier, min(2, len(earlier)))
            members = [each for copies in entries for each in copies[:: chance.choice([1, 1, 1, 9, -1])]]
            fields |= {"after": after(*members, groups=groups), "at_least": chance.choice([None, None, 9])}
        if not is_sweep:
            return task("single", **fields)
        made = sweep(chance.choice(["t-#", "t-#", "same", ""]), chance.randint(2, 25), **fields)
        earlier.append(list(made.copies()))
        return made

    def some_stage(name):
        return stage(name, *(entry() for _ in range(chance.randint(1, 3))))

    made = [pipeline(f"p{i}", *map(some_stage, "ab"[: chance.randint(1, 2)])) for i in range(2)]
    return [pipeline("start", stage("s", first)), *made], groups


def play(pipelines, groups, seed, name):
    """Yields the simulation after each step of up to three jobs, in which tasks fail and are canceled."""
    chance = random.Random(seed)
    uids = [each.uid for made in pipelines for stage in made.stages for each in stage.tasks]

    def fate(started):
        own = random.Random(f"{seed} {started.index} {started.attempts}")
        return Fate(own.uniform(1, 6), FAILURE if own.random() < 0.04 else None, Usage(1.5, 100))

    policy = chance.choice(["continue", "continue", "stop_pipeline"])
    played = Simulation(
        pipelines, fate, "played", 1e9, name, groups=groups, on_failure=policy, max_allocations=2
    )
    for _ in range(3):
        played.start(2, node(3), walltime=40)
        for _ in range(chance.randint(1, 6)):
            played.run(6)
            for uid in list(played.workers.staging):
                played.workers.end_staging(uid)
            if chance.random() < 0.2:
                number = played.state.answered.get("user", 0) + 1
                played.tell(Request("user", number, Cancel("by the user", uids=(chance.choice(uids),))))
            if chance.random() < 0.05:
                played.tell(events.NodeLost("n1"))
            yield played.tell()
        if not played.core.has_ended:
            cause = Cause("node_lost", "the pilot's node was lost")
            played.record(*ended_early(played.state, played.now, cause, chance.choice([0, 9])))
            yield played
        if played.state.ended is None:
            played.submit()
        else:
            played.resume(retry_failed=chance.random() < 0.5)


def history(played):
    found = journals.records(played.session.directory)
    return [each for each in found if not isinstance(each, records.PipelineAdded | records.TasksReleased)]


def table(tasks):
    return list(ResultTable(tasks, "/shared").rows())


def without_sweeps(state):
    session, *parts = everything(state)
    return session | {"sweeps": []}, parts


@pytest.mark.parametrize("seed", [0, 3, 9, 17, 27, 28])
def test_a_compact_sweep_runs_and_is_shown_as_its_listed_copies(seed, tmp_path):
    chance = random.Random(seed)
    compact, groups = random_workflow(chance)
    steps = zip(
        play(compact, groups, seed, "compact"), play(listed(compact), groups, seed, "listed_"), strict=True
    )
    for ours, plain in steps:
        directory = ours.session.directory
        assert ours.state.counts == plain.state.counts
        closing = summary.render(plain.session, plain.state).replace("listed_", "compact")
        assert summary.render(ours.session, ours.state) == closing
        for on_failure in ("continue", "stop_pipeline"):
            assert listed(work_left(copy_of(ours.state), on_failure)) == work_left(plain.state, on_failure)
        assert table(Listing.of_all(ours.state)) == table(plain.state.tasks.values())
        if not (directory / "summary").exists() or chance.random() < 0.4:
            store.advance(directory)
        elif chance.random() < 0.2:
            shutil.rmtree(directory / "summary")
            store.update(directory, SessionState(journals.records(directory)), ours.position, ours.now)
        first, second = chance.sample(list(plain.state.tasks.values()), 2)
        names, observer = (
            (first.spec.uid, second.path, second.spec.name or "a"),
            Observer(ours.session, from_summary=True),
        )
        right = str(shown(plain.observer(), ours.now, names)).replace("listed_", "compact")
        assert isinstance(observer.state, PartialState)
        assert str(shown(observer, ours.now, names)) == right
        assert str(shown(ours.observer(), ours.now, names)) == right
        assert without_sweeps(observer.state) == without_sweeps(plain.observer().state)
    assert history(ours) == history(plain)
    assert without_sweeps(ours.state) == without_sweeps(plain.state)


@pytest.mark.parametrize("fields", [{}, {"inputs": _COPY}, {"limit": RunningLimit("entry", 3)}])
def test_only_the_copies_near_their_start_have_objects(fields):
    made = [
        pipeline(
            "p", stage("s", sweep("a#", 150, **fields), sweep("b#", 150, **fields)), stage("t", task("z"))
        )
    ]
    played = Simulation(made).start(2, node(4))
    while not played.core.has_ended:
        assert len(list(played.state.in_memory())) <= 8 + feeds._AHEAD + 1
        for uid in list(played.workers.staging):
            played.workers.end_staging(uid)
        played.tell().run(10)
    assert played.state.state == "DONE" and played.state.counts["DONE"] == 301


def test_dependencies_a_resume_and_an_edit_leave_the_copies_without_objects():
    def run(seconds):
        assert len(list(played.run(seconds).state.in_memory())) < 30

    groups, first = {}, task("first")
    runs = sweep("a#", 150, after=after(first))
    made = bag(first, runs, task("gather", after=after(*runs.copies(), groups=groups)))
    played = Simulation(made, groups=groups).start(2, node(4))
    run(25)
    played.stop("canceled").resume()
    assert len(work_left(played.state, "stop_pipeline")[0].stages[0].tasks) == played.state.unfinished > 100
    played.start(2, node(4))
    run(25)
    edit = edit_of(copy_of(played.state), [*made, pipeline("new", stage("s", task("z")))], groups)
    played.tell(Request("user", 1, edit.message())).tell(events.MovedAside(0))
    while not played.core.has_ended:
        run(10)
    assert (played.state.revisions, played.state.counts["DONE"]) == (1, 153)


def test_ten_million_copies_are_cut_off_resumed_and_shown_without_objects():
    model = sweep("run-#", 1, duration=30)
    huge = replace(model, model=replace(model.model, uid="huge.000000"), axes=((Numbers(0, 1, 10**7),),))
    played = Simulation(bag(huge))
    store.advance(played.session.directory)
    played.start(1, node(4), walltime=45).run()
    assert "too little of the walltime is left for 9,999,992 tasks" in played.state.cause.message
    played.resume().start(1, node(4)).run(15)
    store.update(played.session.directory, played.state, played.position, played.now)
    observer = Observer(played.session, from_summary=True)
    status, *_ = shown(observer, played.now, ["s/run-7654321", "huge.000003"])
    assert [each["state"] for each in status["tasks"]] == ["WAITING", "DONE"]
    assert observer.state.counts["DONE"] == 12
    assert len(observer.state.loaded_tasks) < 20 and len(list(played.state.in_memory())) < 20


def test_a_name_leads_to_the_copies_that_have_it():
    axes = (
        (Numbers(-15, 5, 9, places=1),),
        (("a", "1", "a1"), ("x", "y", "z")),
        (Numbers(8, 1, 4, width=2),),
    )
    for marked in (f"{mark(0)}{mark(1)}{mark(3)}", f"run{mark(2)}", f"{mark(3)}.{mark(3)}"):
        names = [filler(marked)(values_at(axes, position)) for position in range(9 * 3 * 4)]
        for name in {*names, "none", "1.5"}:
            assert list(positions_with(axes, marked, name)) == [
                i for i, each in enumerate(names) if each == name
            ]


def test_a_tally_of_more_classes_than_a_byte_counts_keeps_its_blocks():
    tally, values = Tally(), ["rest"] * 600
    tally.add_block(600, "rest")
    for position in random.Random(1).sample(range(600), 500):
        values[position] = position % 300
        tally.put(position, values[position])
    assert tally.width > 1 and [tally[position] for position in range(len(tally))] == values
    assert [tally.value(each.slot) for each in tally.classes()] == list(dict.fromkeys(values))
    assert tally.where(lambda value: value in ("rest", 256)) == [
        i for i, v in enumerate(values) if v in ("rest", 256)
    ]
