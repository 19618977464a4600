"""Random studies through random edits: the real compiler, diff, journal and core, with tasks that are only played."""

import os
import re
from copy import deepcopy
from pathlib import Path
from random import Random

import msgspec
import pytest

from ensemble.client.incremental.choices import Choices
from ensemble.client.incremental.edit import compare
from ensemble.client.incremental.written import WrittenWorkflow
from ensemble.client.yaml_request import request_from_yaml
from ensemble.coordinator.core.policy import Policy
from ensemble.journal import records
from ensemble.journal.copying import copy_of
from ensemble.journal.segments import Position
from ensemble.journal.state import SessionState
from ensemble.journal.writer import JournalWriter
from ensemble.model.attempt import AttemptEnd
from ensemble.model.cause import Cause
from ensemble.model.graph import members_of
from ensemble.pilot.core import events
from ensemble.pilot.core.decisions import PilotCore
from ensemble.scheduler.rules import Rules
from ensemble.session import replaced
from ensemble.session.directory import Session
from ensemble.session.messages import Request, Revise
from ensemble.summary import store
from ensemble.workflow.yaml.build import Builder
from resource_configs.topology import Topology, regular_cores
from tests.support.journals import UnsyncedDisk
from tests.support.random_studies import Study
from tests.support.random_tables import TableStudy
from tests.support.states import everything

SEEDS = range(20)


def name_of(task):
    return task.spec.recipe.programs[0].executable.split()[1]


def expanded(journal):
    """Returns the state that a journal gives if each copy of a sweep has an object from the start."""
    return SessionState(journal, on_change=lambda task: None)


def all_of(state):
    """Returns `everything` but the sweeps, and leaves their copies as they are."""
    head, *tasks = everything(copy_of(state))
    return head | {"sweeps": None}, tasks


class Campaign:
    """Plays one session. A task's result is made of its command and of the results that it reads when it starts."""

    def __init__(self, random):
        self.state, self.journal, self.started = SessionState(), [], []
        self._random, self._now, self._core, self._news = random, 0, None, []
        self._sandboxes, self._running, self._moved = {}, {}, 0

    @property
    def is_live(self):
        return self._core is not None and not self._core.has_ended

    def edit_for(self, text, **choices):
        Path("study.yaml").write_text(text)
        written = WrittenWorkflow.read_by(
            lambda uids: request_from_yaml(Path("study.yaml"), session_uids=uids)
        )
        edit = compare(None, self.state, written, Choices(**choices))
        one_by_one = compare(None, expanded(self.journal), written, Choices(**choices)).difference
        assert (edit.difference.revision, edit.difference.reasons) == (
            one_by_one.revision,
            one_by_one.reasons,
        )
        return edit

    def apply(self, edit):
        message = msgspec.json.decode(msgspec.json.encode(edit.message()), type=Revise)
        if self.is_live:
            number = self.state.answered.get("user", 0) + 1
            self._news.append(Request("user", number, message))
            while self.is_live and self.state.answered.get("user", 0) < number:
                self.step()
            return self.state.revisions == message.revision.number  # Or the job has ended first.
        resumed = [records.SessionResumed(self._now)] if self.state.ended is not None else []
        job = [
            records.JobRequested(self._now, len(self.state.jobs) + 1, ""),
            records.PilotStarted(self._now, ""),
        ]
        edited = [*resumed, *message.records_at(self._now), *job]
        before, trial = deepcopy(all_of(self.state)), copy_of(self.state)
        for record in edited:
            trial.apply(record)
        assert all_of(self.state) == before
        for record in edited:
            self.state.apply(record)
            self.journal.append(record)
        assert all_of(trial) == all_of(self.state) == all_of(expanded(self.journal))
        self._core = PilotCore(self.state, Policy("stop_pipeline"))
        self._news = [events.NodesJoined({"n": Topology(regular_cores(1, 4, 1))}, Rules())]
        return True

    def step(self):
        if self._running and (not self._news or self._random.random() < 0.5):
            self._end(self._random.choice(list(self._running)))
        assert self._news, "the core waits for nothing"
        self._now += 1
        news, self._news = self._news, []
        for action in self._core.step(self._now, news):
            if isinstance(action, records.AnyRecord):
                self.journal.append(action)
            elif isinstance(action, events.StartTask):
                self._start(action.task)
            elif isinstance(action, events.StopTask) and self._running.pop(action.uid, None):
                self._news.append(events.TaskExited(action.uid, AttemptEnd(143, Cause("signal", "TERM"))))
            elif isinstance(action, events.MoveAside):
                self._move_aside(action.replaced)

    def cancel(self):
        self._news.append(events.StopRequested(Cause("canceled", "by the test")))
        self.finish()

    def finish(self):
        while self.is_live:
            self.step()

    def table(self):
        tasks = copy_of(self.state).tasks.items()
        return [(name_of(task), task.state, self._sandboxes.get(uid)) for uid, task in tasks]

    def _start(self, task):
        uid, command = task.spec.uid, task.spec.recipe.programs[0].executable
        assert uid not in self._sandboxes, f"{task.path} starts on its earlier result"
        read = {uid for each in task.spec.after for uid in members_of(each.group, self.state.groups)}
        read.update(gathered := re.findall(r"task\.\d+", command))
        results = [sorted(self._sandboxes[each] for each in uids) for uids in (read, gathered)]
        self._running[uid] = read, "broken" in command, str(hash(repr((command.split()[:3], results))))
        self.started.append(name_of(task))

    def _end(self, uid):
        _, is_broken, result = self._running.pop(uid)
        if not is_broken:
            self._sandboxes[uid] = result
        self._news.append(
            events.TaskExited(uid, AttemptEnd(1, Cause("exit", "1")) if is_broken else AttemptEnd(0))
        )

    def _move_aside(self, count):
        for each in self.state.replaced[self._moved : count]:
            uid = each.task.spec.uid
            assert uid not in self._running
            assert not any(uid in read for read, _, _ in self._running.values()), (
                "a running task still reads it"
            )
            self._sandboxes.pop(uid, None)
        self._moved = count
        self._news.append(events.MovedAside(count))


