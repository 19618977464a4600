"""Holds the rules for when a session stops, and how it ends."""

from collections.abc import Collection
from typing import NamedTuple

from ensemble.coordinator.core.flow import Flow, what_happened
from ensemble.journal import records
from ensemble.journal.jobs import outcome_of
from ensemble.journal.pools import Pool
from ensemble.journal.queries import ended_early, has_work, lacks_nothing
from ensemble.journal.records import Record
from ensemble.journal.state import SessionState
from ensemble.journal.task_state import TaskState
from ensemble.model.cause import Cause
from ensemble.model.states import CANCELED, DONE, FAILED
from ensemble.text import count, shorten


class Policy(NamedTuple):
    on_failure: str = "continue"
    idle_seconds: float = 0
    max_allocations: int = 1
    deadline_can_move: bool = False
    """Whether `ReadDeadline` is answered."""
    keeps_open: bool = False
    max_failures: int = 0
    """0 is no limit."""
    pools: tuple[Pool, ...] = ()
    """For a pilot that is one of several, the kinds of job that the session may have."""


def reason_to_stop(failed: TaskState, state: SessionState, policy: Policy) -> str:
    """Returns why all work ends with this task's failure, or nothing if it does not."""
    if failed.spec.fatal or policy.on_failure == "abort":
        rule = "it has error_is_fatal" if failed.spec.fatal else "on_failure is abort"
        return f"{what_happened(failed)}, and {rule}"
    # In a job that is kept open, work goes on after the limit, and may reach it again.
    is_at_limit = policy.max_failures and state.failures % policy.max_failures == 0
    return _too_many_failures(state, policy) if is_at_limit else ""


def _too_many_failures(state: SessionState, policy: Policy) -> str:
    return f"{count(state.failures, 'task')} failed, and max_failures is {policy.max_failures:,}"


def standstill_cause(deferred: Collection[TaskState], flow: Flow, behind: int = 0) -> Cause:
    """Says why nothing runs, although work is left. So many more tasks are in line `behind` the deferred ones."""
    if deferred:
        first = next(iter(deferred))
        return Cause(
            "walltime",
            f"too little of the walltime is left for {count(len(deferred) + behind, 'task')}, such as {first.path}; "
            "ask for a longer one, or raise max_allocations",
        )
    suspended = [pipeline for pipeline in flow.open if pipeline.suspended]
    names = shorten(", ".join(sorted(pipeline.name for pipeline in flow.held or suspended)[:20]), 200)
    if flow.held:
        return Cause("canceled", f"the script has ended, and only it can run the callbacks of {names}")
    if not suspended:
        first = next(iter(flow.dependents.held))
        written = shorten(", ".join(dependency.written for dependency in first.spec.after), 200)
        return Cause(
            "skipped",
            f"the tasks that are left wait for each other, or for a service: {first.path} comes after {written}",
        )
    others = " or waits for one that is" if len(suspended) < len(flow.open) else ""
    return Cause(
        "skipped",
        f"every pipeline that is left is suspended ({names}){others}, and no callback remains that could resume one. "
        "Call resume() on them from the last callback",
    )


def _is_cut_short(state: SessionState, cause: Cause, services: int = 0) -> bool:
    """Returns whether a stop for this cause leaves anything undone, apart from so many services."""
    # A script that is interrupted may withdraw all its calls before it cancels the session.
    gave_up = cause.kind == "canceled" and state.counts[CANCELED] > 0
    # The last stage of a pipeline whose callback has failed is no work for another job, but it needs its cause.
    return cause.kind == "skipped" or gave_up or state.unfinished > services or has_work(state)


def session_end(state: SessionState, now: float, cause: Cause | None) -> Record:
    """Returns the record that ends a session with pools, once all its jobs have ended."""
    if cause and _is_cut_short(state, cause):
        return records.SessionEnded(now, outcome_of(cause), cause)
    return records.SessionEnded(now, DONE if lacks_nothing(state) else FAILED)


def closing_records(state: SessionState, now: float, cause: Cause | None, policy: Policy) -> list[Record]:
    """Returns the records that end a job in which nothing runs any more, and its session unless that goes on."""
    services = (task for p in state.pipelines.values() if p.spec.services for task in p.stages[0].tasks)
    served = [records.TaskEnded(now, task.spec.uid, DONE) for task in services if task.ended is None]
    if cause and _is_cut_short(state, cause, len(served)):
        # The limit may have been reached while the job was ending, and then no further one must follow.
        is_over_limit = 0 < policy.max_failures <= state.failures and not policy.keeps_open
        if is_over_limit and cause.kind not in ("skipped", "canceled"):
            cause = Cause("skipped", _too_many_failures(state, policy))
        return ended_early(state, now, cause, policy.max_allocations)
    # All that can be left are services, whose time is up.
    succeeded = lacks_nothing(state, to_be_done=len(served))
    return [*served, records.SessionEnded(now, DONE if succeeded else FAILED), records.JobEnded(now)]
