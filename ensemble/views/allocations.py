"""Rebuilds a session's batch jobs from the journal, and measures the part of their nodes that a task holds.

The session's state knows only the last job.
"""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ensemble.journal import records
from ensemble.model.shape import WHOLE_GPU, RankShape, Shape
from ensemble.scheduler.node import Free, Grain, bits, hardware_of
from ensemble.scheduler.rules import Rules
from ensemble.session.config import Config, closing_seconds
from ensemble.session.directory import Session
from launch_methods.layout import Layout, Slot
from resource_configs.topology import Topology


class Holding(NamedTuple):
    """What one task has of one node. Where tasks share cores or GPUs, it has fractions of them."""

    cores: float
    gpus: float
    exactly: Free


class NodeType:
    """Describes the nodes that have one topology, and measures what tasks hold of such a node."""

    def __init__(self, topology: Topology, share_cores: bool) -> None:
        self.topology, self.hardware = topology, hardware_of(topology)
        self.cores, self.gpus = len(self.hardware.cores), len(topology.gpus)
        self._share_cores = share_cores
        self._core_of = {cpu: bits(core.cpus) for core in self.hardware.cores for cpu in core.cpus}
        self.core_index = {cpu: core.index for core in topology.cores for cpu in core.cpus}
        self._holdings: dict[tuple[Shape, tuple[Slot, ...]], Holding] = {}

    def holding(self, shape: Shape, slots: tuple[Slot, ...]) -> Holding:
        if (known := self._holdings.get((shape, slots))) is None:
            known = self._holdings[shape, slots] = self._measure(shape, slots)
        return known

    def places(self, free: Free, rank: RankShape) -> int:
        """Returns how many such ranks fit into what is free."""
        room = free.room()
        whole = self.hardware.empty.room().places(rank, Grain.CORES)
        return room.places(rank, Grain.THREADS if self._share_cores or not whole else Grain.CORES)

    def _measure(self, shape: Shape, slots: tuple[Slot, ...]) -> Holding:
        shares = dict.fromkeys((gpu.id for gpu in self.hardware.gpus), 0)
        cpus: set[int] = set()
        memory_mb = scratch_mb = 0
        for slot in slots:
            # A task may have been repaired since, and a launcher may have chosen CPUs outside the job's.
            rank = shape.groups[min(slot.group, len(shape.groups) - 1)]
            cpus.update(cpu for cpu in slot.cpus if cpu in self._core_of)
            memory_mb, scratch_mb = memory_mb + rank.memory_mb, scratch_mb + rank.scratch_mb
            for gpu in shares.keys() & slot.gpus:
                shares[gpu] = min(WHOLE_GPU, shares[gpu] + (rank.gpus or WHOLE_GPU))
        masks = {self._core_of[cpu] for cpu in cpus}
        held = bits(cpus) if self._share_cores else sum(masks)
        cores = sum((held & mask).bit_count() / mask.bit_count() for mask in masks)
        exactly = Free(self.hardware, held, tuple(shares.values()), memory_mb, scratch_mb)
        return Holding(cores, sum(shares.values()) / WHOLE_GPU, exactly)


@dataclass(eq=False)
class JobHistory:
    """Holds the times, the rules and the nodes of one batch job whose pilot has started."""

    epoch: int
    submitted: float
    started: float
    """When its pilot started."""
    deadline: float | None
    rules: Rules
    ready: float | None = None
    ended: float | None = None
    nodes: dict[str, NodeType] = field(default_factory=dict)
    """Empty until they are ready, and in a journal that does not describe them."""
    lost: set[str] = field(default_factory=set)

    def live_nodes(self) -> dict[str, NodeType]:
        return {name: kind for name, kind in self.nodes.items() if name not in self.lost}

    def holdings(self, shape: Shape, layout: Layout) -> Iterator[tuple[str, Holding]]:
        """Yields each node of a task's layout that this job has, with what the task holds of it."""
        for run in layout.runs:
            last = holding = None
            for name in run.nodes:
                if (kind := self.nodes.get(name)) is None:
                    continue
                if kind is not last or holding is None:
                    last, holding = kind, kind.holding(shape, run.slots)
                yield name, holding


class Allocations:
    """Collects a session's batch jobs from the journal's records, all at once or as they come."""

    def __init__(self, session: Session, config: Config) -> None:
        self.all: list[JobHistory] = []
        self.submitted = config.created
        """When the latest job was asked for."""
        self.pretended = not config.launch.pin
        self._session, self._config = session, config
        self._latest = config.created

    @property
    def current(self) -> JobHistory | None:
        return self.all[-1] if self.all and self.all[-1].ended is None else None

    def at(self, time: float) -> JobHistory | None:
        """Returns the job that ran a task which started at `time`."""
        for allocation in reversed(self.all):
            if allocation.started <= time:
                return allocation
        return None

    def take(self, news: Iterable[records.Record]) -> None:
        for record in news:
            if isinstance(record, _NOTED):
                self._note(record)
            self._latest = record.time

    def _note(self, record: records.Record) -> None:
        config, current = self._config, self.current
        match record:
            case records.SessionOpened() | records.SessionResumed():
                self.submitted = record.time
            case records.PilotStarted():
                rules = Rules(config.share_cores, max_launches=config.limits.concurrent)
                self.all.append(JobHistory(record.epoch, self.submitted, record.time, record.deadline, rules))
            case records.NodesReady() if current:
                current.ready, current.rules = record.time, record.rules or current.rules
                current.nodes = self._nodes(record, current.rules.share_cores)
            case records.NodeLost() if current:
                current.lost.add(record.node)
            case records.SessionEnded() if current:
                current.ended = self._end(current, record)

    def _nodes(self, record: records.NodesReady, share_cores: bool) -> dict[str, NodeType]:
        hardware = record.hardware
        if not hardware and self._config.topology:
            hardware = ((self._config.topology, tuple(range(len(record.nodes)))),)
        kinds = {topology: NodeType(topology, share_cores) for topology in {each for each, _ in hardware}}
        by_position: dict[int, NodeType] = {}
        for topology, positions in hardware:
            by_position |= dict.fromkeys(positions, kinds[topology])
        return {name: by_position[i] for i, name in enumerate(record.nodes) if i in by_position}

    def _end(self, allocation: JobHistory, record: records.SessionEnded) -> float:
        """Estimates when a job really ended.

        A client closes the journal of a pilot that has died, and may do so days later.
        """
        bounds = [record.time]
        if allocation.deadline:
            bounds.append(allocation.deadline + closing_seconds(allocation.deadline - allocation.started))
        exited = None
        with contextlib.suppress(OSError):
            exited = self._session.epoch(allocation.epoch).exit_file.stat().st_mtime
        if exited:
            bounds.append(exited)
        elif allocation.ready and record.cause and record.cause.kind in ("pilot", "node_lost"):
            bounds.append(self._latest)
        return max(min(bounds), self._latest)


_NOTED = (
    records.SessionOpened,
    records.SessionResumed,
    records.PilotStarted,
    records.NodesReady,
    records.NodeLost,
    records.SessionEnded,
)
