"""Says what the ends of attempts and of the job mean, once the job has been given notice of a preemption."""

from msgspec.structs import replace

from ensemble.coordinator.core.step_context import StepContext
from ensemble.journal.task_state import TaskState
from ensemble.model.attempt import AttemptEnd
from ensemble.model.cause import Cause
from ensemble.text import duration


def announcement(context: StepContext) -> str:
    left = max((context.state.deadline or 0) - context.now, 0)
    return f"A job is being preempted. It starts no more tasks, and those that run have {duration(left)}."


def attempt_end(preempted: Cause, task: TaskState, end: AttemptEnd) -> AttemptEnd:
    """Returns how an attempt has ended in the grace time: it has finished, or it is cut off, and has not failed.

    Status 0 means done after a checkpoint signal, unless that is TERM, upon which many programs save and exit 0.
    """
    if end.cause is None and task.spec_as_run.recipe.checkpoint_signal != "TERM":
        return end
    return (
        AttemptEnd(end.exit_code, preempted, end.usage)
        if end.cause is None
        else replace(end, cause=preempted)
    )


def job_cause(preempted: Cause | None, cause: Cause | None) -> Cause | None:
    """Returns why the job ends. The end of the grace time looks like the walltime, or like the loss of all nodes."""
    return preempted if preempted and cause and cause.kind in ("walltime", "node_lost") else cause
