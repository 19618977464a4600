"""Answers the workers that have got a TERM and wait to hear whether it is the notice of a preemption."""

import signal
from collections.abc import Callable, Iterable

from ensemble.pilot.job_watch import JobWatch
from ensemble.pilot.worker_connections import WorkerConnections
from ensemble.worker import protocol


class Notices:
    """Keeps track of the signals that the workers have got. A preemption lets them stay; otherwise they leave."""

    def __init__(
        self,
        connections: WorkerConnections,
        job_watch: JobWatch,
        to_warn: Callable[[], Iterable[tuple[int, Iterable[str]]]],
    ) -> None:
        """`to_warn` gives the tag and the nodes of each open attempt that has a checkpoint signal."""
        self._connections, self._job_watch, self._to_warn = connections, job_watch, to_warn
        self.ending: dict[str, int] = {}
        """The workers that are ending because of a signal, with its number."""
        self.warnings: set[int] = set()
        """The signals that have reached a worker's processes without ending the worker."""
        self._waiting: set[str] = set()
        self._is_job_ending = False
        job_watch.on_preempted = self._on_preempted

    def on_signaled(self, worker: str, news: protocol.Signaled) -> None:
        if news["number"] in protocol.WARNINGS:
            self.warnings.add(news["number"])
        elif not news["waits"]:
            self.ending[worker] = news["number"]
            self._job_watch.ask_now()
        elif not self._job_watch.is_preempted:
            self.ending[worker] = signal.SIGTERM
            self._waiting.add(worker)
            if self._is_job_ending:
                self._dismiss(worker)
            else:
                self._job_watch.after_answer(lambda: self._dismiss(worker))

    def on_job_ending(self) -> None:
        """Dismisses the workers that wait, and those that will: they could not report their tasks' ends."""
        self._is_job_ending = True
        for worker in list(self._waiting):
            self._dismiss(worker)

    def _dismiss(self, worker: str) -> None:
        if worker in self._waiting:
            self._waiting.remove(worker)
            self._connections.send(worker, [protocol.Leave(op="leave")])

    def _on_preempted(self, stop_seconds: float) -> None:
        for worker in self._waiting:
            del self.ending[worker]
        self._waiting.clear()
        tags: dict[str, list[int]] = {worker: [] for worker in self._connections.probes}
        for tag, nodes in self._to_warn():
            for node in tags.keys() & nodes:
                tags[node].append(tag)
        for worker, warn in tags.items():
            self._connections.send(
                worker, [protocol.Preempted(op="preempted", warn=warn, stop_seconds=stop_seconds)]
            )
