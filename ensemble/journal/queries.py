"""Answers the questions about a session's state on which the pilot and the client have to agree."""

from ensemble.journal.jobs import outcome_of
from ensemble.journal.outlook import Outlook
from ensemble.journal.records import JobEnded, Record, SessionEnded, TaskEnded
from ensemble.journal.state import SessionState
from ensemble.model.attempt import AttemptEnd
from ensemble.model.cause import LEFT_OUT, WITHDRAWN, Cause
from ensemble.model.states import CANCELED, DONE


def has_work(state: SessionState, on_failure: str = "continue") -> bool:
    outlook = Outlook(state, on_failure)
    return any(next(outlook.stages(pipeline), None) for pipeline in state.pipelines.values())


def lacks_nothing(state: SessionState, to_be_done: int = 0) -> bool:
    """Returns whether all wanted tasks are done, or will be with so many more, and no pipeline has failed."""
    unwanted = state.counts[CANCELED] and len(state.undone_where(lambda t: t.cause in (WITHDRAWN, LEFT_OUT)))
    is_whole = state.counts[DONE] + to_be_done + unwanted == len(state.tasks)
    return is_whole and not any(pipeline.cause for pipeline in state.pipelines.values())


def ended_early(state: SessionState, now: float, cause: Cause, max_allocations: int) -> list[Record]:
    """Returns the records that end the latest job for `cause`, and the session too unless a further job may follow."""
    cause, job = state.cancellation or cause, state.jobs[-1]
    found: list[Record] = [
        TaskEnded(now, uid, CANCELED, AttemptEnd(cause=why))
        for uid, why in state.canceled_tasks.items()
        if uid in state.tasks and state.tasks[uid].ended is None
    ]
    # A pilot that cannot start would only fail again, after another wait in the queue.
    ran_out = cause.kind in ("walltime", "preempted", "node_lost") or (
        cause.kind == "pilot" and bool(job.nodes)
    )
    if not (ran_out and state.allocations < max_allocations and has_work(state)):
        found.append(SessionEnded(now, outcome_of(cause), cause))
    if job.ended is None:
        found.append(JobEnded(now, cause, job=job.number))
    return found
