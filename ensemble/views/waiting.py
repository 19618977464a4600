"""Puts into words why a task has not started. The answer is that of the core's rules and of the scheduler."""

from collections import Counter
from functools import cached_property
from typing import NamedTuple

from ensemble.journal.jobs import Job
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
from ensemble.views import job_phrases, phrases, pool_phrases
from ensemble.views.awaited import as_written, awaited
from ensemble.views.occupancy import Occupancy, occupancies


class Reason(NamedTuple):
    kind: str
    message: str


class Waits:
    """Finds the reason why each task waits, at one moment of a session."""

    def __init__(self, census: Census, config: Config, now: float) -> None:
        self._census, self._state, self._config, self._now = census, census.state, config, now
        self._known: dict[tuple[int, Shape, NodeConstraint], Reason] = {}
        self._takers: dict[tuple[Shape, str], list[Occupancy]] = {}
        self._colocations: dict[int, tuple[Colocation, dict[TaskState, NodeConstraint]]] = {}
        self._awaited: dict[tuple[Dependency, ...], Reason] = {}

    @cached_property
    def occupancies(self) -> dict[int, Occupancy]:
        """Returns, by number, the jobs that have nodes that take tasks."""
        return occupancies(self._census, self._config)

    def reason(self, task: TaskState) -> Reason | None:
        """Returns why a task waits, or None if it runs or has ended."""
        if task.state == PENDING:
            return self._for_others(task) if task.spec.after else self.for_stage(task.stage)
        if task.state != WAITING:
            return None
        if (job := self._job_of(task)) is None:
            return self._at_the_limit(task) or self._for_a_job(task)
        reason = self._not_ready(task, job) or self._at_the_limit(task) or self._for_a_place(task, job)
        return _within(job, reason) if self._state.pools else reason

    def _job_of(self, task: TaskState) -> Job | None:
        """Returns the job that is to run a waiting task, if that is settled."""
        if self._state.pools:
            return self._state.jobs[task.holder - 1] if task.holder else None
        return self._state.job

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
        if not (started := [job for job in self._state.jobs if job.has_pilot]):
            return Reason(
                "queue", "no job is running" if self._state.pools else "the batch job has not started"
            )
        if not any(job.nodes for job in started):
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
        if (limit := task.spec.limit) is None or task.holder or self._running_copies[limit] < limit.most:
            return None
        doing = "running, or held by jobs" if self._state.pools else "running"
        return Reason(
            "max_running", f"`max_running` is {limit.most:,}, and so many of its copies are {doing}"
        )

    @cached_property
    def _running_copies(self) -> Counter[RunningLimit]:
        copies: Counter[RunningLimit] = Counter()
        for alike in self._census.alike:
            for stage in alike.example.stages:
                for standing, size, _, _ in self._census.groups(stage) if stage.unfinished else ():
                    if standing.limit and (standing.state == RUNNING or standing.holder):
                        copies[standing.limit] += size * alike.size
        return copies

    def _not_ready(self, task: TaskState, job: Job) -> Reason | None:
        """Returns why a waiting task does not ask for a place yet, if it does not."""
        if rest := timing.pause_left(task, self._now, job.number):
            attempt = task.failed_attempts[-1].number
            return Reason("retry_pause", f"attempt {attempt} failed; the next is due in {duration(rest)}")
        match hindrance_of(task, self._now, job.deadline):
            case "outputs":
                return Reason("staging", "its command is over, and its outputs are being staged")
            case "inputs":
                return Reason("staging", "its inputs are being staged")
            case "duration":
                return self._too_late(job, f"its `duration` is {duration(task.spec.duration)}")
            case "checkpoint":
                return self._too_late(job, "the time for its checkpoint signal has come")
        return None

    def _too_late(self, job: Job, why: str) -> Reason:
        left = duration(max(0, (job.deadline or 0) - self._now))
        return Reason(
            "walltime", f"{why}, and {left} of the walltime are left; it has to wait for the next job"
        )

    def _for_a_job(self, task: TaskState) -> Reason:
        """Returns why no job holds a task that is ready to start."""
        shape, pool = task.spec.shape, task.spec.pool
        if (takers := self._takers.get((shape, pool))) is None:
            takers = [each for each in self.occupancies.values() if each.could_run(shape, pool)]
            self._takers[shape, pool] = takers
        of_pool = f" of pool {pool}" if pool else ""
        if not takers:
            return Reason(
                "queue", f"it waits for a job{of_pool or ' that it fits'}; {self._jobs_to_come(pool)}"
            )
        in_time = [each for each in takers if not timing.too_late_for(task, self._now, each.job.deadline)]
        if not in_time:
            return Reason(
                "walltime", f"no running job{of_pool} has enough time left for it; it needs a new job"
            )
        reasons = [(each.job, self._obstacle(each, shape, NodeConstraint())) for each in in_time]
        if roomy := next((job for job, reason in reasons if reason.kind == "turn"), None):
            return Reason(
                "turn", f"there is room in {job_phrases.name(roomy)}, which has not been given it yet"
            )
        job, (kind, message) = reasons[0]
        return Reason(kind, f"no running job{of_pool} has room for it; in {job_phrases.name(job)}, {message}")

    def _jobs_to_come(self, pool: str) -> str:
        """Says how it stands with the jobs that do not take tasks yet, of a pool or of all."""
        jobs = [job for job in self._state.live_jobs if job.may_take(pool) and not (job.ready or job.closing)]
        if jobs:
            return pool_phrases.by_phase(jobs)
        holds = (hold for hold in pool_phrases.holds(self._state) if pool in ("", hold.pool))
        hold = next((hold for hold in holds if hold.kind != "no_work"), None)
        return f"none is submitted: {pool_phrases.hold_in_words(hold)}" if hold else "none is queued"

    def _for_a_place(self, task: TaskState, job: Job) -> Reason:
        """Returns why a task that is ready to start has not been placed in its job."""
        constraint = NodeConstraint()
        if task.spec.colocate or task.spec.exclusive:
            colocation, constraints = self._colocation(job)
            if leader := colocation.awaited_by(task):
                how = "run beside" if colocation.is_beside(task, leader) else "choose its nodes after"
                return Reason("colocation", f"it has to {how} {leader.path}, which has not started")
            constraint = constraints.get(task, constraint)
        if (occupancy := self.occupancies.get(job.number)) is None:
            return Reason("resources", "it waits for free cores or GPUs")
        constraint = as_submitted(task, constraint, occupancy.busy.idle, job.set_aside)
        return self._obstacle(occupancy, task.spec.shape, constraint)

    def _obstacle(self, occupancy: Occupancy, shape: Shape, constraint: NodeConstraint) -> Reason:
        if (reason := self._known.get(key := (occupancy.job.number, shape, constraint))) is None:
            only = sorted((constraint.only or frozenset()) - occupancy.job.lost.keys())
            obstacle = occupancy.busy.why_waits(shape, *constraint)
            reason = self._known[key] = _in_words(obstacle, only, occupancy.config.launch.method)
        return reason

    def _colocation(self, job: Job) -> tuple[Colocation, dict[TaskState, NodeConstraint]]:
        """Brings a `Colocation` to where the job's own is. Returns it, with the constraints that it has given out."""
        if known := self._colocations.get(job.number):
            return known
        colocation, tasks = Colocation(self._state), self._colocated
        starts = [(each, task) for task in tasks if task.job == job.number for each in task.all_attempts]
        for attempt, task in sorted(starts, key=lambda start: start[0].started):
            if attempt.job == job.number:
                colocation.settle(task, attempt.layout)
        waiting = (task for task in tasks if task.state == WAITING and self._job_of(task) is job)
        ready = (task for task in waiting if not (self._not_ready(task, job) or self._at_the_limit(task)))
        occupancy = self.occupancies.get(job.number)
        idle = occupancy.busy.idle if occupancy else None
        constraints = {task: each for task in ready if (each := colocation.constraint_for(task, idle))}
        return self._colocations.setdefault(job.number, (colocation, constraints))

    @cached_property
    def _colocated(self) -> list[TaskState]:
        return sorted(self._census.tasks_where(lambda each: each.is_colocated), key=lambda task: task.index)


