"""Exports a session as RADICAL profiles, with RADICAL-Pilot's and EnTK's names for the journal's events.

The files are plain CSV. radical.utils is not imported, since that replaces `os.fork`.
"""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ensemble import states
from ensemble.exceptions import Refused
from ensemble.journal import records
from ensemble.journal.disk import DISK
from ensemble.journal.jobs import Job
from ensemble.journal.reader import JournalReader
from ensemble.journal.records import Record
from ensemble.journal.state import SessionState
from ensemble.journal.task_state import TaskState
from ensemble.mirrors.timeline import REMOVED, RETRIED, Change, Timeline, end_of_attempt
from ensemble.model.cause import Cause
from ensemble.model.states import PENDING, RUNNING, WAITING
from ensemble.session.directory import Session
from ensemble.session.ownership import SessionJournal
from ensemble.text import printable
from ensemble.views import job_phrases


class _Row(NamedTuple):
    time: float
    event: str
    state: str = ""
    message: str = ""


_Entities = dict[str, list[_Row]]
"""The rows of each entity, by uid. radical.analytics takes the type of an entity from the first part of that."""


def export(session: Session, directory: Path) -> list[Path]:
    """Writes the session's profiles to `directory`, and returns the files."""
    session.config()
    SessionJournal(session, read_only=True).read_all()  # It waits for what lags, and refuses what is damaged.
    reader = JournalReader(session.directory)
    numbered = [each for batch in reader.batches() for each in batch.numbered()]
    history = [record for _, record in numbered]
    tasks, timeline = _Tasks(), Timeline()
    added: dict[str, float] = {}
    opened: dict[str, float] = {}
    for number, record in numbered:
        for change in timeline.apply(record, number):
            tasks.change(change)
        tasks.note(record)
        if isinstance(record, records.PipelineAdded):
            added[record.pipeline.uid] = record.time
        elif isinstance(record, records.WorkflowRevised):
            added = dict.fromkeys((spec.uid for spec in record.pipelines), record.time) | added
        elif isinstance(record, records.StageOpened):
            pipeline = timeline.state.pipelines[record.pipeline]
            opened.setdefault(pipeline.stages[pipeline.opened - 1].spec.uid, record.time)
    # Several files, since radical.utils counts times from the session's start only then.
    profiles = {
        "workflow": _workflow(timeline.state, added, opened),
        "pilots": {f"pilot.{job.number - 1:04d}": _pilot(job) for job in job_phrases.listed(timeline.state)},
        "tasks": tasks.entities(),
    }
    # Not the first and the last record: the clocks of login and compute nodes may differ.
    span = min(record.time for record in history), max(record.time for record in history)
    files = {
        directory / f"{name}.prof": _render(name, entities, *span) for name, entities in profiles.items()
    }
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for file, text in files.items():
            DISK.write_whole(file, text.encode())
    except OSError as error:
        raise Refused(
            f"cannot write the profiles to {directory}: {error.strerror}. Choose another directory."
        ) from None
    return list(files)


def _advance(time: float, state: str, cause: Cause | None = None) -> _Row:
    return _Row(time, "advance", state, cause.kind if cause else "")


def _add(entities: _Entities, kind: str, uid: str, rows: list[_Row]) -> None:
    """Adds an entity under a name that starts with its kind and is unique, since scripts can choose their own uids."""
    name = uid if uid.startswith(f"{kind}.") else f"{kind}.{uid}"
    while name in entities:
        name += "_"
    entities[name] = rows


@dataclass(slots=True)
class _TaskRows:
    """Holds the rows of one task's current attempt, and those of its earlier ones."""

    path: str
    rows: list[_Row]
    earlier: list[list[_Row]] = field(default_factory=list)
    """RADICAL's entities take each state once, so each attempt is an entity."""
    has_started: bool = False
    is_running: bool = False

    def stop(self, time: float) -> None:
        if self.is_running:
            self.is_running = False
            self.rows += [_Row(time, "task_run_stop"), _Row(time, "unschedule_stop")]

    def cancel_if_running(self, time: float) -> None:
        if self.is_running:
            self.stop(time)
            self.rows.append(_advance(time, states.CANCELED))

    def start_over(self, time: float) -> None:
        if self.has_started:
            self.earlier.append(self.rows)
        self.rows = [_advance(time, "NEW")] if self.has_started else self.rows[:1]
        self.has_started = False


