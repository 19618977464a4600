"""Explains why a task has not started, as far as the journal shows it."""

from collections.abc import Collection
from functools import cached_property
from typing import NamedTuple

from ensemble.journal.state import StageState, TaskState
from ensemble.model.shape import Shape
from ensemble.model.states import PENDING, WAITING
from ensemble.text import count, duration
from ensemble.views import phrases
from ensemble.views.job_nodes import JobNodes
from ensemble.views.observer import Observer
from ensemble.views.occupancy import Occupancy

_LONGEST_PAUSE = 60


class Reason(NamedTuple):
    kind: str
    message: str


class Waits:
    """Finds the reason why each task waits, at one moment of a session."""

    def __init__(self, observer: Observer, now: float) -> None:
        self._observer, self._state, self._now = observer, observer.state, now
        self._known: dict[tuple[Shape, frozenset[str] | None], Reason] = {}

    @cached_property
    def occupancy(self) -> Occupancy | None:
        job = self._state.job
        current = JobNodes(job, self._observer.config) if job and job.ended is None else None
        return Occupancy(current, self._state.tasks.values()) if current and current.live_nodes() else None

    def reason(self, task: TaskState) -> Reason | None:
        """Returns why a task waits, or None if it runs or has ended."""
        if task.state == PENDING:
            return self.for_stage(task.stage)
        if task.state != WAITING:
            return None
        if task.due:
            return Reason("staging", "its command is over, and its outputs are being staged")
        if (rest := self._retry_at(task) - self._now) > 0:
            attempt = task.failed_attempts[-1].number
            return Reason("retry_pause", f"attempt {attempt} failed; the next is due in {duration(rest)}")
        if late := self._too_late(task):
            return late
        if task.spec.inputs and not task.staged:
            return Reason("staging", "its inputs are being staged")
        return self._for_a_place(task)

    def for_stage(self, stage: StageState) -> Reason:
        """Returns why the tasks of a stage that has not begun wait."""
        pipeline = stage.pipeline
        last = pipeline.stages[pipeline.opened - 1] if pipeline.opened else None
        if pipeline.suspended:
            return Reason(
                "suspended", f"its pipeline {pipeline.name} is suspended, until the script resumes it"
            )
        if pipeline.held and last:
            return Reason("callback", f"the script has to answer the callback of {last.path}")
        before = last if last and last.unfinished else pipeline.stages[pipeline.opened]
        if before is not stage:
            left = count(before.unfinished, "unfinished task")
            return Reason("earlier_stage", f"the earlier stage {before.path} has {left}")
        if self._state.started is None:
            return Reason("queue", "the batch job has not started")
        if not self._state.nodes:
            return Reason("start_up", "the pilot is starting its workers")
        return Reason("start_up", "its stage is about to begin; services start first")

    def _retry_at(self, task: TaskState) -> float:
        """Returns when the task's next attempt is due, by the same rule as the pilot's policy.

        A pause does not outlast its job.
        """
        if not task.failed_attempts:
            return 0
        last = task.failed_attempts[-1]
        if last.excused or last.ended is None or last.ended < (self._state.started or 0):
            return 0
        first = task.spec.retry_pause
        charged = sum(not each.excused for each in task.failed_attempts)
        return last.ended + min(first * 2.0 ** min(charged - 1, 20), max(first, _LONGEST_PAUSE))

    def _too_late(self, task: TaskState) -> Reason | None:
        """Returns a reason if too little of the walltime is left for the task to start."""
        if (deadline := self._state.deadline) is None:
            return None
        left, spec = max(0, deadline - self._now), task.spec
        if spec.duration > left:
            why = f"its `duration` is {duration(spec.duration)}"
        elif spec.recipe.checkpoint_signal and left <= spec.recipe.checkpoint_before:
            why = "the time for its checkpoint signal has come"
        else:
            return None
        return Reason(
            "walltime", f"{why}, and {duration(left)} of the walltime are left; it needs a further job"
        )

    def _for_a_place(self, task: TaskState) -> Reason:
        """Returns why a task that is ready to start has not been placed."""
        only = None
        if label := task.spec.colocate:
            named = self._state.tasks.get(label)
            leader = (
                named if named and named is not task and (named.layout or named.state == WAITING) else None
            )
            leader = leader or self._leaders.get(label)
            if leader and leader is not task and not leader.layout:
                return Reason("colocation", f"it has to run beside {leader.path}, which has not started")
            if leader and leader.layout and self.occupancy:
                only = frozenset(name for name, _ in leader.layout.nodes() if name in self.occupancy.nodes)
        key = task.spec.shape, only or None
        if key not in self._known:
            self._known[key] = self._shortage(*key)
        return self._known[key]

    @cached_property
    def _leaders(self) -> dict[str, TaskState]:
        """Maps each colocation label to the task that has chosen its nodes in this job, or will."""
        started = self._state.started or 0
        labelled = [
            task
            for task in self._state.tasks.values()
            if task.spec.colocate and (task.state == WAITING or (task.started or 0) >= started)
        ]
        first: dict[str, TaskState] = {}
        for task in sorted(labelled, key=lambda task: (task.started is None, task.started or 0, task.index)):
            first.setdefault(task.spec.colocate, task)
        return first

    def _shortage(self, shape: Shape, only: frozenset[str] | None) -> Reason:
        """Returns what such a task lacks, on the nodes in `only` if those are given."""
        if (job := self.occupancy) is None:
            return Reason("resources", "it waits for free cores or GPUs")
        rules = job.allocation.rules
        names: Collection[str] = only or job.nodes.keys()
        launched, launcher = job.uses_launcher(shape), self._observer.config.launch.method
        if short := self._too_little(job, shape, names):
            if only:
                return Reason("colocation", f"it is confined to {phrases.nodes(sorted(only))}, where {short}")
            return Reason("resources", short)
        if launched and 0 < rules.max_launches <= job.launches:
            cap = f"{count(rules.max_launches, 'call')} of {launcher} at once"
            return Reason("launcher_cap", f"it would fit, but the machine allows only {cap}")
        if launched and (most := rules.max_launches_per_node):
            names = [name for name in names if job.launches_on[name] < most]
            if not job.has_room(shape, names):
                cap = f"{count(most, 'call')} of {launcher} on a node"
                return Reason("launcher_cap", f"it would fit, but the machine allows only {cap}")
        if launched and (most := rules.max_multi_node) and not job.has_room_on_one(shape, names):
            names = [name for name in names if job.multi_node_on[name] < most]
            if not job.has_room(shape, names):
                cap = f"{count(most, 'task')} on a node to span several nodes"
                return Reason("launcher_cap", f"it would fit, but the machine's network allows only {cap}")
        return Reason(
            "turn", "there is room, but it is being kept for a task ahead in line, or on nodes that it avoids"
        )

    @staticmethod
    def _too_little(job: Occupancy, shape: Shape, names: Collection[str]) -> str | None:
        """Says which resource is short on these nodes. Returns None if the task would fit."""
        (cores, gpus), (free_cores, free_gpus) = job.need(shape), job.left(names)
        needs = f"it needs {phrases.cores_and_gpus(cores, gpus or None)}"
        free = phrases.cores_and_gpus(free_cores, free_gpus if gpus else None)
        verb = "is" if free == "1 core" else "are"
        if cores > free_cores + 1e-9 or gpus > free_gpus + 1e-9:
            return f"{needs}, and {free} {verb} free"
        if job.has_room(shape, names):
            return None
        rank = max(shape.groups, key=lambda rank: (rank.memory_mb, rank.scratch_mb))
        for asked, what, left in (
            (rank.memory_mb, "memory", [job.free[name].memory_mb for name in names]),
            (rank.scratch_mb, "local scratch", [job.free[name].scratch_mb for name in names]),
        ):
            if asked and min(left) >= 0 and sum(each // asked for each in left) < rank.count:
                return (
                    f"it needs {asked:,} MB of {what} a rank, and no node has more than {max(left):,} MB free"
                )
        return f"{needs}; {free} {verb} free, but not together on nodes that can hold its ranks"
