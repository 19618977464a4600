"""Works out what the running tasks hold of the current job, and what is left."""

from collections import Counter
from collections.abc import Collection, Iterable

from ensemble.journal.state import TaskState
from ensemble.model.shape import WHOLE_GPU, Shape
from ensemble.model.states import RUNNING
from ensemble.scheduler.node import Free
from ensemble.views.job_nodes import JobNodes, NodeType


class Occupancy:
    """Holds what is in use and what is free on each live node of a job, at one moment."""

    def __init__(self, allocation: JobNodes, tasks: Iterable[TaskState]) -> None:
        self.allocation, self.nodes = allocation, allocation.live_nodes()
        self.free = {name: kind.hardware.empty for name, kind in self.nodes.items()}
        self.cores = sum(kind.cores for kind in self.nodes.values())
        self.gpus = sum(kind.gpus for kind in self.nodes.values())
        self.cores_held = self.gpus_held = 0.0
        self.launches = 0
        self.launches_on: Counter[str] = Counter()
        self.multi_node_on: Counter[str] = Counter()
        """For each node, the running tasks that have ranks on it and on other nodes."""
        self._kinds = Counter(self.nodes.values())
        self._all_alike: Counter[tuple[NodeType, Free]] = Counter()
        self._uses_launcher: dict[Shape, bool] = {}
        for task in tasks:
            # A task whose outputs are being staged has given its place back.
            if task.state == RUNNING and task.layout and not task.due:
                launched = self.uses_launcher(task.spec.shape)
                self.launches += launched
                multi_node = len(task.layout.counts) > 1
                for name, holding in allocation.holdings(task.spec.shape, task.layout):
                    if name in self.free:
                        self.free[name] = self.free[name].minus(holding.exactly)
                        self.launches_on[name] += launched
                        self.multi_node_on[name] += multi_node
                        self.cores_held += holding.cores
                        self.gpus_held += holding.gpus

    def uses_launcher(self, shape: Shape) -> bool:
        """Returns whether such a task counts against the launcher's caps.

        One that its node's worker starts does not.
        """
        if (known := self._uses_launcher.get(shape)) is None:
            rules = self.allocation.rules
            alone = rules.node_local_mpi and any(
                self._how_many_fit(shape, {(k, k.hardware.empty): 1}) for k in self._kinds
            )
            known = self._uses_launcher[shape] = rules.launch_all or (shape.launched and not alone)
        return known

    def fewest_nodes(self, shape: Shape) -> int:
        """Returns how many nodes such a task takes at least, going by the roomiest kind of node."""

        def on(kind: NodeType) -> int:
            places = (max(1, kind.places(kind.hardware.empty, rank)) for rank in shape.groups)
            return max(-(-rank.count // each) for rank, each in zip(shape.groups, places, strict=True))

        spread = -(-shape.ranks // (shape.ranks_per_node or shape.ranks))
        return max(spread, min(map(on, self._kinds)))

    def has_room_on_one(self, shape: Shape, names: Collection[str]) -> bool:
        """Returns whether the task would fit on a single one of these nodes now."""
        return any(self._how_many_fit(shape, {alike: 1}) for alike in self._alike(names))

    def left(self, names: Collection[str]) -> tuple[float, float]:
        """Returns the cores and the GPUs that are free on these nodes."""
        cores = gpus = 0.0
        for (_, free), nodes in self._alike(names).items():
            masks = free.hardware.masks
            cores += nodes * sum((free.cpus & mask).bit_count() / mask.bit_count() for mask in masks)
            gpus += nodes * sum(free.gpus) / WHOLE_GPU
        return cores, gpus

    def need(self, shape: Shape) -> tuple[float, float]:
        """Returns the cores and the GPUs that such a task takes."""
        width = next(iter(self.nodes.values())).hardware.narrowest
        shared = self.allocation.rules.share_cores
        cores = sum(
            rank.count * (rank.cores or (rank.threads / width if shared else -(-rank.threads // width)))
            for rank in shape.groups
        )
        return min(cores, self.cores), sum(rank.count * rank.gpus for rank in shape.groups) / WHOLE_GPU

    def has_room(self, shape: Shape, names: Collection[str]) -> bool:
        """Returns whether each group of its ranks would fit on these nodes now, if it were the only one."""
        return self._how_many_fit(shape, self._alike(names)) > 0

    def at_once(self, shape: Shape) -> int:
        """Returns how many such tasks fit on the idle job, the launcher's caps aside."""
        return self._how_many_fit(shape, {(kind, kind.hardware.empty): n for kind, n in self._kinds.items()})

    def _alike(self, names: Collection[str]) -> Counter[tuple[NodeType, Free]]:
        """Counts these nodes by their type and by what is free on them.

        Every waiting shape asks about the whole job, which may have 10,000 nodes.
        """
        if len(names) == len(self.nodes) and self._all_alike:
            return self._all_alike
        alike = Counter((self.nodes[name], self.free[name]) for name in names)
        if len(names) == len(self.nodes):
            self._all_alike = alike
        return alike

    def _how_many_fit(self, shape: Shape, nodes: dict[tuple[NodeType, Free], int]) -> int:
        """Returns how many such tasks fit on these nodes, going by the rank group that fits least often."""
        times = []
        for rank in shape.groups:
            places = [(kind.places(free, rank), number) for (kind, free), number in nodes.items()]
            # A task puts at most `ranks_per_node` ranks on a node, but several tasks can share one.
            each = min(shape.ranks_per_node, rank.count) if len(shape.groups) == 1 else 0
            alone = sum(min(fit, each or fit) * number for fit, number in places)
            total = sum(fit * number for fit, number in places)
            times.append(total // rank.count if alone >= rank.count else 0)
        return min(times)
