"""Works out the part of each node that a job with `exclusive: false` asks for, and refuses one that cannot be had."""

import re
from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

from msgspec.structs import replace

from ensemble.batch.base import BatchSystem
from ensemble.client.job import fit
from ensemble.exceptions import Refused
from ensemble.model.job import JobRequest, NodePart
from ensemble.model.shape import WHOLE_GPU, Shape
from ensemble.scheduler.idle_job import IdleJob
from ensemble.scheduler.rules import Rules
from ensemble.text import count
from ensemble.workflow.resource import ResourceDescription
from resource_configs.schema import Machine
from resource_configs.topology import Topology

WHOLE_NODES = "Remove `exclusive: false` to take whole nodes"
# With one of these, the job would not be the one that the tasks were checked against.
_CONTRADICTIONS = {
    "slurm": {
        r"--exclusive(\s|$)": "exclusive",
        r"--ntasks|--cpus-per|--mincpus|-[nc]": "cpus",
        r"--gpus[= ]|--gpus-per-(task|socket)|-G": "gpus",
        r"--mem(-per-|[= ])": "memory",
    },
    "pbs": {r"(-l\s*)?\S*place=\S*excl": "exclusive"},
    "lsf": {r"-x\b": "exclusive", r"-n[ \d]": "cpus", r"-gpu\b": "gpus"},
    "flux": {
        r"--exclusive|-x\b": "exclusive",
        r"--nslots|--cores-per-slot|-[nc]": "cpus",
        r"--gpus-per-slot|-g": "gpus",
    },
}


def check_site(machine: Machine, system: BatchSystem, queue: str, nodes: int, options: Sequence[str]) -> None:
    """Refuses a job on shared nodes that the machine, the queue or the user's own `options` rule out."""
    shared = () if machine.batch.launch_node else machine.batch.shared_queues
    if shared is not None and not shared:
        raise Refused(f"exclusive: jobs on {machine.name} do not share nodes. {WHOLE_NODES}.")
    if shared and queue not in shared:
        raise Refused(
            f"exclusive: jobs on {machine.name} share nodes only in the queue {' or '.join(shared)}. "
            f"{WHOLE_NODES}, or set `queue` to that."
        )
    if nodes > 1 and not system.shares_several_nodes:
        raise Refused(
            f"exclusive: under {system.title} a job can have part of only one node, and this one needs {nodes}. "
            f"{WHOLE_NODES}, or ask for less and raise `max_jobs`."
        )
    for pattern, key in _CONTRADICTIONS[system.name].items():
        if found := next(
            (option for option in options if re.search(rf"(?:^|\s)(?:{pattern})", option)), None
        ):
            remedy = "Remove one of the two" if key == "exclusive" else f"Remove it, and set `{key}`"
            raise Refused(f"the batch option {found!r} does not go with `exclusive: false`. {remedy}.")


class Offer(NamedTuple):
    """Describes the nodes of which a job is to have a part."""

    whole: Topology
    most: Topology
    """As much of one as the site and the user's own options let a job have."""
    megabytes_per_cpu: int = 0
    """The site's limit; 0 is none."""
    has_named_gpus: bool = False
    """Whether the user's own options ask for the GPUs of `most`."""


