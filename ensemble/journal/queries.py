"""Answers the questions about a session's state on which the pilot and the client have to agree."""

from collections.abc import Callable, Iterator

from ensemble.journal.records import SessionEnded
from ensemble.journal.state import PipelineState, SessionState, StageState, TaskState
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


def ended_early(state: SessionState, now: float, cause: Cause, max_allocations: int) -> SessionEnded:
    """Returns the record that ends a session for `cause`, which also says whether a further job follows."""
    # A pilot that cannot start would only fail again, after another wait in the queue.
    ran_out = cause.kind in ("walltime", "node_lost") or (cause.kind == "pilot" and bool(state.nodes))
    continues = ran_out and state.allocations < max_allocations and has_work(state)
    return SessionEnded(now, CANCELED if cause.kind == "canceled" else FAILED, cause, continues)
