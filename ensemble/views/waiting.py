"""Puts into words why a task has not started. The answer is that of the core's rules and of the scheduler."""

from collections import Counter
from functools import cached_property
from typing import NamedTuple

from ensemble.journal.task_state import StageState, TaskState
from ensemble.model.shape import Shape
from ensemble.model.states import PENDING, RUNNING, WAITING
from ensemble.model.task import Dependency, RunningLimit
from ensemble.readiness import timing
from ensemble.readiness.colocation import Colocation, NodeConstraint, as_submitted
from ensemble.readiness.hindrances import hindrance_of
from ensemble.scheduler.obstacles import Cap, Obstacle, Shortage, SpaceShortage, Turn
from ensemble.session.config import Config
from ensemble.summary.census import Census
from ensemble.text import count, duration
from ensemble.views import phrases
from ensemble.views.awaited import as_written, awaited
from ensemble.views.job_nodes import JobNodes
from ensemble.views.occupancy import Occupancy


class Reason(NamedTuple):
    kind: str
    message: str


class Waits:
    """Finds the reason why each task waits, at one moment of a session."""

    def __init__(self, census: Census, config: Config, now: float) -> None:
        self._census, self._state, self._config, self._now = census, census.state, config, now
        self._known: dict[tuple[Shape, NodeConstraint], Reason] = {}
        self._awaited: dict[tuple[Dependency, ...], Reason] = {}

    @cached_property
    def occupancy(self) -> Occupancy | None:
        """Returns None unless a job has nodes that take tasks."""
        job = self._state.job
        nodes = JobNodes(job, self._config) if job and job.ended is None else None
        return Occupancy(nodes, self._census) if nodes and nodes.live_nodes() else None

    def reason(self, task: TaskState) -> Reason | None:
        """Returns why a task waits, or None if it runs or has ended."""
        if task.state == PENDING:
            return self._for_others(task) if task.spec.after else self.for_stage(task.stage)
        if task.state != WAITING:
            return None
        return self._not_ready(task) or self._at_the_limit(task) or self._for_a_place(task)

    def for_stage(self, stage: StageState) -> Reason:
        """Returns why the tasks of a stage that has not begun wait."""
        if self._state.ended is not None:  # A format 1 journal can stop between a repair and its resume.
            return Reason("queue", "it has been repaired, and the session has not been resumed")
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

    def is_open(self, stage: StageState) -> bool:
        """Returns whether the stage's pending tasks wait for nothing but the tasks that they come after."""
        pipeline = stage.pipeline
        return (
            self._state.ended is None
            and bool(pipeline.opened)
            and pipeline.stages[pipeline.opened - 1] is stage
        )

    def _for_others(self, task: TaskState) -> Reason:
        after = task.spec.after
        if not self.is_open(task.stage):
            kind, message = self.for_stage(task.stage)
            return Reason(kind, f"{message}; it also comes after {as_written(after)}")
        if after not in self._awaited:
            self._awaited[after] = Reason("after", awaited(after, self._state))
        return self._awaited[after]

    def _at_the_limit(self, task: TaskState) -> Reason | None:
        if (limit := task.spec.limit) is None or self._running_copies[limit] < limit.most:
            return None
        return Reason(
            "max_running", f"`max_running` is {limit.most:,}, and so many of its copies are running"
        )

    @cached_property
    def _running_copies(self) -> Counter[RunningLimit]:
        copies: Counter[RunningLimit] = Counter()
        for alike in self._census.alike:
            for stage in alike.example.stages:
                for standing, size, _, _ in self._census.groups(stage) if stage.unfinished else ():
                    if standing.limit and standing.state == RUNNING:
                        copies[standing.limit] += size * alike.size
        return copies

    def _not_ready(self, task: TaskState) -> Reason | None:
        """Returns why a waiting task does not ask for a place yet, if it does not."""
        if rest := timing.pause_left(task, self._now, job=len(self._state.jobs)):
            attempt = task.failed_attempts[-1].number
            return Reason("retry_pause", f"attempt {attempt} failed; the next is due in {duration(rest)}")
        match hindrance_of(task, self._now, self._state.deadline):
            case "outputs":
                return Reason("staging", "its command is over, and its outputs are being staged")
            case "inputs":
                return Reason("staging", "its inputs are being staged")
            case "duration":
                return self._too_late(f"its `duration` is {duration(task.spec.duration)}")
            case "checkpoint":
                return self._too_late("the time for its checkpoint signal has come")
        return None

    def _too_late(self, why: str) -> Reason:
        left = duration(max(0, (self._state.deadline or 0) - self._now))
        return Reason("walltime", f"{why}, and {left} of the walltime are left; it needs a further job")

    def _for_a_place(self, task: TaskState) -> Reason:
        """Returns why a task that is ready to start has not been placed."""
        constraint = NodeConstraint()
        if task.spec.colocate or task.spec.exclusive:
            colocation, constraints = self._colocation
            if leader := colocation.awaited_by(task):
                how = "run beside" if colocation.is_beside(task, leader) else "choose its nodes after"
                return Reason("colocation", f"it has to {how} {leader.path}, which has not started")
            constraint = constraints.get(task, constraint)
        if (occupancy := self.occupancy) is None:
            return Reason("resources", "it waits for free cores or GPUs")
        shape, busy = task.spec.shape, occupancy.busy
        constraint = as_submitted(task, constraint, busy.idle, occupancy.job.set_aside)
        if (reason := self._known.get((shape, constraint))) is None:
            only = sorted((constraint.only or frozenset()) - occupancy.job.lost.keys())
            reason = self._known[shape, constraint] = self._in_words(busy.why_waits(shape, *constraint), only)
        return reason

    @cached_property
    def _colocation(self) -> tuple[Colocation, dict[TaskState, NodeConstraint]]:
        """Brings a `Colocation` to where the core's is. Returns it, with the constraints that it has given out."""
        colocation, job = Colocation(self._state), len(self._state.jobs)
        tasks = sorted(self._census.tasks_where(lambda each: each.is_colocated), key=lambda task: task.index)
        starts = [(each, task) for task in tasks if task.job == job for each in task.all_attempts]
        for attempt, task in sorted(starts, key=lambda start: start[0].started):
            if attempt.job == job:
                colocation.settle(task, attempt.layout)
        waiting = (task for task in tasks if task.state == WAITING)
        ready = (task for task in waiting if not (self._not_ready(task) or self._at_the_limit(task)))
        idle = self.occupancy.busy.idle if self.occupancy else None
        return colocation, {task: each for task in ready if (each := colocation.constraint_for(task, idle))}

    def _in_words(self, obstacle: Obstacle, only: list[str]) -> Reason:
        match obstacle:
            case Shortage() | SpaceShortage() if only:
                return Reason(
                    "colocation", f"it is confined to {phrases.nodes(only)}, where {_lack(obstacle)}"
                )
            case Shortage() | SpaceShortage():
                return Reason("resources", _lack(obstacle))
            case Cap(rule="max_multi_node"):
                cap = f"{count(obstacle.most, 'task')} on a node to span several nodes"
                return Reason("launcher_cap", f"it would fit, but the machine's network allows only {cap}")
            case Cap():
                where = "at once" if obstacle.rule == "max_launches" else "on a node"
                cap = f"{count(obstacle.most, 'call')} of {self._config.launch.method} {where}"
                return Reason("launcher_cap", f"it would fit, but the machine allows only {cap}")
            case Turn(avoids_the_room=True):
                return Reason("turn", "there is room, but only on nodes that it avoids")
            case Turn():
                return Reason("turn", "there is room, but it is being kept for a task ahead in line")


def _lack(shortage: Shortage | SpaceShortage) -> str:
    if isinstance(shortage, SpaceShortage):
        space = "memory" if shortage.space == "memory" else "local scratch"
        needs = f"it needs {shortage.needed_mb:,} MB of {space} a rank"
        if shortage.most_free_mb < shortage.needed_mb:
            return f"{needs}, and no node has more than {shortage.most_free_mb:,} MB free"
        return f"{needs}, and what is free is not enough for all its ranks"
    needed = shortage.needed
    needs = f"it needs {phrases.cores_and_gpus(needed.cores, needed.gpus or None)}"
    free = phrases.cores_and_gpus(shortage.free.cores, shortage.free.gpus if needed.gpus else None)
    verb = "is" if free == "1 core" else "are"
    if shortage.is_scattered:
        return f"{needs}; {free} {verb} free, but not together on nodes that can hold its ranks"
    return f"{needs}, and {free} {verb} free"
