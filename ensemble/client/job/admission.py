"""Checks that tasks can run in a given job: before the queue, and for what a script adds later."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ensemble.client.job import command_size, fit
from ensemble.exceptions import Refused
from ensemble.launching.choice import EarlyCheck
from ensemble.model.shape import Shape
from ensemble.model.task import PipelineSpec, StageSpec, TaskSpec
from ensemble.scheduler.idle_job import IdleJob
from ensemble.scheduler.rules import Rules
from ensemble.session.config import usable_seconds
from ensemble.text import duration
from ensemble.workflow import text_size
from ensemble.workflow.references import path_of
from ensemble.workflow.sweeps import walks
from launch_methods.base import LaunchMethod, Site
from resource_configs.errors import suggest
from resource_configs.mistakes import short_repr
from resource_configs.topology import Topology


class Admission(ABC):
    """Refuses tasks that a session could never run."""

    @abstractmethod
    def problem(self, task: TaskSpec, size: int) -> str | None:
        """Returns the cause and the remedy, if the task cannot run. `size` is the bytes of its text."""

    @abstractmethod
    def add_service(self, task: TaskSpec) -> str | None:
        """Keeps a service's place, or returns why there can be no services."""

    def check(self, pipelines: Iterable[PipelineSpec], place: Callable[[str], str] = lambda uid: "") -> None:
        """Raises `Refused` for the first task that cannot run. Services come first, since they keep their places."""
        text_bytes = 0
        for pipeline in sorted(pipelines, key=lambda pipeline: not pipeline.services):
            text_bytes = self.check_stages(pipeline, pipeline.stages, place, text_bytes)

    def check_stages(
        self,
        pipeline: PipelineSpec,
        stages: Iterable[StageSpec],
        place: Callable[[str], str] = lambda uid: "",
        text_bytes: int = 0,
    ) -> int:
        """Checks some stages of a pipeline. Returns the bytes of their tasks, added to `text_bytes`."""
        for stage in stages:
            for task, stored in _to_check(stage):
                size = text_size.of(task)
                text_bytes += size if stored else 0
                problem = self.problem(task, size) or text_size.excess(text_bytes)
                if problem := problem or (pipeline.services and self.add_service(task)) or None:
                    raise Refused(f"{place(task.uid)}{path_of(pipeline, stage, task)}: {problem}")
        return text_bytes


def _to_check(stage: StageSpec) -> Iterator[tuple[TaskSpec, bool]]:
    """Yields the tasks, each with whether its text is stored. A sweep's first copy does for all that are short."""
    for each in walks.sweeps_of(stage):
        if isinstance(each, TaskSpec):
            yield each, True
            continue
        yield each.copy(0), True
        if text_size.of_longest(each, each.model.recipe) >= command_size.LONGEST_WORD:
            yield from ((task, False) for task, _ in walks.Kinds(each, each.model.recipe, by_digits_too=True))


