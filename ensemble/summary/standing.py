"""Reduces a task to what `status` tells it apart by. A million tasks have a handful of standings."""

from msgspec import Struct

from ensemble.journal.task_state import TaskState
from ensemble.model.shape import Shape
from ensemble.model.states import FAILED, FINAL, PENDING, WAITING, State
from ensemble.model.task import RunningLimit
from ensemble.readiness import timing
from ensemble.summary.kinds import program_of


class Standing(Struct, frozen=True, array_like=True, omit_defaults=True, cache_hash=True, gc=False):
    """Tasks of one stage and one standing are expected to take as long, and wait for the same kind of reason.

    The reason is each task's own only where `is_colocated` or `may_pause`.
    """

    state: State
    is_colocated: bool = False
    cut_off: bool = False
    failed_fatally: bool = False
    shape: Shape | None = None
    """This and all below are left out once the task has ended."""
    program: str = ""
    duration: float = 0
    checkpoint_before: float | None = None
    inputs_due: bool = False
    outputs_due: bool = False
    may_pause: bool = False
    """Whether the pause before its next attempt was still on when this was noted."""
    has_after: bool = False
    has_at_least: bool = False
    limit: RunningLimit | None = None
    pool: str = ""
    holder: int = 0
    """The job that holds it while it waits. That of a running task would only make for more classes."""

    @property
    def awaits_stage(self) -> bool:
        """Returns whether it begins to wait for a place as soon as its stage opens."""
        return self.state == PENDING and not self.has_after


def standing_of(task: TaskState, now: float) -> Standing:
    spec, state = task.spec, task.state
    is_colocated = bool(spec.colocate or spec.exclusive)
    if state in FINAL:
        return Standing(state, is_colocated, task.cut_off, spec.fatal and state == FAILED)
    return Standing(
        state,
        is_colocated,
        shape=spec.shape,
        program=program_of(spec),
        duration=spec.duration,
        checkpoint_before=spec.recipe.checkpoint_before if spec.recipe.checkpoint_signal else None,
        inputs_due=task.inputs_due,
        outputs_due=task.due is not None,
        may_pause=state == WAITING and bool(task.failed_attempts) and timing.retry_time(task) > now,
        has_after=bool(spec.after),
        has_at_least=spec.at_least is not None,
        limit=spec.limit,
        pool=spec.pool,
        holder=task.holder if state == WAITING else 0,
    )
