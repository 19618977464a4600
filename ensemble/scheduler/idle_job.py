"""Works out how tasks would lie on a job in which nothing runs but its services."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ensemble.model.shape import WHOLE_GPU, Shape
from ensemble.scheduler.node import Grain, Hardware, hardware_of
from ensemble.scheduler.obstacles import Amount
from ensemble.scheduler.pool import NodePart, NodePool, Placement
from ensemble.scheduler.rules import Rules
from ensemble.scheduler.search import Search, Terms
from ensemble.scheduler.waiting import unranked
from ensemble.scheduler.zone import Zone, Zones
from launch_methods.layout import Layout
from resource_configs.topology import Topology

_LAYOUTS_A_NODE = 512
"""More than a node has places for one shape."""


class Fit(NamedTuple):
    """Describes how a shape lies on the idle job."""

    terms: Terms
    placement: Placement


class IdleJob:
    """Says whether a task can ever run in a job, and on which terms.

    It holds the job's nodes, without those that have been removed and the places that are occupied for good.
    """

    def __init__(self, nodes: Mapping[str, Topology], rules: Rules) -> None:
        self.rules = rules
        self.names = list(nodes)
        self.hardware = _hardware(nodes)
        self.removed: set[int] = set()
        self.lasting_launches = 0
        """Those of the places that are occupied for good."""
        self._pool = self.new_pool()
        self._zones = Zones(self.names)
        self._fits: dict[tuple[Shape, Zone | None], Fit | None] = {}
        self._layouts: dict[Layout, Layout] = {}

    def occupy(self, shape: Shape) -> Placement | None:
        """Takes a place for good, and its launch. Returns None if there is no place."""
        if (fit := self.fit(unranked(shape), None)) is None:
            return None
        self._pool.take(fit.placement)
        self.lasting_launches += fit.placement.launched
        self._fits.clear()
        return fit.placement

    def occupy_parts(self, parts: Mapping[int, Sequence[NodePart]], launches: int) -> None:
        """Takes for good what `occupy` has given out in another process."""
        self._pool.take_all(parts)
        self.lasting_launches += launches
        self._fits.clear()

    def remove_node(self, name: str) -> int:
        """Removes a node, and returns its index."""
        node = self.names.index(name)
        self.removed.add(node)
        self._pool.remove(node)
        self._fits = {
            (shape, zone): fit for (shape, zone), fit in self._fits.items() if zone and node not in zone
        }
        return node

    def has_gpus(self, node: int) -> bool:
        """Returns whether the node has a whole GPU that is not occupied for good."""
        return bool(self._pool.room(node).gpus)

    def new_pool(self) -> NodePool:
        """Returns a pool of all the job's nodes with nothing taken, the removed ones included."""
        return NodePool(self.hardware, self.rules)

    def layout(self, shape: Shape) -> Layout | None:
        """Returns where the task would run if it had the job to itself; None if it can never run."""
        fit = self.fit(unranked(shape), None)
        return fit.placement.layout if fit else None

    def fits(self, shape: Shape, only: frozenset[str] | None = None) -> bool:
        """Returns whether the shape could run on the idle job, or on the nodes in `only`.

        Names in `only` that are not the job's, or no longer, count for nothing.
        """
        if only is None and self._fits.get((shape, None)):
            return True
        return self.fit(unranked(shape), self._zones.of(only)) is not None

    def is_node_local(self, shape: Shape, zone: Zone | None = None) -> bool:
        """Returns whether the task is kept to one node, and so spared the launcher."""
        fit = self.fit(unranked(shape), zone) if self.rules.node_local_mpi and shape.launched else None
        return fit is not None and len(fit.placement.held) == 1

    def needs(self, shape: Shape) -> Amount:
        """Returns the cores and the GPUs that such a task takes on the idle job, or would need if it does not fit."""
        if (fit := self.fit(unranked(shape), None)) is None:
            return Amount(
                shape.cores(self.hardware[0].narrowest, self.rules.share_cores), shape.gpus / WHOLE_GPU
            )
        return Amount(sum(held.cores for _, held in fit.placement.held), shape.gpus / WHOLE_GPU)

    def uses_launcher(self, shape: Shape) -> bool:
        """Returns whether such a task counts against the launcher's caps."""
        return self.rules.launches(self.line_for(shape, None, ())[0])

    def at_once(self, shape: Shape) -> int:
        """Returns the most such tasks that the idle job and the launcher's caps allow at one time, by sums."""
        if (fit := self.fit(unranked(shape), None)) is None:
            return 0
        rules = self.rules
        grain = Grain.THREADS if rules.share_cores else fit.terms.grain
        most = [self._pool.places(rank, grain) // rank.count for rank in shape.groups]
        if self.uses_launcher(shape):
            nodes, spread = len(self.names) - len(self.removed), len(fit.placement.held)
            on_a_node = rules.max_launches_per_node, rules.max_multi_node if spread > 1 else 0
            most += filter(None, (rules.max_launches, *(cap * nodes // spread for cap in on_a_node)))
        return min(most)

    def line_for(
        self, shape: Shape, only: frozenset[str] | None, avoid: Collection[str]
    ) -> tuple[Shape, Zone | None, Zone | None]:
        """Returns the shape as which a task waits, the zone in which it looks for room, and the one it must keep to."""
        zone = bounds = None if only is None else self._zones.of(only)
        if self.rules.node_local_mpi and self.is_node_local(shape, zone):
            shape = replace(shape, on_one_node=True)
        if avoid and self.fit(unranked(shape), outside := self._zones.of(only, avoid)):
            zone = outside
        return shape, zone, bounds

    def known_fit(self, shape: Shape, zone: Zone | None) -> Fit:
        """Returns the fit of a task that has been found to fit."""
        fit = self._fits.get((shape, zone)) or self.fit(shape, zone)
        assert fit is not None, "only tasks that fit are submitted"
        return fit

    def fit(self, shape: Shape, zone: Zone | None) -> Fit | None:
        """Returns how the shape lies on the idle job, on the strictest terms that it can; None if it cannot."""
        if 0 < self.rules.max_launches <= self.lasting_launches and self.rules.launches(shape):
            return None
        key = shape, zone
        if key not in self._fits:
            self._fits[key] = None
            # Ranks of one task share a core only if the task cannot fit otherwise.
            exactness = (True, False) if shape.ranks_per_node else (False,)
            for terms in (Terms(grain, exact) for exact in exactness for grain in Grain):
                if placement := self.search(self._pool, shape, zone, terms, use_reserved=True):
                    self._fits[key] = Fit(terms, placement)
                    break
        return self._fits[key]

    def search(
        self, pool: NodePool, shape: Shape, zone: Zone | None, terms: Terms, use_reserved: bool
    ) -> Placement | None:
        """Returns a place for the shape in a pool of this job's nodes, without taking it."""
        carved = Search(pool, self.rules, shape, zone, terms, use_reserved).run()
        if not carved:
            return None
        layout = self.shared(
            Layout.from_nodes([(self.names[node], carving.slots) for node, carving in carved])
        )
        held = tuple([(node, carving.held) for node, carving in carved])
        ideal = self._fits.get((shape, None))
        is_compact = len(held) <= (len(ideal.placement.held) if ideal else 1)
        return Placement(layout, held, self.rules.launches(shape), shape if is_compact else None)

    def shared(self, layout: Layout) -> Layout:
        """Returns one object for equal layouts, since finished tasks keep theirs."""
        if len(self._layouts) > _LAYOUTS_A_NODE * len(self.names):
            self._layouts.clear()
        return self._layouts.setdefault(layout, layout)

    def terms_to_try(self, fit: Fit) -> tuple[Terms, ...]:
        """Returns the terms on which such a task is placed while others run, the best first."""
        if fit.terms.grain is Grain.CORES and self.rules.share_cores:
            return fit.terms, fit.terms._replace(grain=Grain.THREADS)
        return (fit.terms,)


def _hardware(nodes: Mapping[str, Topology]) -> list[Hardware]:
    # Thousands of nodes usually share one topology object, which is slow to hash.
    distinct = {id(topology): topology for topology in nodes.values()}
    by_identity = {identity: hardware_of(topology) for identity, topology in distinct.items()}
    return [by_identity[id(topology)] for topology in nodes.values()]
