"""Finds the chain of tasks that has set a run's length.

It starts from the attempt that ended last, and goes back to whichever ended last of those that it had to wait for.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from ensemble.journal.state import SessionState
from ensemble.journal.task_state import TaskState
from ensemble.model.graph import members_of
from ensemble.views.report.findings.history import History
from ensemble.views.report.findings.queues import seconds_covered
from ensemble.views.report.findings.submissions import Submission
from ensemble.views.spans import AttemptSpan, JobSpan

_CLOCKS_DIFFER_BY = 2


class Link(NamedTuple):
    """Holds an attempt, and divides the seconds from the end of the one before it to its own end."""

    span: AttemptSpan
    for_job: float
    """While no job could have taken it."""
    not_ready: float
    """For its script, its inputs or the pause before a retry."""
    for_place: float
    ran: float


@dataclass
class Chain:
    submission: Submission
    """The one that has started the run."""
    links: list[Link]
    was_resumed: bool
    """Whether the run was cut short, and went on with a later submission. The time until that is in no link."""

    def sum_of(self, part: str) -> float:
        return sum(getattr(link, part) for link in self.links)

    @property
    def seconds(self) -> float:
        """Returns the time from the submission to the end of the last attempt, unless it `was_resumed`."""
        return sum(map(self.sum_of, Link._fields[1:]))

    @property
    def seconds_in_jobs(self) -> float:
        return self.seconds - self.sum_of("for_job")


def longest_run(history: History, jobs: Sequence[JobSpan], attempts: Sequence[AttemptSpan]) -> Chain | None:
    """Returns the chain of the session's run, or of the longest if it has ended and been started again."""
    state, reopenings = history.observer.state, [each for each in history.submissions.all if each.reopens]
    starts = [each for each in reopenings if not each.goes_on]
    run_of = {job: each for each in starts for job in range(each.jobs_before + 1, len(state.jobs) + 1)}
    runs: dict[Submission, list[AttemptSpan]] = {}
    for span in attempts:
        if not span.task.stage.pipeline.spec.services:
            runs.setdefault(run_of[span.attempt.job], []).append(span)
    if not runs:
        return None
    first = max(runs, key=lambda each: _length(runs[each]))
    own = [job for job in jobs if run_of[job.job.number] is first]
    pauses = [
        (max(job.ended or 0 for job in state.jobs[: each.jobs_before]), each.time)
        for each in reopenings
        if each.goes_on and run_of.get(each.jobs_before + 1) is first
    ]
    links, since = [], first.time
    for span in reversed(list(_backwards(runs[first], state))):
        wait = min(since, span.started), span.started
        takers = ((job.ready, job.ended) for job in own if job.job.may_take(span.task.spec.pool))
        in_jobs, begin = _seconds_within(wait, takers), max(since, span.job.ready)
        ready = history.backlog.ready_at.get((span.task, span.attempt.number), begin)
        not_ready = min(max(0, min(ready, span.started) - begin), in_jobs)
        for_job = max(0, wait[1] - wait[0] - in_jobs - _seconds_within(wait, pauses))
        links.append(Link(span, for_job, not_ready, in_jobs - not_ready, span.ended - span.started))
        since = span.ended
    return Chain(first, links, was_resumed=bool(pauses))


def _seconds_within(wait: tuple[float, float], stretches: Iterable[tuple[float, float]]) -> float:
    parts = ((max(start, wait[0]), min(end, wait[1])) for start, end in stretches)
    return seconds_covered(part for part in parts if part[0] < part[1])


def _length(attempts: Sequence[AttemptSpan]) -> float:
    return seconds_covered((each.started, each.ended) for each in attempts)


def _backwards(attempts: Sequence[AttemptSpan], state: SessionState) -> Iterator[AttemptSpan]:
    by_uid: dict[str, list[AttemptSpan]] = {}
    for each in attempts:
        by_uid.setdefault(each.task.spec.uid, []).append(each)
    span: AttemptSpan | None = max(reversed(attempts), key=attrgetter("ended"))
    while span:
        yield span
        own = by_uid[span.task.spec.uid]
        del own[next(position for position, each in enumerate(own) if each is span) :]
        start = span.started
        earlier = (
            each
            for uid in (span.task.spec.uid, *_awaited(span.task, state.groups))
            for each in by_uid.get(uid, ())
            if each.started <= start + _CLOCKS_DIFFER_BY and each.ended <= start + _CLOCKS_DIFFER_BY
        )
        span = max(earlier, key=attrgetter("ended"), default=None)


def _awaited(task: TaskState, groups: Mapping[str, Sequence[str]]) -> Iterator[str]:
    """Yields the uids of the tasks that a task comes directly after."""
    for dependency in task.spec.after:
        yield from members_of(dependency.group, groups)
    stages = task.stage.pipeline.stages
    for stage in reversed(stages[: stages.index(task.stage)]):
        yield from (each.spec.uid for each in stage.tasks)
        if any(each.attempts for each in stage.tasks):
            return