@dataclass
class SharedJob:
    """Holds what is known of a job on shared nodes. What its description leaves open is as much as its tasks need."""

    wanted: ResourceDescription
    offer: Offer
    nodes: int
    shapes: Collection[Shape]
    services: Sequence[Shape]
    rules: Rules

    def part(self) -> tuple[Topology, NodePart]:
        """Returns each node as the job is expected to have it, and the request for that."""
        # A task that even whole nodes do not hold is refused later, under its own name.
        self.shapes = [held for shape in self.shapes if (held := self._at_ease(shape))]
        node = self._with_memory(self._with_cores(self._with_gpus(self.offer.most)))
        whole = self.offer.whole
        of_cores = len(node.cores) / len(whole.usable_cores)
        shares = (of_cores, len(node.gpus) / (len(whole.gpus) or 1), node.memory_mb / (whole.memory_mb or 1))
        share = min(1, max(shares if whole.memory_mb else shares[:2]))
        devices = len({gpu.device for gpu in node.gpus})
        part = NodePart(len(node.usable_cpus), len(node.cores), devices, node.memory_mb, share)
        return within(node, part), part

    def _at_ease(self, shape: Shape) -> Shape | None:
        """Returns the shape with a core of its own for each rank if the nodes allow; None if they do not hold it."""
        most = self.offer.most
        groups = tuple(replace(g, cores=g.whole_cores(most.threads_per_core)) for g in shape.groups)
        idle = IdleJob(fit.alike(most, self.nodes), self.rules)
        return next(filter(idle.fits, (replace(shape, groups=groups), shape)), None)

    def _with_gpus(self, node: Topology) -> Topology:
        if self.offer.has_named_gpus:
            return node
        # The tiles of one card are handed out together.
        devices = sorted({gpu.device for gpu in node.gpus})

        def with_devices(number: int) -> Topology:
            return replace(node, gpus=tuple(gpu for gpu in node.gpus if gpu.device in devices[:number]))

        if self.wanted.gpus is None:
            return self._least(with_devices, 0, len(devices))
        each = ceil(self.wanted.gpus / self.nodes)
        return with_devices(len({gpu.device for gpu in node.gpus[:each]}))

    def _with_cores(self, node: Topology) -> Topology:
        near = {core for gpu in node.gpus for core in gpu.cores}
        by_nearness = sorted(node.usable_cores, key=lambda core: core.index not in near)

        def with_cores(number: int) -> Topology:
            cores = sorted(by_nearness[:number], key=lambda core: core.index)
            return replace(node, cores=tuple(cores), reserved=())

        threads, limit = node.threads_per_core, self.offer.megabytes_per_cpu
        if self.wanted.cpus:
            return with_cores(ceil(self.wanted.cpus / self.nodes / threads))
        # Enough for tasks to keep all of its GPUs busy.
        per_gpu = (s.cores(threads, False) * WHOLE_GPU / s.gpus for s in self.shapes if s.gpus)
        least = max(1, ceil(len(node.gpus) * max(per_gpu, default=1)))
        if limit:
            least = max(least, ceil(self._needed_memory(node) / limit / threads))
        return self._least(with_cores, min(least, len(by_nearness)), len(by_nearness))

    def _with_memory(self, node: Topology) -> Topology:
        whole, cpus = self.offer.whole, len(node.usable_cpus)
        limit = self.offer.megabytes_per_cpu * cpus
        if self.wanted.memory and 0 < limit < self._needed_memory(node):
            raise Refused(
                f"memory: the site allows {self.offer.megabytes_per_cpu:,} MB per CPU, which is {limit:,} MB for "
                f"{count(cpus, 'CPU')}. Lower `memory`, or raise `cpus`."
            )
        # A site's own default is often all of the node, which nobody else could then share.
        fair = 0 if self.wanted.memory else whole.memory_mb * len(node.cores) // len(whole.cores)
        size = max(fair, self._needed_memory(node))
        return replace(node, memory_mb=min(size, limit or size, node.memory_mb or size))

    def _needed_memory(self, node: Topology) -> int:
        """Returns the megabytes of each node that the description asks for, or else the tasks."""
        if self.wanted.memory:
            return ceil(self.wanted.memory / self.nodes)
        # No task needs more on one node than it does in all.
        most = sum(s.memory_mb for s in self.services) + max((s.memory_mb for s in self.shapes), default=0)
        if not most:
            return 0
        return self._least(lambda size: replace(node, memory_mb=size), 1, most).memory_mb

    def _least(self, sized: Callable[[int], Topology], least: int, most: int) -> Topology:
        """Returns the smallest such node that holds the services and any one task, or else the largest."""

        def holds(size: int) -> bool:
            idle = IdleJob(fit.alike(sized(size), self.nodes), self.rules)
            return all(map(idle.occupy, self.services)) and all(map(idle.fits, self.shapes))

        return sized(least + bisect_left(range(least, most), True, key=holds))


def within(node: Topology, part: NodePart) -> Topology:
    """Returns the node with only the job's memory, and its share of the disk, which no batch system hands out."""
    scratch_mb = node.scratch_mb and max(1, int(node.scratch_mb * part.share))
    return replace(node, memory_mb=part.memory_mb or node.memory_mb, scratch_mb=scratch_mb)


def size_of(job: JobRequest, nodes: int) -> dict[str, int | None]:
    """Returns the keys of a resource description that ask for so many nodes like this job's."""
    if part := job.part:
        return {
            "nodes": nodes,
            "cpus": nodes * part.cpus,
            "gpus": nodes * part.gpus,
            "memory": nodes * part.memory_mb,
        }
    return {"nodes": nodes, "cpus": None, "gpus": None, "memory": 0}
