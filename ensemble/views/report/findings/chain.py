"""Finds the chain of tasks that has set a run's length.

It starts from the attempt that ended last, and goes back to whichever ended last of those that it had to wait for.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from ensemble.journal.state import SessionState
from ensemble.journal.task_state import TaskState
from ensemble.model.graph import members_of
from ensemble.views.report.findings.history import History
from ensemble.views.report.findings.submissions import Submission
from ensemble.views.spans import AttemptSpan

_CLOCKS_DIFFER_BY = 2


class Link(NamedTuple):
    """Holds an attempt, and divides the seconds from the end of the one before it to its own end."""

    span: AttemptSpan
    for_job: float
    """Until its job could take tasks."""
    not_ready: float
    """Then for its script, its inputs or the pause before a retry."""
    for_place: float
    ran: float


@dataclass
class Chain:
    submission: Submission
    """The one that has started the run."""
    links: list[Link]

    def sum_of(self, part: str) -> float:
        return sum(getattr(link, part) for link in self.links)

    @property
    def seconds(self) -> float:
        """Returns the time from the submission to the end of the last attempt."""
        return sum(map(self.sum_of, Link._fields[1:]))

    @property
    def seconds_in_jobs(self) -> float:
        return self.seconds - self.sum_of("for_job")


def longest_run(history: History, attempts: Sequence[AttemptSpan]) -> Chain | None:
    """Returns the chain of the session's run, or of the longest if it has ended and been started again."""
    state, starts = history.observer.state, [each for each in history.submissions.all if each.reopens]
    run_of = {job: each for each in starts for job in range(each.jobs_before + 1, len(state.jobs) + 1)}
    runs: dict[Submission, list[AttemptSpan]] = {}
    for span in attempts:
        if not span.task.stage.pipeline.spec.services:
            runs.setdefault(run_of[span.attempt.job], []).append(span)
    if not runs:
        return None
    submission = max(runs, key=lambda each: _length(runs[each]))
    links, since = [], min(submission.time, state.jobs[submission.jobs_before].submitted)
    for span in reversed(list(_backwards(runs[submission], state))):
        since = min(since, span.started)
        in_job = min(max(since, span.job.ready), span.started)
        ready = history.backlog.ready_at.get((span.task, span.attempt.number), in_job)
        ready = min(max(in_job, ready), span.started)
        links.append(Link(span, in_job - since, ready - in_job, span.started - ready, span.ended - span.started))
        since = span.ended
    return Chain(submission, links)


def _length(attempts: Sequence[AttemptSpan]) -> float:
    return max(each.ended for each in attempts) - min(each.started for each in attempts)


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
