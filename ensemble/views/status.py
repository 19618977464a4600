"""Renders the answer of `ensemble status`: how far a session is, and what the rest waits for."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from heapq import nsmallest
from itertools import islice
from typing import Any

from ensemble.journal.state import Failure
from ensemble.journal.task_state import PipelineState, TaskState
from ensemble.model.states import CANCELED, DONE, FAILED, PENDING, QUEUED, RUNNING, WAITING, State
from ensemble.session import liveness
from ensemble.summary.kinds import MOST_STAGE_NAMES, stage_name
from ensemble.text import count, duration, printable
from ensemble.views import job_phrases, phrases, pool_phrases, summary
from ensemble.views.forecast import forecast
from ensemble.views.heading import heading
from ensemble.views.job_table import JobTable, queue_as_json, use_as_json, use_in_words
from ensemble.views.node_hours import against_the_budget
from ensemble.views.observer import Observer
from ensemble.views.wait_groups import WaitGroup, wait_groups
from ensemble.views.waiting import Waits

_STATES = (DONE, FAILED, CANCELED, RUNNING, WAITING, PENDING)
_PIPELINES_SHOWN = 6
_REASONS_SHOWN = 6
_TASKS_SHOWN = 20
_BAR = 12


@dataclass(slots=True)
class _Row:
    name: str
    counts: Counter[State] = field(default_factory=Counter)


class StatusView:
    """Shows one moment of a session, as text or as JSON."""

    def __init__(self, observer: Observer, now: float) -> None:
        self._observer, self._state, self._now = observer, observer.state, now
        self._census = observer.census()
        self._waits = Waits(self._census, observer.config, now)

    @cached_property
    def _jobs(self) -> JobTable:
        return JobTable(self._observer, self._waits.occupancies, self._now)

    @property
    def _is_suspended(self) -> bool:
        """Returns whether the batch system has suspended the job, or with pools all that have started."""
        if self._state.pools:
            started = [job for job in self._state.jobs if job.has_pilot]
            return bool(started) and all(map(self._jobs.is_suspended, started))
        return self._observer.job is not None and self._observer.job.is_suspended

    @property
    def _deadline(self) -> float | None:
        """Returns when the last of the jobs that run will stop its tasks, if all have a limit."""
        deadlines = [job.deadline or 0 for job in self._state.jobs if job.has_pilot]
        return max(deadlines) if deadlines and all(deadlines) else None

    def text(self) -> str:
        state, session = self._state, self._observer.session
        sections = [
            phrases.table([*heading(self._observer), *self._facts()]),
            self._jobs.lines() if state.pools else [],
            self._holds(),
            self._stage_table(self._stage_rows()),
            self._pipeline_table(),
            _waiting(wait_groups(self._census, self._waits)),
            self._failures(),
            [summary.next_command(session, self._census)] if state.ended else [],
        ]
        return printable(phrases.paragraphs(sections))

    def about(self, tasks: Sequence[TaskState]) -> str:
        """Says what each of these tasks does, or waits for."""
        shown = nsmallest(_TASKS_SHOWN, tasks, key=lambda task: task.ended is not None)
        lines = [f"{task.path}: {self._doing(task)}" for task in shown]
        if more := len(tasks) - len(shown):
            lines.append(f"... and {count(more, 'more task')}.")
        return printable("\n".join(lines))

    def as_json(self, tasks: Sequence[TaskState] | None) -> dict[str, Any]:
        observer, state, running = self._observer, self._state, self._waits.occupancies.values()
        queued = map(self._jobs.in_the_queue, state.live_jobs if state.state == QUEUED else ())
        finish = forecast(self._census, running, observer.config.on_failure, self._now) if running else None
        successor = observer.successor()
        found = {
            "session": observer.session.name,
            "state": state.state,
            "cause": phrases.cause_as_json(state.cause),
            "counts": _all_states(state.counts),
            "queue": queue_as_json(next(filter(None, queued), None)),
            **use_as_json(running),
            "suspended": self._is_suspended,
            "deadline": self._deadline if state.state == RUNNING else None,
            "jobs": self._jobs.as_json(),
            "successor": successor.handle.id if successor and successor.handle else None,
            "holds": [
                {"pool": hold.pool or None, "kind": hold.kind, "message": hold.message, "until": hold.until}
                for hold in pool_phrases.holds(state)
            ],
            "finish": finish
            and {"time": self._now + finish.seconds, "at_least": finish.at_least, "basis": finish.basis},
            "stages": [{"name": row.name, "counts": _all_states(row.counts)} for row in self._stage_rows()],
            "pipelines": self._pipelines_as_json(),
            "waiting": [
                {"tasks": line.tasks, "path": line.task.path, **line.reason._asdict()}
                for line in wait_groups(self._census, self._waits)
            ],
            "recent_failures": [
                {
                    "time": failure.time,
                    "path": task.path,
                    "cause": phrases.cause_as_json(failure.cause),
                    "retried": failure.retried_attempt is not None,
                }
                for failure, task in self._recent_failures()
            ],
        }
        if tasks is not None:
            reasons = ((task, self._waits.reason(task)) for task in tasks)
            found["tasks"] = [
                {"path": task.path, "uid": task.spec.uid, "state": task.state, "waits": why and why._asdict()}
                for task, why in reasons
            ]
        return found

    def _pipelines_as_json(self) -> list[dict[str, Any]]:
        census = self._census
        counts = {alike.slot: _all_states(census.counts(alike.example)) for alike in census.alike}
        names = enumerate(census.pipeline_names())
        return [{"name": name, "counts": counts[census.slot_of(number)]} for number, name in names]

    def _stage_rows(self) -> list[_Row]:
        """Counts the tasks by stage. Stages of the same name count together, across all pipelines."""
        exact: dict[str, _Row] = {}
        merged_names: dict[str, str] = {}
        for alike in self._census.alike:
            pipeline = alike.example
            for position, stage in enumerate(pipeline.stages):
                name = "services" if pipeline.spec.services else stage.spec.name or f"stage {position + 1}"
                if (row := exact.get(name)) is None:
                    row = exact[name] = _Row(name)
                    merged_names[name] = stage_name(stage, position)
                for group in self._census.groups(stage):
                    row.counts[group.standing.state] += group.size * alike.size
        rows = list(exact.values())
        if len(rows) > MOST_STAGE_NAMES:
            merged: dict[str, _Row] = {}
            for row in rows:
                if (first := merged.setdefault(merged_names[row.name], row)) is not row:
                    first.name = merged_names[row.name]
                    first.counts.update(row.counts)
            rows = list(merged.values())
        return rows

    def _facts(self) -> list[tuple[str, str]]:
        observer, state = self._observer, self._state
        rows = []
        if running := self._waits.occupancies.values():
            lost = sorted({node for job in running for node in job.job.lost})
            rows.append(
                ("In use", use_in_words(running) + (f"; lost: {phrases.nodes(lost)}" if lost else ""))
            )
        rows += self._times_with_pools() if state.pools else self._times()
        rows += self._finish()
        if state.ended is None and any(alike.example.held for alike in self._census.alike):
            has_client = liveness.has_live_client(observer.session)
            if not has_client:
                rows.append(("Warning", "A callback is due, and the script does not seem to run."))
        # These are soon out of date, and the table of jobs and the holds say how it stands now.
        warnings = phrases.warnings(state, but=("pools", "preempted") if state.pools else ())
        return rows + [("Warning", phrases.line(notice, 300)) for notice in warnings[-3:]]

    def _times_with_pools(self) -> list[tuple[str, str]]:
        state, rows = self._state, []
        if state.ended:
            took = f", after {duration(max(0, state.ended - state.started))}" if state.started else ""
            rows.append(("Ended", f"{phrases.clock(state.ended)}{took}"))
        elif state.started:
            rows.append(("Time", f"the first job started {duration(max(0, self._now - state.started))} ago"))
        if cost := against_the_budget(state, self._now):
            rows.append(("Node hours", cost))
        return rows

    def _holds(self) -> list[str]:
        lines = [
            f"  {f'{phrases.line(hold.pool, 30)}: ' if hold.pool else ''}"
            + phrases.ends(pool_phrases.hold_in_words(hold), 300)
            for hold in pool_phrases.holds(self._state)
        ]
        return ["No more jobs are submitted:", *lines] if lines else []

    def _times(self) -> list[tuple[str, str]]:
        state, now, rows = self._state, self._now, []
        if state.ended:
            ended = (state.job and state.job.ended) or state.ended
            took = f", after {duration(ended - state.started)}" if state.started else ""
            rows.append(("Ended", f"{phrases.clock(ended)}{took}"))
        elif state.continues and (last := state.jobs[-1]).ended:
            rows.append(
                (
                    "Time",
                    f"job {last.number} ended at {phrases.clock(last.ended)}; the next job is to follow",
                )
            )
        elif state.started and not self._observer.liveness.has_ended:
            deadline = None if self._is_suspended else state.deadline
            left = f"; {duration(max(0, deadline - now))} of the walltime left" if deadline else ""
            rows.append(("Time", f"running for {duration(max(0, now - state.started))}{left}"))
        elif state.job and not state.started:
            rows.append(("Time", f"submitted {duration(max(0, now - state.job.submitted))} ago"))
        if state.job and (spans := [until - since for since, until in state.job.suspensions if until]):
            rows.append(("Suspended", f"{count(len(spans), 'time')}, for {duration(sum(spans))} in all"))
        return rows

    def _finish(self) -> list[tuple[str, str]]:
        state, config, running = self._state, self._observer.config, self._waits.occupancies.values()
        if self._is_suspended or self._observer.liveness.has_ended or not (running and state.unfinished):
            return []
        if (finish := forecast(self._census, running, config.on_failure, self._now)) is None:
            return [
                (
                    "Finish",
                    "no estimate: no similar task has finished in this time, and none has a `duration`",
                )
            ]
        when = f"in {'no less than' if finish.at_least else 'about'} {_roughly(finish.seconds)}"
        rows = [("Finish", f"{when}, at {phrases.clock(self._now + finish.seconds)}"), ("", finish.basis)]
        if (deadline := self._deadline) is None or self._now + finish.seconds <= deadline:
            return rows
        if state.pools:
            rows.append(("", "That is after their walltime, so it takes more jobs."))
        else:
            more = state.allocations < config.max_allocations
            then = "the next job will take up the rest" if more else "`ensemble resume` can take up the rest"
            rows.append(("", f"That is after the walltime; {then}."))
        return rows

    def _stage_table(self, stages: Sequence[_Row]) -> list[str]:
        shown = {
            id(row) for row in nsmallest(MOST_STAGE_NAMES, stages, key=lambda row: _display_order(row.counts))
        }
        columns = [name for name in _STATES if self._state.counts[name] or name == DONE]
        rows = [("STAGE", "PROGRESS", *columns)]
        rows += [(phrases.line(r.name, 40), *_cells(r.counts, columns)) for r in stages if id(r) in shown]
        lines = phrases.table(rows) if stages else []
        if more := len(stages) - len(shown):
            lines.append(f"... and {count(more, 'more stage')}")
        return lines

    def _pipeline_table(self) -> list[str]:
        census, total = self._census, len(self._state.pipelines)
        if total < 2:
            return []
        most = total if total <= _PIPELINES_SHOWN + 2 else _PIPELINES_SHOWN
        classes = [(alike, census.counts(alike.example)) for alike in census.alike]
        foremost = nsmallest(most, classes, key=lambda pair: _display_order(pair[1]))
        members = [(n, counts) for alike, counts in foremost for n in islice(census.members(alike), most)]
        columns = [name for name in _STATES if self._state.counts[name] or name == DONE]
        rows = [("PIPELINE", "PROGRESS", *columns, "AT")]
        for number, counts in nsmallest(most, members, key=lambda pair: (_display_order(pair[1]), pair[0])):
            pipeline = census.pipeline(number)
            rows.append((phrases.line(pipeline.name, 40), *_cells(counts, columns), _at(pipeline, counts)))
        if most == total:
            return phrases.table(rows)
        phases: Counter[str] = Counter()
        for alike, counts in classes:
            phases[_phase(alike.example, counts)] += alike.size
        all_of_them = ", ".join(f"{number:,} {phase}" for phase, number in phases.most_common())
        return [*phrases.table(rows), f"... of {count(total, 'pipeline')}: {all_of_them}"]

    def _recent_failures(self) -> list[tuple[Failure, TaskState]]:
        """Returns the recent failed attempts with their tasks, the latest first."""
        tasks = self._state.tasks
        return [
            (each, tasks[each.uid]) for each in reversed(self._state.recent_failures) if each.uid in tasks
        ]

    def _failures(self) -> list[str]:
        lines = [
            f"  {phrases.clock(failure.time)} {phrases.line(task.path, 60)}"
            + (f" (attempt {failure.retried_attempt})" if failure.retried_attempt else "")
            + (" (since done)" if task.state == DONE else "")
            + f": {phrases.ends(phrases.cause(failure.cause), 160)}"
            for failure, task in self._recent_failures()
        ]
        broken = map(self._census.pipeline, self._census.numbers_where(lambda each: each.cause)[-3:])
        lines += [f"  pipeline {p.name}: {p.cause.message}" for p in broken if p.cause]
        return ["Recent failures:", *lines] if lines else []

    def _doing(self, task: TaskState) -> str:
        if reason := self._waits.reason(task):
            return f"{task.state}: {reason.message}"
        if task.state == RUNNING and task.started is not None and task.layout:
            where = f"for {duration(max(0, self._now - task.started))}: {phrases.where(task.layout)}"
            where += (
                f", in {job_phrases.with_pool(self._state.jobs[task.job - 1])}" if self._state.pools else ""
            )
            return "RUNNING: its outputs are being staged" if task.due else f"RUNNING {where}"
        return task.state + (f": {phrases.cause(task.cause)}" if task.cause else "")


def _waiting(lines: Sequence[WaitGroup]) -> list[str]:
    shown = [
        f"  {phrases.line(line.task.path, 60)}"
        + (f" and {line.tasks - 1:,} more" if line.tasks > 1 else "")
        + f": {phrases.line(line.reason.message, 200)}"
        for line in lines[:_REASONS_SHOWN]
    ]
    if rest := sum(line.tasks for line in lines[_REASONS_SHOWN:]):
        shown.append(f"  and {count(rest, 'task')} for other reasons")
    return ["Waiting:", *shown] if shown else []


def _all_states(counts: Counter[State]) -> dict[str, int]:
    return {name: counts[name] for name in _STATES}


def _display_order(counts: Counter[State]) -> tuple[bool, ...]:
    return not counts[RUNNING], not counts[FAILED], not counts[WAITING], not counts[PENDING]


def _cells(counts: Counter[State], columns: Sequence[State]) -> list[str]:
    total = counts.total() or 1
    done = _BAR * counts[DONE] // total
    lost = min(_BAR - done, -(-_BAR * (counts[FAILED] + counts[CANCELED]) // total))
    running = min(_BAR - done - lost, -(-_BAR * counts[RUNNING] // total))
    bar = ("#" * done + "x" * lost + ">" * running).ljust(_BAR, ".")
    return [bar, *(f"{counts[name]:,}" if counts[name] else "-" for name in columns)]


def _phase(pipeline: PipelineState, counts: Counter[State]) -> str:
    if counts[RUNNING]:
        return "running"
    if pipeline.held:
        return "at a callback"
    if counts[WAITING] or counts[PENDING]:
        return "suspended" if pipeline.suspended else "waiting"
    if counts[FAILED] or pipeline.cause:
        return "failed"
    return "canceled" if counts[CANCELED] else "done"


def _at(pipeline: PipelineState, counts: Counter[State]) -> str:
    """Says where a pipeline stands, for the column AT."""
    if not pipeline.opened or pipeline.spec.services:
        return "suspended" if pipeline.suspended else ""
    if pipeline.ended and counts[DONE] == counts.total():
        return "failed" if pipeline.cause else "its end"
    name = phrases.line(pipeline.stages[pipeline.opened - 1].spec.name, 30)
    place = f"stage {pipeline.opened} of {len(pipeline.stages)}" + (f", {name}" if name else "")
    if pipeline.held:
        return f"{place}, callback"
    return f"{place}, suspended" if pipeline.suspended else place


def _roughly(seconds: float) -> str:
    """Formats a duration no more exactly than an estimate can be."""
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    minutes = round(seconds / 60)
    return f"{minutes} min" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"
