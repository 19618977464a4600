"""Chooses the nodes that a job gives back, and keeps tasks off them until the batch system has answered."""

from collections.abc import Container, Iterable

from ensemble.coordinator.core.step_context import StepContext
from ensemble.journal.records import NodesReleased
from ensemble.pilot.core.events import NodesKept, ReleaseNodes
from ensemble.scheduler.queue import Scheduler
from ensemble.text import shorten

_GATHER_SECONDS = 1.0
"""Nodes that become idle within this time go back in one call."""
_FIRST_RETRY_SECONDS = 60
"""Slurm also refuses for a moment, while it is still recording the last change."""


class Shrinking:
    """Holds each idle node that is one too many, and asks for the release of all that it holds, one call at a time.

    A node stays in the scheduler, with its worker, until it is released, since the site may refuse.
    """

    def __init__(self, context: StepContext, scheduler: Scheduler, own_node: str) -> None:
        self._context, self._scheduler, self._own_node = context, scheduler, own_node
        self._positions = {node: position for position, node in enumerate(scheduler.idle.names)}
        self._wanted = self._refusals = 0
        self._is_refused = self._is_gathering = False
        self._to_look_at: set[str] = set()
        self._held: list[str] = []
        """The nodes that are to go in the next call."""
        self._asked: frozenset[str] = frozenset()
        """Those of the call that is under way."""
        self._lost_meanwhile: list[str] = []
        self._released: set[str] = set()

    def step(self, wanted: int, needed: Container[str]) -> None:
        """Holds the nodes that have become idle, unless they are `needed` all the same.

        The job is to keep `wanted` nodes; with 0, all that it has not yet asked to lose.
        """
        wanted = 0 if self._is_refused else wanted
        if wanted != self._wanted:
            self._wanted, self._to_look_at = wanted, set(self._positions)
        surplus = self._surplus() if wanted else -len(self._held)
        while surplus < 0 and self._held:
            self._scheduler.end_hold(self._positions[self._held.pop()])
            surplus += 1
        for node in sorted(self._to_look_at, key=self._positions.__getitem__, reverse=True):
            may_go = surplus > 0 and node != self._own_node and node not in needed
            if may_go and self._scheduler.hold_if_idle(self._positions[node]):
                self._held.append(node)
                surplus -= 1
        self._to_look_at.clear()
        if self._held and not (self._asked or self._is_gathering):
            self._is_gathering = True
            self._context.at(self._context.now + _GATHER_SECONDS, self._ask)

    def on_vacated(self, nodes: Iterable[str]) -> None:
        if self._wanted:
            self._to_look_at.update(nodes)

    def expects_loss(self, node: str) -> bool:
        """Takes the news of a lost worker. Returns whether its node has been given back, or may just have been."""
        if node in self._asked:
            self._lost_meanwhile.append(node)
        elif node in self._held:
            self._held.remove(node)
            self._scheduler.end_hold(self._positions[node])
        return node in self._asked or node in self._released

    def on_released(self) -> list[int]:
        """Records that the nodes are gone. Returns the indices of the queued tasks that no longer fit."""
        nodes = self._end_call()
        self._released.update(nodes)
        self._context.record(NodesReleased(self._context.now, nodes))
        return [index for node in nodes for index in self._scheduler.remove_node(node)]

    def on_kept(self, event: NodesKept) -> list[str]:
        """Goes on with all nodes, and asks again ever later. Returns those whose workers were lost during the call."""
        lost = self._lost_meanwhile
        self._end_call()
        self._is_refused = True
        self._context.at(self._context.now + _FIRST_RETRY_SECONDS * 4**self._refusals, self._try_again)
        self._refusals += 1
        why = shorten(event.why, 300).rstrip(".")
        self._context.notice("shrink", f"A job cannot give back its idle nodes, and keeps them: {why}.")
        return lost

    def _try_again(self) -> None:
        self._is_refused = False

    def _surplus(self) -> int:
        """Returns how many nodes it has too many, besides those that it holds or has asked to lose."""
        left = len(self._positions) - len(self._scheduler.idle.removed)
        return left - len(self._held) - len(self._asked) - self._wanted

    def _ask(self) -> None:
        self._is_gathering = False
        if self._held:
            self._asked, self._held = frozenset(self._held), []
            removed = self._scheduler.idle.removed
            staying = (node for node, at in self._positions.items() if at not in removed)
            kept = frozenset(staying) - self._asked
            self._context.actions.append(ReleaseNodes(self._asked, kept))

    def _end_call(self) -> tuple[str, ...]:
        nodes = tuple(sorted(self._asked, key=self._positions.__getitem__))
        for node in nodes:
            self._scheduler.end_hold(self._positions[node])
        self._asked, self._lost_meanwhile = frozenset(), []
        return nodes
