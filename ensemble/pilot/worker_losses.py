"""Tells the core what the loss of workers means: the loss of their nodes, or the end of the job."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path

from ensemble.model.cause import Cause
from ensemble.pilot import signals
from ensemble.pilot.core import events
from ensemble.pilot.job_watch import JobWatch
from ensemble.pilot.notices import Notices
from ensemble.pilot.worker_connections import HEAD, WorkerConnections
from ensemble.worker import protocol

_GATHER_SECONDS = 0.05
_log = logging.getLogger(__name__)


class WorkerLosses:
    """Gathers the workers that are lost at about one time, and reports them once it is known if the job is ending."""

    def __init__(
        self,
        connections: WorkerConnections,
        job_watch: JobWatch,
        notices: Notices,
        log: Path,
        post: Callable[..., None],
        on_reported: Callable[[set[str]], None],
    ) -> None:
        self._connections, self._job_watch, self._notices = connections, job_watch, notices
        self._log_file, self._post, self._on_reported = log, post, on_reported
        self.reported: set[str] = set()
        """The lost workers of which the core has been told."""
        self.leaving: set[str] = set()
        """The nodes that the job is giving back, or has. The end of their workers is no news for the log."""
        self.has_begun = False
        """Whether start-up has succeeded. Until then it is no loss that no node has a worker."""
        self._new: set[str] = set()

    def add(self, worker: str) -> None:
        if worker not in self.leaving:
            _log.warning("lost the worker on %s", worker or "this host")
        # Thousands can go at once, and each report of losses goes through all attempts.
        if not self._new:
            asyncio.get_running_loop().call_later(_GATHER_SECONDS, self._gather)
        self._new.add(worker)

    def _gather(self) -> None:
        workers, self._new = self._new, set()
        self._job_watch.hold(self._report, workers)

    def _report(self, workers: set[str]) -> None:
        self.reported |= workers
        if cause := self._reason_to_stop(workers):
            self._post(events.StopRequested(cause))
        else:
            self._post(*map(events.NodeLost, sorted(workers)))
        self._on_reported(workers)

    def _reason_to_stop(self, workers: set[str]) -> Cause | None:
        connections, signaled = self._connections, self._notices.ending
        working = (node for node in connections.probes if node != HEAD and node not in signaled)
        has_lost_all = self.has_begun and not any(map(connections.has, working))
        if not (HEAD in workers or has_lost_all):
            return None
        patience = connections.beat_seconds * (protocol.BEATS_TO_LOSE_THE_PILOT - 1)
        if self._job_watch.has_just_stood_still(patience):
            return signals.PILOT_GIVEN_UP
        if HEAD in workers:
            return Cause("pilot", f"the pilot's own worker died or stopped answering; see {self._log_file}")
        # So that the tasks are cut off, and a further job takes them up, rather than fail for lack of room.
        what = "a signal has ended the workers of all nodes" if signaled else "all nodes of the job were lost"
        return Cause("node_lost", f"{what}; see {self._log_file}")
