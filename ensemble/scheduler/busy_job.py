"""Rebuilds what is free in a running job from the places of its tasks, and says why a task waits."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from ensemble.model.shape import Shape
from ensemble.scheduler.holding import held_by
from ensemble.scheduler.idle_job import IdleJob
from ensemble.scheduler.node import Free
from ensemble.scheduler.obstacles import Cap, Obstacle, Turn, shortage
from ensemble.scheduler.pool import NodePart
from ensemble.scheduler.rules import Rules
from ensemble.scheduler.search import Search
from ensemble.scheduler.waiting import unranked
from ensemble.scheduler.zone import Zone
from launch_methods.layout import Layout

Places = Sequence[tuple[Shape, Sequence[Layout]]]
"""Each shape, with the layouts of the tasks that have it."""


class BusyJob:
    """Holds a job's nodes at one moment, with the places that the pilot's `Scheduler` has given out."""

    def __init__(self, idle: IdleJob, services: Places, running: Places) -> None:
        """It occupies the places of the services in `idle`, where none may have been occupied yet."""
        self.idle = idle
        self._pool = idle.new_pool()
        for node in idle.removed:
            self._pool.remove(node)
        lasting, lasting_launches = self._parts(services, may_be_node_local=False)
        idle.occupy_parts(lasting, lasting_launches)
        self._pool.take_all(lasting)
        parts, launches = self._parts(running, idle.rules.node_local_mpi)
        self._pool.take_all(parts)
        self._launches = lasting_launches + launches

    def free(self) -> list[Free]:
        """Returns what is free on each node that has not been removed."""
        return self._pool.all_free()

    def why_waits(
        self, shape: Shape, only: frozenset[str] | None = None, avoid: Collection[str] = ()
    ) -> Obstacle:
        """Returns what keeps a task that was submitted with these arguments from starting now.

        It searches as the scheduler does, without the launcher's caps at first, and then with one more each time.
        """
        shape, zone, bounds = self.idle.line_for(shape, only, avoid)
        shape, rules = unranked(shape), self.idle.rules
        uncapped = rules._replace(max_launches_per_node=0, max_multi_node=0)
        if not self._has_room(shape, bounds, uncapped):
            return shortage(shape, self.idle.needs(shape), self._pool.all_free(bounds))
        if rules.launches(shape) and 0 < rules.max_launches <= self._launches:
            return Cap("max_launches", rules.max_launches)
        if (most := rules.max_launches_per_node) and not self._has_room(
            shape, bounds, uncapped._replace(max_launches_per_node=most)
        ):
            return Cap("max_launches_per_node", most)
        if rules.max_multi_node and not self._has_room(shape, bounds, rules):
            return Cap("max_multi_node", rules.max_multi_node)
        return Turn(avoids_the_room=zone != bounds and not self._has_room(shape, zone, rules))

    def _has_room(self, shape: Shape, zone: Zone | None, rules: Rules) -> bool:
        """Returns whether a search under these rules finds a place now, drained nodes included."""
        fit = self.idle.fit(shape, zone)
        return fit is not None and any(
            Search(self._pool, rules, shape, zone, terms, use_reserved=True).run()
            for terms in self.idle.terms_to_try(fit)
        )

    def _parts(self, places: Places, may_be_node_local: bool) -> tuple[dict[int, list[NodePart]], int]:
        """Returns what these tasks hold of each node, and how many of them have been launched."""
        rules, hardware = self.idle.rules, self.idle.hardware
        index = {name: node for node, name in enumerate(self.idle.names)}
        parts: defaultdict[int, list[NodePart]] = defaultdict(list)
        launches = 0
        # `status` waits for this, with tens of thousands of tasks. Most of them hold like parts of like nodes.
        for shape, layouts in places:
            known: dict[tuple[object, ...], NodePart] = {}
            shape_is_launched = shape.launched
            for layout in layouts:
                runs = layout.runs
                multi_node = len(runs) != 1 or len(runs[0].nodes) > 1
                launched = rules.launch_all or (shape_is_launched and (multi_node or not may_be_node_local))
                launches += launched
                for run in runs:
                    for name in run.nodes:
                        if (node := index.get(name)) is None:
                            continue
                        if (part := known.get(key := (run.slots, hardware[node], multi_node))) is None:
                            held = held_by(shape, run.slots, hardware[node], rules.share_cores)
                            part = known[key] = NodePart(held, launched, multi_node)
                        parts[node].append(part)
        return parts, launches