def fresh_table(text):
    campaign = Campaign(Random(0))
    campaign.apply(campaign.edit_for(text))
    campaign.finish()
    return campaign.table()


@pytest.mark.parametrize("seed", SEEDS)
def test_each_edit_runs_exactly_what_it_must_and_gives_the_table_of_a_fresh_run(seed):
    random = Random(seed)
    study, campaign, before = Study(random), Campaign(random), {}
    for _ in range(6):
        work = study.work()
        done = {name for name, state, _ in campaign.table() if state == "DONE"}
        expected = study.with_all_after(
            name for name in work if name not in done or work[name] != before[name]
        )
        edit = campaign.edit_for(text := study.text())
        campaign.started.clear()
        campaign.apply(edit)
        campaign.finish()
        assert {name_of(campaign.state.tasks[uid]) for uid in edit.difference.reasons} == expected
        skipped = {name for name, state, _ in campaign.table() if state == "CANCELED"}
        assert sorted(campaign.started) == sorted(expected - skipped)
        assert campaign.table() == fresh_table(text)
        before = work
        for _ in range(random.randint(0, 2)):
            study.edit()


@pytest.mark.parametrize("seed", SEEDS)
def test_edits_of_live_canceled_and_partial_runs_come_to_the_table_of_a_fresh_run(seed):
    random = Random(f"live {seed}")
    study, campaign = Study(random), Campaign(random)
    for _ in range(6):
        named = [task for entry in study.entries if entry.is_named for task in entry.tasks()]
        option = random.choice([None, None, "only", "rerun"]) if named else None
        campaign.apply(
            campaign.edit_for(study.text(), **({option: (random.choice(named),)} if option else {}))
        )
        for _ in range(random.randint(1, 8)):
            if campaign.is_live:
                campaign.step()
        if random.random() < 0.2:
            campaign.cancel()
        study.edit()
    text = study.text()
    while not campaign.apply(campaign.edit_for(text)):
        pass
    campaign.finish()
    if any(
        entry.is_broken for entry in study.entries
    ):  # What a live job has failed since the edit is not retried.
        campaign.apply(campaign.edit_for(text))
        campaign.finish()
    assert campaign.table() == fresh_table(text)
    check_summaries(campaign, random)


