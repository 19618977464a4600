"""Starts a worker on each node of the job, and goes on without the nodes that refuse."""

import contextlib
import re
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ensemble.batch import hostlist
from ensemble.pilot.subprocesses import Subprocesses
from ensemble.pilot.worker_connections import WorkerConnections
from ensemble.session.directory import Session
from ensemble.text import printable
from launch_methods.base import LauncherCall
from resource_configs.regexes import regex

# Enough to find two bad nodes among 10,000 by halving. An option that all nodes refuse uses it up in seconds.
_MOST_RELAUNCHES = 56
_READ_EVERY_SECONDS = 0.5
_GONE_SECONDS = 10
"""How long a node is waited for whose worker has joined and left: its launch may be ending, or be an earlier one."""
# srun's words for a node where the launch failed, upon which it aborts the step on all others.
_LAUNCH_FAILED = regex(r"launch for \S+ failed on node ([^\s:]+)")
# Its words for nodes where the worker ended at once. The step goes on without those.
_EXITED = regex(r"srun: error: (\S+): tasks? \S+: Exited with")
_ERROR = regex(r"^.*\berror\b.*$", re.IGNORECASE | re.MULTILINE)


class _Launch(NamedTuple):
    title: str
    nodes: Sequence[str]
    number: int


class WorkerLaunches:
    """Makes the launcher calls that start workers.

    One that fails is repeated in parts, since one node can fail it.
    """

    def __init__(
        self,
        session: Session,
        connections: WorkerConnections,
        subprocesses: Subprocesses,
        call_for: Callable[[Sequence[str]], LauncherCall | None],
        adapt: Callable[[str], bool],
    ) -> None:
        """`adapt` gets the launcher's complaint about a call that has failed, and says if `call_for` has changed."""
        self.complaint = ""
        """The first error in the log since the launches began."""
        self.first_failure = ""
        """Which launch has ended first, and how."""
        self._session, self._connections, self._subprocesses = session, connections, subprocesses
        self._call_for, self._adapt = call_for, adapt
        self._outdated = 0
        """The launches up to this number were made before `adapt` changed the call."""
        self._running: list[_Launch] = []
        self._started = 0
        self._relaunches_left = _MOST_RELAUNCHES
        self._launch_failed: set[str] = set()
        self._exited: set[str] = set()
        self._gone_since: dict[str, float] = {}
        self._next_read = time.monotonic() + _READ_EVERY_SECONDS
        # The log goes on from earlier jobs, which may have had the same nodes.
        self._log_start = session.log.stat().st_size

    def start(self, nodes: Sequence[str]) -> None:
        if (call := self._call_for(nodes)) is not None:
            self._started += 1
            title = (
                "the launch of the workers"
                if self._started == 1
                else f"launch {self._started} of the workers"
            )
            self._subprocesses.start(title, call, self._session.shared, may_end=True)
            self._running.append(_Launch(title, nodes, self._started))

    def are_settled(self) -> bool:
        """Repeats what has failed. Returns whether every node has a worker, or is known to get none."""
        ended = {
            launch.title: words
            for launch in self._running
            if (words := self._subprocesses.end_of(launch.title))
        }
        # The log has the last word: a launch can fail on a node whose worker has joined.
        if ended or time.monotonic() > self._next_read or (self._running and self._look_settled()):
            self._read_the_log()
        for launch in [launch for launch in self._running if launch.title in ended]:
            self.first_failure = self.first_failure or ended[launch.title]
            self._running.remove(launch)
            self._repeat(launch)
        return self._look_settled()

    def _look_settled(self) -> bool:
        # A list, so that the waits for all nodes that have lost their workers run at the same time.
        known = [self._is_known(node) for launch in self._running for node in launch.nodes]
        return all(known) and all(map(self._will_last, self._running))

    def _will_last(self, launch: _Launch) -> bool:
        """Returns False for a launch that has no worker, or that is about to end with those that it has."""
        return any(map(self._connections.has, launch.nodes)) and self._launch_failed.isdisjoint(launch.nodes)

    def _is_known(self, node: str) -> bool:
        """Returns whether the node has a worker, or will get none from its launch."""
        if self._connections.has(node) or node in self._exited:
            return True
        if node not in self._connections.probes:
            return False
        now = time.monotonic()
        return now > self._gone_since.setdefault(node, now) + _GONE_SECONDS

    def _read_the_log(self) -> None:
        self._next_read = time.monotonic() + _READ_EVERY_SECONDS
        with contextlib.suppress(OSError), self._session.log.open("rb") as log:
            log.seek(self._log_start)
            text = log.read().decode(errors="replace")
            self.complaint = printable(found[0]) if (found := _ERROR.search(text)) else ""
            self._launch_failed.update(_LAUNCH_FAILED.findall(text))
            for nodes in _EXITED.findall(text):
                self._exited.update(hostlist.expand(nodes))

    def _repeat(self, launch: _Launch) -> None:
        nodes = launch.nodes
        for node in nodes:
            self._connections.expect_again(node)
            self._gone_since.pop(node, None)
        if not self._outdated and self._adapt(self.complaint):
            self._outdated = self._started
        if launch.number <= self._outdated:
            self.start(nodes)
            return
        others = [node for node in nodes if node not in self._launch_failed and node not in self._exited]
        half = len(nodes) // 2
        parts: list[Sequence[str]] = [others] if len(others) < len(nodes) else [nodes[:half], nodes[half:]]
        for part in parts:
            if 0 < len(part) < len(nodes) and self._relaunches_left:
                self._relaunches_left -= 1
                self.start(part)