@dataclass
class JobAdmission(Admission):
    """Refuses tasks that could never run in one job: those too large, too long, or impossible for its launcher."""

    site: Site
    method: LaunchMethod
    rules: Rules
    machine: str
    setting: fit.Setting
    minutes: int | None
    launcher_check: EarlyCheck
    shared_node: Topology | None = None
    """For a job that asks for a part of each node, the most that it could have asked for."""
    _problems: dict[Shape, str | None] = field(default_factory=dict)
    _has_services: bool = False

    @cached_property
    def _idle(self) -> IdleJob:
        return IdleJob(self.site.nodes, self.rules)

    def add_service(self, task: TaskSpec) -> None:
        self._idle.occupy(task.shape)
        self._problems.clear()
        self._has_services = True

    def problem(self, task: TaskSpec, size: int) -> str | None:
        return unknown_pool(task.pool, ()) if task.pool else self.obstacle(task, size)

    def obstacle(self, task: TaskSpec, size: int) -> str | None:
        """Does as `problem`, whatever pool the task names."""
        if size >= command_size.LONGEST_WORD and (
            problem := command_size.problem(task, self.launcher_check.sees_the_job)
        ):
            return problem
        warning = task.recipe.checkpoint_before if task.recipe.checkpoint_signal else 0
        for key, seconds in (("duration", task.duration), ("checkpoint_before", warning)):
            if self.minutes and seconds >= usable_seconds(self.minutes, self.setting == "local"):
                return (
                    f"{key}: {duration(seconds)} does not fit a walltime of {self.minutes} min, less the time that "
                    "the pilot needs to close. Raise `walltime`."
                )
        if task.stall_timeout and self.rules.launch_all:
            return (
                f"stall_timeout: nothing can watch a task's CPU use beside {self.method.name}, so a quiet task "
                "would pass for a stalled one. Use `timeout`."
            )
        return self.misfit(task.shape)

    def check_steps(self, shapes: Counter[Shape], most: int, jobs: int = 1) -> None:
        """Refuses tasks that take more launcher calls than the `most` that the site allows each of so many jobs."""
        if not most or shapes.total() < most * jobs:
            return
        idle = IdleJob(self.site.nodes, self.rules)
        counted = {shape for shape in shapes if self.rules.launches(shape) and not idle.is_node_local(shape)}
        if (steps := sum(shapes[shape] for shape in counted)) >= most * jobs:
            raise Refused(
                f"{steps:,} tasks go through {self.method.name}, and {self.machine} "
                f"allows a job {most:,} such calls. Set node_local_mpi or launch_method: flux, or split the "
                "ensemble. If the site has changed the limit, set launch.max_steps in a machine file that extends this."
            )

    def misfit(self, shape: Shape) -> str | None:
        """Returns why a task of this shape cannot be placed or launched, or None if it can."""
        if shape not in self._problems:
            self._problems[shape] = self._misfit(shape)
        return self._problems[shape]

    def _misfit(self, shape: Shape) -> str | None:
        if (layout := self._idle.layout(shape)) is None:
            if self._has_services and IdleJob(self.site.nodes, self.rules).fits(shape):
                more = "`cpus`" if self.setting == "local" else "`cpus` or `nodes`"
                return f"it does not fit beside the services, which keep their cores. Ask for more {more}."
            nodes = self.site.nodes
            if self.shared_node:
                nodes = fit.alike(self.shared_node, len(nodes))
                if IdleJob(nodes, self.rules).fits(shape):
                    return fit.explain_shared(shape, self.site.nodes, self.rules)
            return fit.explain(shape, nodes, self.rules, self.machine, self.setting)
        if problem := self.launcher_check.problem(shape):
            return problem
        return self.method.refusal(layout, self.site) if self.rules.launches(shape) else None


class PoolAdmission(Admission):
    """Refuses tasks that fit neither the pool that they name nor, if they name none, any other."""

    def __init__(self, pools: Mapping[str, JobAdmission], refusals: Mapping[tuple[str, Shape], str]) -> None:
        """`refusals` says why a pool could not be made large enough for a shape."""
        self._pools, self._refusals = pools, refusals

    def add_service(self, task: TaskSpec) -> str:
        return (
            "services run beside all tasks in one job, so they do not go with `pools`, `max_jobs`, `min_nodes`, "
            "`min_walltime`, `shrink` or `max_node_hours`. Remove those, or start it in each task's `pre_launch`."
        )

    def problem(self, task: TaskSpec, size: int) -> str | None:
        if task.pool and task.pool not in self._pools:
            return unknown_pool(task.pool, self._pools.keys() - {""})
        problems = {}
        for name in [task.pool] if task.pool else self._pools:
            if (problem := self._pools[name].obstacle(task, size)) is None:
                return None
            problems[name] = self._refusals.get((name, task.shape), problem)
        if len(problems) > 1:
            return "it fits no pool." + "".join(f"\n  {name}: {why}" for name, why in problems.items())
        [(name, problem)] = problems.items()
        return f"it does not fit the pool '{name}': {problem}" if name else problem

    def pools_for(self, task: TaskSpec) -> list[str]:
        """Returns the names of the pools that the task may go to."""
        allowed = (name for name in self._pools if task.pool in ("", name))
        return [name for name in allowed if self._pools[name].obstacle(task, 0) is None]


def unknown_pool(name: str, known: Collection[str]) -> str:
    """Returns the cause and the remedy, for a task that names a pool which its session lacks."""
    advice = suggest(name, sorted(known)) if known else "Describe it under `pools`, or leave `pool` out."
    return f"pool: there is no pool {short_repr(name)}. {advice}"


def fit_beside(
    services: Sequence[Shape], shapes: Iterable[Shape], node: Topology, rules: Rules, least: int
) -> int:
    """Returns `least` if that many nodes hold the services and any one task; otherwise more, for the services."""
    idle = IdleJob(fit.alike(node, least), rules)
    if all(map(idle.occupy, services)) and all(map(idle.fits, shapes)):
        return least
    return least + sum(fit.fewest_nodes(shape, node, rules) or 0 for shape in services)