@pytest.mark.parametrize("seed", range(int(os.environ.get("TABLE_SEEDS", "10"))))
def test_a_compact_sweep_takes_edits_as_its_listed_copies_do(seed, monkeypatch):
    def edit(campaign, is_compact):
        with monkeypatch.context() as patch:
            if not is_compact:
                patch.setattr(Builder, "_is_compact", lambda *_: False)
            found = campaign.edit_for(text)
        campaign.started.clear()
        return found.difference.reasons, found.warnings, campaign.apply(found)

    random = Random(f"table {seed}")
    study, both = TableStudy(random), (Campaign(Random(seed)), Campaign(Random(seed)))
    ours, listed = both
    first_compact = random.choice([0, 0, 0, 1])  # The first release listed all tasks.
    before = {}
    for turn in range(6):
        text, work = study.text(), study.work()
        assert edit(ours, turn >= first_compact) == edit(listed, False)
        steps, cancels = random.choice([None, None, random.randint(1, 9)]), random.random() < 0.5
        for campaign in both:
            for _ in range(steps or 10_000):
                if campaign.is_live:
                    campaign.step()
            if cancels:
                campaign.cancel()
        assert (ours.started, ours.table()) == (listed.started, listed.table())
        if not steps and before is not None:
            assert sorted(ours.started) == sorted(name for name in work if work[name] != before.get(name))
        before = None if steps else work
        for _ in range(random.randint(0, 2)):
            study.edit()
    while not ours.apply(ours.edit_for(text)):
        pass
    ours.finish()
    assert ours.table() == fresh_table(text)
    check_summaries(ours, random)


GRID = """
tasks:
  - {name: "c-{{x}}-{{y}}", sweep: {x: {from: 1, to: 6}, y: [%s]}, command: "work c-{{x}}-{{y}}", retries: %d}
  - {name: gather, after: "c-*", command: work gather}
"""


def test_edits_of_a_sweep_leave_its_finished_copies_packed_and_its_new_ones_compact():
    def run(values, retries=0, **choices):
        edit = campaign.edit_for(GRID % (values, retries), **choices)
        campaign.started.clear()
        campaign.apply(edit)
        unpacked = {name_of(task) for task in campaign.state.in_memory() if task.state == "DONE"}
        campaign.finish()
        return edit.difference.revision, unpacked, set(campaign.started)

    campaign = Campaign(Random(0))
    revision, _, started = run("a, b")
    assert (len(revision.sweeps), len(revision.tasks), len(started)) == (1, 1, 13)
    revision, unpacked, started = run("a, b", rerun=("c-2-b",))
    assert not (revision.sweeps or revision.tasks or unpacked) and started == {"c-2-b", "gather"}
    assert campaign.edit_for(GRID % ("a, b", 0)).changes_nothing
    _, unpacked, started = run("a, b, c, d")
    assert (unpacked, started) == (
        set(),
        {"gather", *(f"c-{x}-{y}" for x in range(1, 7) for y in "cd")},
    )
    revision, _, started = run("a, b, c, d", retries=1)
    assert revision.sweeps and not (revision.tasks or started)
    assert run("b, c, d", retries=1)[2] == {"gather"}
    assert campaign.table() == fresh_table(GRID % ("b, c, d", 1))
    check_summaries(campaign, Random(0))


def test_a_canceled_sweep_goes_on_and_grows_without_an_object_for_each_copy():
    text = "tasks: [{command: 'work c-{{x}}', sweep: {x: {from: 1, to: %d}}}]"
    campaign = Campaign(Random(0))
    campaign.apply(campaign.edit_for(text % 1500))
    campaign.step()
    campaign.cancel()
    objects = len(list(campaign.state.in_memory()))
    edit = campaign.edit_for(text % 3000)
    campaign.apply(edit)
    assert len(edit.difference.reasons) == 3000 and len(list(campaign.state.in_memory())) == objects < 600


