"""Checks by arithmetic whether the tasks' declared durations fit the job: a million tasks are not simulated.

The warning rests on bounds that no schedule can beat. The advice rests on a schedule in waves.
"""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cache, partial
from math import ceil, floor, inf
from typing import NamedTuple

from msgspec.structs import replace

from ensemble.model.graph import Graph, members_of
from ensemble.model.shape import Shape
from ensemble.model.task import PipelineSpec, RunningLimit, StageSpec, Sweep
from ensemble.scheduler.rules import Rules
from ensemble.session.config import Config, usable_seconds
from ensemble.text import count, duration
from ensemble.workflow import identity
from ensemble.workflow.compile import Workflow
from ensemble.workflow.sweeps import walks
from resource_configs.topology import Topology

_MOST_NODES = 100_000
_SLACK = 1e-9


class _Kind(NamedTuple):
    seconds: float
    shape: Shape
    divisible: bool
    """Whether it checkpoints, and so can go on in a further job."""


def warnings(workflow: Workflow, config: Config, node: Topology, rules: Rules) -> list[str]:
    job = config.job
    jobs = config.max_allocations
    local = job.system == "local"
    if not job.minutes:
        return []
    usable = usable_seconds(job.minutes, local)
    work = _Work(workflow.pipelines, node, rules, usable)
    seconds, key = _least_in_turn(workflow) if work.kinds else (0, "")
    if seconds > jobs * usable + _SLACK:
        return [
            f"By their `duration` and `{key}`, the tasks take {duration(seconds)} on any number of nodes, which does "
            f"not fit {count(jobs, 'job')} of {job.minutes:,} min. Raise `walltime`"
            + ("." if local else f", or set max_allocations to {ceil(seconds / usable):,} or more.")
        ]
    if not work.kinds or work.least_jobs(job.nodes) <= jobs + _SLACK:
        return []
    size = "this computer" if local else count(job.nodes, "node")
    text = f"By their `duration`, the tasks do not fit {count(jobs, 'job')} of {job.minutes:,} min on {size}"
    text += "." if local else f" (tasks get {duration(usable)} of a job)."
    longer = f"raise `walltime`, or set max_allocations to about {work.jobs(job.nodes, True):,}"
    if local:
        return [f"{text} Ask for more `cpus` or `gpus`, or raise `walltime`."]
    if enough := work.nodes(job.nodes, jobs, capped=True):
        return [f"{text} Set `nodes` to about {enough:,}, or {longer}."]
    if enough := work.nodes(job.nodes, jobs, capped=False):
        lift = "node_local_mpi" if work.could_be_node_local() else "a machine file"
        return [
            f"{text} About {count(enough, 'node')} would do, but only if {lift} lifts the cap of "
            f"{rules.max_launches:,} calls of {config.launch.method} at once. Otherwise {longer}."
        ]
    return [f"{text} More nodes alone would not do: {longer}."]


def _least_in_turn(workflow: Workflow) -> tuple[float, str]:
    """Returns the seconds that `after` or `max_running` make the tasks take at least, and which of the two does."""
    tasks = list(walks.all_models(workflow.pipelines))
    entries: defaultdict[RunningLimit, float] = defaultdict(float)
    for task, copies in tasks:
        if task.limit:
            entries[task.limit] += copies * task.duration / task.limit.most
    chain = 0.0
    if any(task.after for task, _ in tasks):
        chain = max(_graph_of_models(workflow).longest_ways({t.uid: t.duration for t, _ in tasks}).values())
    return max((chain, "after"), (max(entries.values(), default=0), "max_running"))


def _graph_of_models(workflow: Workflow) -> Graph:
    """Returns the order of a workflow in which a sweep is one task: its copies wait for the same, and take as long."""
    stages = [stage for pipeline in workflow.pipelines for stage in pipeline.stages]
    sweeps = [each for stage in stages for each in walks.sweeps_of(stage) if isinstance(each, Sweep)]
    if not sweeps:
        return Graph(workflow.pipelines, workflow.groups)
    sweeps.sort(key=lambda sweep: sweep.numbering)
    firsts = [sweep.numbering[1] for sweep in sweeps]

    def model_of(uid: str) -> str:
        number = identity.number_of(uid)
        at = -1 if number is None else bisect_right(firsts, number) - 1
        is_copy = number is not None and at >= 0 and number - firsts[at] < sweeps[at].size
        return sweeps[at].model.uid if is_copy else uid

    groups = {}
    for name in {each.group for task, _ in walks.all_models(workflow.pipelines) for each in task.after}:
        if (members := tuple(set(map(model_of, members_of(name, workflow.groups))))) != (name,):
            groups[name] = members

    def listed(stage: StageSpec) -> StageSpec:
        return replace(stage, tasks=tuple(task for task, _ in walks.models(stage)))

    return Graph((replace(p, stages=tuple(map(listed, p.stages))) for p in workflow.pipelines), groups)