def _within(job: Job, reason: Reason) -> Reason:
    """Returns the reason of a task that one of several jobs holds."""
    if job.closing and reason.kind != "staging":
        return Reason("queue", f"{job_phrases.name(job)}, which holds it, is ending; it needs another job")
    return Reason(reason.kind, f"{job_phrases.name(job)} holds it; {reason.message}")


def _in_words(obstacle: Obstacle, only: list[str], launcher: str) -> Reason:
    match obstacle:
        case Shortage() | SpaceShortage() if only:
            return Reason("colocation", f"it is confined to {phrases.nodes(only)}, where {_lack(obstacle)}")
        case Shortage() | SpaceShortage():
            return Reason("resources", _lack(obstacle))
        case Cap(rule="max_multi_node"):
            cap = f"{count(obstacle.most, 'task')} on a node to span several nodes"
            return Reason("launcher_cap", f"it would fit, but the machine's network allows only {cap}")
        case Cap():
            where = "at once" if obstacle.rule == "max_launches" else "on a node"
            cap = f"{count(obstacle.most, 'call')} of {launcher} {where}"
            return Reason("launcher_cap", f"it would fit, but the machine allows only {cap}")
        case Turn(avoids_the_room=True):
            return Reason("turn", "there is room, but only on nodes that it avoids")
        case Turn():
            return Reason("turn", "there is room, but it is being kept for a task ahead in line")


def _lack(shortage: Shortage | SpaceShortage) -> str:
    if isinstance(shortage, SpaceShortage):
        space = "memory" if shortage.space == "memory" else "local scratch"
        needs = f"it needs {shortage.needed_mb:,} MB of {space} per rank"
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