def test_copies_that_are_outdated_as_they_end_run_again():
    campaign = Campaign(Random(0))
    campaign.apply(campaign.edit_for(text := GRID % ("a", 0)))
    campaign.journal.append(outdated := records.TasksOutdated(0, ("task.000002",)))
    campaign.state.apply(outdated)
    campaign.finish()
    assert list(campaign.edit_for(text).difference.reasons) == ["task.000002", "task.000006"]


def check_summaries(campaign, random):
    """Summaries that were written on the way, before and after edits, come to the pilot's own state."""
    session = Path("session")
    writer = JournalWriter(session, Position(), None, UnsyncedDisk())
    for record in (records.SessionOpened(0, records.FORMAT), *campaign.journal):
        writer.append([record])
        if random.random() < 0.03:
            writer.commit()
            store.advance(session, UnsyncedDisk())
    writer.commit()
    writer.close()
    store.advance(session, UnsyncedDisk())
    campaign.state.applied += 1
    assert everything(store.open_latest(session)) == everything(campaign.state)


TWO_STAGES = """
stages:
  - name: sim
    tasks: [{name: "md-{{T}}", sweep: {T: [1, 2]}, command: "run md-{{T}}", metadata: {model: eam}}]
  - name: post
    tasks:
      - {name: "table-{{n}}", sweep: {n: [1, 2]}, command: "run table-{{n}}", after: sim/*}
      - {name: sum, command: run sum}
"""


@pytest.mark.parametrize(
    ("old", "new", "keep", "warned"),
    [
        ("eam", "lj", (), "the earlier ones for post/table-1 and 1 more task."),
        (
            "metadata:",
            "results: out.json, metadata:",
            (),
            "the earlier ones for post/table-1 and 1 more task.",
        ),
        ("T: [1, 2]", "T: [1]", (), "may have gone into post/sum."),
        ("T: [1, 2]", "T: [1]", ("sum",), None),
        ("T: [1, 2]", "T: [3, 1]", (), None),
        ("n: [1, 2]", "n: [1]", (), None),
    ],
)
def test_an_edit_warns_of_results_that_stay_although_a_fresh_run_might_differ(old, new, keep, warned):
    campaign = Campaign(Random(0))
    campaign.apply(campaign.edit_for(TWO_STAGES))
    campaign.finish()
    warnings = campaign.edit_for(TWO_STAGES.replace(old, new), keep=keep).warnings
    assert [warned in each for each in warnings] == [True] if warned else not warnings


def test_a_rerun_moves_aside_neither_its_own_input_nor_the_files_of_finished_tasks():
    text = """
defaults: {workdir: "{{here}}"}
tasks:
  - {name: a, command: run a, creates: [log, out, data], depends_on_files: [data/raw]}
  - {name: b, command: run b, creates: [out/b/log]}
"""
    Path("data").mkdir()
    Path("data/raw").touch()
    campaign = Campaign(Random(0))
    campaign.apply(campaign.edit_for(text))
    campaign.finish()
    campaign.apply(campaign.edit_for(text, rerun=("a",)))
    (move,) = replaced.moves_due(Session(Path("session").absolute()), campaign.state)
    assert [Path(source).name for source, _ in move.files] == ["log"]


def test_a_task_whose_results_are_edited_while_it_runs_says_that_it_lacks_them():
    campaign = Campaign(Random(0))
    campaign.apply(campaign.edit_for(TWO_STAGES))
    campaign.step()
    campaign._random.random = lambda: 1  # No task ends while there is news.
    edited = TWO_STAGES.replace("metadata:", "results: out.json, metadata:")
    assert campaign.apply(campaign.edit_for(edited))
    campaign.finish()
    noted = [name_of(task) for task in campaign.state.tasks.values() if task.result_notes]
    assert noted == ["md-1", "md-2"]
    assert "post/table-1 and 1 more" in campaign.edit_for(edited).warnings[0]


def test_a_task_that_only_has_left_out_has_not_failed():
    campaign = Campaign(Random(0))
    campaign.apply(campaign.edit_for(TWO_STAGES, only=("md-1",)))
    campaign.finish()
    reasons = campaign.edit_for(TWO_STAGES).difference.reasons
    assert reasons["task.000001"].message == "it has not run yet"
