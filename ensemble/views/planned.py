"""Defines a plan: what a run would submit, and where each of its tasks would start."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct, structs

from ensemble.journal.node_hours import greatest_cost
from ensemble.journal.pools import JobSize
from ensemble.journal.state import SessionState
from ensemble.journal.task_state import TaskState
from ensemble.launching import task_launch
from ensemble.launching.launchers import Launcher
from ensemble.model.graph import EntryOrder
from ensemble.model.shape import Shape
from ensemble.session.config import Config
from launch_methods.base import LaunchMethod, Site
from launch_methods.launch import Launch, render_launch
from launch_methods.layout import Layout, Slot
from resource_configs.topology import Topology


class Placed(Struct, frozen=True, gc=False):
    """Says where a task starts. A plan has one for each copy of a sweep, and asks few of them for their `task`."""

    state: SessionState
    uid: str
    index: int
    shape: Shape
    layout: Layout
    wave: int
    """Counted from 1. The tasks of a wave run at the same time."""
    pool: str = ""

    @property
    def task(self) -> TaskState:
        return self.state.tasks[self.uid]


class TaskOnNode(NamedTuple):
    """The ranks that one task has on one node."""

    task: TaskState
    first_rank: int
    slots: tuple[Slot, ...]


@dataclass
class Pattern:
    """One way in which a node is filled, with the first node that is filled so."""

    node: str
    wave: int
    tasks: Sequence[TaskOnNode]
    times: int = 0
    last_wave: int = 0


class Use(NamedTuple):
    """What a wave occupies. A core or a GPU counts once, however many ranks share it."""

    nodes: int
    cores: int
    gpus: int


class PlannedEdit(NamedTuple):
    """Holds what an incremental run would do to its session."""

    session: str | None
    """None if it would start the first."""
    reasons: Mapping[str, tuple[str, str]]
    """By uid, the kind and the message of the reason for which a task runs."""
    removed: Sequence[str]
    """The paths of the tasks that have left the workflow."""
    lines: Sequence[str]


class PlannedJob(NamedTuple):
    pool: str
    size: JobSize


@dataclass
class Plan:
    """Holds the job that a run would submit and the waves in which its tasks would start."""

    config: Config
    state: SessionState
    site: Site
    method: LaunchMethod
    has_workers: bool
    variables: Mapping[str, str]
    batch_script: str
    waves: Sequence[Sequence[Placed]]
    patterns: Sequence[Pattern]
    uses: Sequence[Use]
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Where the real run may differ from the plan."""
    on_one_node: Launcher | None = None
    edit: PlannedEdit | None = None
    entry_graph: Sequence[EntryOrder] = ()
    pools: Mapping[str, "Plan"] = field(default_factory=dict)
    """For each pool, its largest job with the tasks that may go to it. The job above is then the first pool's."""
    jobs: Sequence[PlannedJob] = ()
    """Those that a session with pools would submit at its start."""

    @property
    def node(self) -> Topology:
        """Returns the topology of the job's nodes. Before a job starts, all its nodes are taken to be alike."""
        return next(iter(self.site.nodes.values()))

    @property
    def is_local(self) -> bool:
        return self.config.job.system == "local"

    @property
    def node_hours(self) -> float | None:
        """Returns what the job costs if it runs to its walltime; with pools, what the first jobs do."""
        job = self.config.job
        if self.pools:
            return None if self.is_local else sum(greatest_cost(each.size) for each in self.jobs)
        return None if self.is_local or job.minutes is None else job.nodes * job.node_share * job.minutes / 60

    def placed(self) -> list[Placed]:
        """Returns all the placed tasks, in the workflow's order."""
        if not self.pools:
            return sorted((each for wave in self.waves for each in wave), key=lambda each: each.index)
        return [places[0] for places in self.places.values()]

    @cached_property
    def places(self) -> dict[str, list[Placed]]:
        """Returns by uid where a task would be in each pool that it may go to, those with a job at the start first."""
        places: dict[str, list[Placed]] = {uid: [] for uid in self.state.tasks}
        busy = {job.pool for job in self.jobs}
        for name in sorted(self.pools, key=lambda name: name not in busy):
            for each in self.pools[name].placed():
                places[each.uid].append(structs.replace(each, state=self.state, pool=name))
        return {uid: each for uid, each in places.items() if each}

    def job_of(self, placed: Placed) -> "Plan":
        """Returns the plan of the job in which a task is placed."""
        return self.pools.get(placed.pool, self)

    def method_of(self, placed: Placed) -> LaunchMethod:
        own = self.on_one_node and self.on_one_node.method
        return task_launch.route(placed.task, placed.layout, self.method, self.has_workers, own).method

    def launch(self, placed: Placed) -> Launch:
        request = task_launch.request(placed.task, placed.layout, self.site, self.variables)
        method, own = self.method_of(placed), self.on_one_node
        site = replace(self.site, settings=own.settings) if own and method is own.method else self.site
        return render_launch(method, request, site)


def survey(waves: Sequence[Sequence[Placed]], node: Topology) -> tuple[list[Pattern], list[Use]]:
    """Returns the different ways in which nodes are filled, in order of appearance, and what each wave occupies."""
    core_of = {cpu: core.index for core in node.cores for cpu in core.cpus}
    known: dict[frozenset[tuple[tuple[Slot, ...], int]], tuple[Pattern, int, int]] = {}
    uses = []
    for number, wave in enumerate(waves, 1):
        nodes: dict[str, list[tuple[Placed, int, tuple[Slot, ...]]]] = {}
        for placed in wave:
            for name, rank, own in _first_ranks(placed.layout):
                nodes.setdefault(name, []).append((placed, rank, own))
        cores = gpus = 0
        for name, here in nodes.items():
            # No two tasks have the same CPU, so a set loses none of them.
            key = frozenset((own, placed.shape.launched) for placed, _, own in here)
            if key not in known:
                slots = [slot for *_, own in here for slot in own]
                known[key] = (
                    Pattern(name, number, [TaskOnNode(placed.task, rank, own) for placed, rank, own in here]),
                    len({core_of[cpu] for slot in slots for cpu in slot.cpus}),
                    len({gpu for slot in slots for gpu in slot.gpus}),
                )
            pattern, its_cores, its_gpus = known[key]
            pattern.times += 1
            pattern.last_wave = number
            cores += its_cores
            gpus += its_gpus
        uses.append(Use(len(nodes), cores, gpus))
    return [pattern for pattern, _, _ in known.values()], uses


def by_node(placed: Placed) -> Iterator[tuple[str, TaskOnNode]]:
    """Yields each node of a placed task, with the ranks that it has there."""
    return ((name, TaskOnNode(placed.task, rank, slots)) for name, rank, slots in _first_ranks(placed.layout))


def _first_ranks(layout: Layout) -> Iterator[tuple[str, int, tuple[Slot, ...]]]:
    rank = 0
    for name, slots in layout.nodes():
        yield name, rank, slots
        rank += len(slots)


def node_hours(amount: float) -> str:
    return f"{round(amount, 2):,.10g} node-hour{'' if amount == 1 else 's'}"
