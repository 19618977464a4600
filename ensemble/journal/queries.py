"""Answers the questions about a session's state on which the pilot and the client have to agree."""

from collections.abc import Callable, Iterator

from ensemble.journal.jobs import outcome_of
from ensemble.journal.records import JobEnded, Record, SessionEnded, TaskEnded
from ensemble.journal.state import SessionState
from ensemble.journal.task_state import PipelineState, StageState, TaskState
from ensemble.model.attempt import AttemptEnd
from ensemble.model.cause import Cause
from ensemble.model.states import CANCELED, DONE, FAILED, State


def blocks_pipeline(state: State, is_fatal: bool, on_failure: str) -> bool:
    """Returns whether the rest of a pipeline is skipped for a task in this state."""
    return state == FAILED and is_fatal if on_failure == "continue" else state in (FAILED, CANCELED)


def blocking_failure(stage: StageState, on_failure: str) -> TaskState | None:
    """Returns the task, if any, for which the rest of this stage's pipeline is skipped."""
    unsuccessful = (task for task in stage.tasks if task.state != DONE)
    return next(
        (task for task in unsuccessful if blocks_pipeline(task.state, task.spec.fatal, on_failure)), None
    )


def stages_ahead(
    pipeline: PipelineState,
    on_failure: str = "continue",
    is_blocking: Callable[[StageState, str], object] = blocking_failure,
) -> Iterator[StageState]:
    """Yields the pipeline's stages that have a task or a callback that can still run."""
    if pipeline.ended or pipeline.spec.services:
        return
    for stage in pipeline.stages:
        stops = is_blocking(stage, on_failure)
        if stage.unfinished or (stage.spec.callback and not (stage.called_back or stops)):
            yield stage
        if stops:
            return


def has_work(state: SessionState, on_failure: str = "continue") -> bool:
    return any(next(stages_ahead(pipeline, on_failure), None) for pipeline in state.pipelines.values())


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