class _Tasks:
    """Collects the profile rows of all tasks from the journal's changes and records."""

    def __init__(self) -> None:
        self._by_uid: dict[str, _TaskRows] = {}

    def change(self, change: Change) -> None:
        if (task := change.task) is None:
            return
        record, time, uid = change.record, change.record.time, task.spec.uid
        task_rows = self._by_uid.setdefault(uid, _TaskRows("", [_advance(time, "NEW")]))
        task_rows.path = task.path
        if isinstance(record, records.WorkflowRevised):
            task_rows.cancel_if_running(time)
        if change.what == REMOVED:
            if not (task_rows.has_started or task_rows.earlier):  # What has run has used its pilot.
                del self._by_uid[uid]
        elif change.what == PENDING:
            task_rows.start_over(time)
        elif change.what == WAITING:
            stages_in = task.spec.inputs and not task.staged
            task_rows.rows.append(_advance(time, "AGENT_STAGING_INPUT" if stages_in else "AGENT_SCHEDULING"))
        elif change.what == RUNNING:
            task_rows.has_started = task_rows.is_running = True
            task_rows.rows += [
                _Row(time, "schedule_ok"),
                _advance(time, "AGENT_EXECUTING_PENDING"),
                _advance(time, "AGENT_EXECUTING"),
                _Row(time, "task_run_start"),
            ]
        elif change.what == RETRIED:
            task_rows.stop(time)
            task_rows.rows.append(_advance(time, states.FAILED, end_of_attempt(record).cause))
            task_rows.start_over(time)
            task_rows.rows.append(_advance(time, "AGENT_SCHEDULING"))
        else:
            task_rows.stop(time)
            task_rows.rows.append(_advance(time, change.what, task.cause))

    def note(self, record: Record) -> None:
        """Adds the rows for staging, which changes no task's state."""
        if isinstance(record, records.InputsStaged):
            self._by_uid[record.uid].rows.append(_advance(record.time, "AGENT_SCHEDULING"))
        elif isinstance(record, records.OutputsDue):
            task_rows = self._by_uid[record.uid]
            task_rows.stop(record.time)
            task_rows.rows.append(_advance(record.time, "AGENT_STAGING_OUTPUT"))

    def entities(self) -> _Entities:
        entities: _Entities = {}
        for uid, task_rows in self._by_uid.items():
            earlier = {f"{uid}.attempt.{number}": rows for number, rows in enumerate(task_rows.earlier, 1)}
            for name, rows in {uid: task_rows.rows, **earlier}.items():
                _add(entities, "task", name, [_Row(rows[0].time, "path", "", task_rows.path), *rows])
        return entities


def _pilot(job: Job) -> list[_Row]:
    rows = [_advance(job.submitted, "NEW"), _advance(job.submitted, "PMGR_ACTIVE_PENDING")]
    if job.started is not None:
        rows += [_Row(job.started, "bootstrap_0_start"), _Row(job.started, "hostname", "", job.host)]
    if job.ready is not None:
        rows += [_Row(job.ready, "bootstrap_0_ok"), _advance(job.ready, "PMGR_ACTIVE")]
    if job.ended is not None:
        if job.started is not None:
            rows.append(_Row(job.ended, "bootstrap_0_stop"))
        # A pilot has done its work even if tasks have failed.
        has_succeeded = job.cause is None or job.cause.kind == "skipped"
        rows.append(
            _advance(job.ended, states.DONE) if has_succeeded else _advance(job.ended, job.state, job.cause)
        )
    return rows


def _workflow(state: SessionState, added: dict[str, float], opened: dict[str, float]) -> _Entities:
    """Returns the entities of the pipelines and stages. `added` and `opened` hold their times, by uid."""
    entities: _Entities = {}
    for uid, pipeline in state.pipelines.items():
        starts = [opened[stage.spec.uid] for stage in pipeline.stages if stage.spec.uid in opened]
        rows = [_Row(added[uid], "path", "", pipeline.name), _advance(added[uid], states.INITIAL)]
        if starts:
            rows.append(_advance(starts[0], states.SCHEDULING))
        if pipeline.ended or state.ended:
            tasks = [task for stage in pipeline.stages for task in stage.tasks]
            rows += _end(tasks, has_failed=pipeline.cause is not None)
        _add(entities, "pipeline", uid, rows)
        for stage in pipeline.stages:
            start = opened.get(stage.spec.uid)
            rows = [] if start is None else [_advance(start, states.SCHEDULED)]
            rows += _end(stage.tasks)
            if rows:
                _add(entities, "stage", stage.spec.uid, [_Row(rows[0].time, "path", "", stage.path), *rows])
    return entities


def _end(tasks: Sequence[TaskState], has_failed: bool = False) -> list[_Row]:
    """Returns the last row of the stage or pipeline that these tasks make up, if they have all ended."""
    outcomes = {task.state for task in tasks} | ({states.FAILED} if has_failed else set())
    if not tasks or not outcomes <= set(states.FINAL):
        return []
    worst = next(each for each in (states.FAILED, states.CANCELED, states.DONE) if each in outcomes)
    return [_advance(max(task.ended or 0 for task in tasks), worst)]


def _render(component: str, entities: _Entities, first: float, last: float) -> str:
    # radical.utils leaves out a profile without this event. `sys` says that no time server was asked.
    sync = _Row(first, "sync_abs", "", f"localhost:127.0.0.1:{first}:{first}:sys")
    rows = sorted(
        ((uid, row) for uid, rows in entities.items() for row in rows), key=lambda pair: pair[1].time
    )
    text = io.StringIO()
    text.write("#time,event,comp,thread,uid,state,msg\n")
    csv.writer(text, lineterminator="\n").writerows(
        (f"{row.time:.7f}", row.event, component, "MainThread", _cell(uid), row.state, _cell(row.message))
        for uid, row in [("", sync), *rows, ("", _Row(last, "END"))]
    )
    return text.getvalue()


def _cell(text: str) -> str:
    """Removes commas and line breaks, since profiles are often read by splitting lines at commas."""
    return (text if text.isprintable() else printable(text).replace("\n", " ")).replace(",", ";")