class _Work:
    """Counts the tasks that declare a duration by kind, and estimates how many jobs or nodes they take."""

    def __init__(
        self, pipelines: Sequence[PipelineSpec], node: Topology, rules: Rules, usable: float
    ) -> None:
        self._rules, self._usable = rules, usable
        self._demand = cache(partial(Shape.nodes_worth, node=node, share_cores=rules.share_cores))
        self._chains: set[tuple[frozenset[tuple[_Kind, int]], ...]] = set()
        self._steps: dict[int, Counter[_Kind]] = defaultdict(Counter)
        """The first stages of all pipelines, the second ones, and so on."""
        self.kinds: Counter[_Kind] = Counter()
        for pipeline in pipelines:
            chain: list[frozenset[tuple[_Kind, int]]] = []
            stages = () if pipeline.services else pipeline.stages
            for stage in stages:
                kinds: Counter[_Kind] = Counter()
                for task, copies in walks.models(stage):
                    if task.duration:
                        kinds[_Kind(task.duration, task.shape, bool(task.recipe.checkpoint_signal))] += copies
                if kinds:
                    self._steps[len(chain)].update(kinds)
                    self.kinds.update(kinds)
                    chain.append(frozenset(kinds.items()))
            self._chains.add(tuple(chain))

    def least_jobs(self, nodes: int) -> float:
        """Returns a lower bound on the number of jobs of this size that the tasks take."""

        @cache
        def at_once(shape: Shape) -> int:
            room = max(1, floor(nodes / self._share(shape) + _SLACK))
            return min(room, self._rules.max_launches or room) if self._is_launched(shape) else room

        def stage_seconds(kinds: Iterable[tuple[_Kind, int]]) -> float:
            return max(ceil(number / at_once(kind.shape)) * kind.seconds for kind, number in kinds)

        seconds = [sum(map(stage_seconds, chain)) for chain in self._chains]
        for resource in range(3):
            held = (
                min(nodes, self._demand(kind.shape)[resource]) * kind.seconds * number
                for kind, number in self.kinds.items()
            )
            seconds.append(sum(held) / nodes)
        # A task starts only if it can end in the same job, so the rest of each job is lost.
        least = max(seconds) / self._usable
        longer: Counter[Shape] = Counter()
        for kind, number in _longest_first(self.kinds):
            if not kind.divisible:
                longer[kind.shape] += number
                least = max(least, longer[kind.shape] / at_once(kind.shape) / (self._usable // kind.seconds))
        return least

    def jobs(self, nodes: int, capped: bool) -> int:
        """Returns how many jobs of this size it takes to run the tasks of each step in waves, the longest first."""
        cap = (capped and self._rules.max_launches) or inf
        jobs, left = 1, self._usable
        for kinds in self._steps.values():
            room, calls = 0.0, 0.0
            for (seconds, shape, _), number in _longest_first(kinds):
                share, launched = self._share(shape), self._is_launched(shape)
                if self._is_wide(shape):
                    share = max(ceil(share - _SLACK), shape.spread)
                share = min(nodes, share)
                beside = int(min(number, room / share + _SLACK, calls if launched else inf))
                if rest := number - beside:
                    each = int(min(nodes / share + _SLACK, cap if launched else inf))
                    waves = ceil(rest / each)
                    in_a_job = self._usable // seconds
                    room, calls = nodes, cap
                    beside = rest - (waves - 1) * each
                    if (later := waves - left // seconds) > 0:
                        more = ceil(later / in_a_job)
                        jobs += more
                        left = self._usable - (later - (more - 1) * in_a_job) * seconds
                    else:
                        left -= waves * seconds
                room = max(0, room - beside * share)
                if launched:
                    calls -= beside
        return jobs

    def nodes(self, least: int, jobs: int, capped: bool) -> int | None:
        """Returns the fewest nodes, from `least` up, on which `jobs` jobs are enough; None if no number is."""
        sizes = range(least, _MOST_NODES + 1)
        found = bisect_left(sizes, True, key=lambda size: self.jobs(size, capped) <= jobs)
        return sizes[found] if found < len(sizes) else None

    def could_be_node_local(self) -> bool:
        launched = {kind.shape for kind in self.kinds if self._is_launched(kind.shape)}
        return not (self._rules.launch_all or any(map(self._is_wide, launched)))

    def _is_wide(self, shape: Shape) -> bool:
        return max(*self._demand(shape), shape.spread) > 1 + _SLACK

    def _is_launched(self, shape: Shape) -> bool:
        return self._rules.launches(shape) and (not self._rules.node_local_mpi or self._is_wide(shape))

    def _share(self, shape: Shape) -> float:
        """Returns the nodes that a task takes among tasks of the same shape."""
        share: float = max(self._demand(shape))
        if self._rules.max_launches_per_node and self._is_launched(shape):
            share = max(share, shape.spread / self._rules.max_launches_per_node)
        if self._rules.max_multi_node and self._is_wide(shape):
            share = max(share, shape.spread / self._rules.max_multi_node)
        return share if self._is_wide(shape) else 1 / floor(1 / share + 2 * _SLACK)


def _longest_first(kinds: Counter[_Kind]) -> list[tuple[_Kind, int]]:
    return sorted(kinds.items(), key=lambda pair: -pair[0].seconds)
