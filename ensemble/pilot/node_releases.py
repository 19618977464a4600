"""Gives some of a running job's nodes back to the batch system."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from ensemble.batch.base import BatchError, BatchSystem
from ensemble.model.job import JobHandle
from ensemble.pilot.attempts import Attempts
from ensemble.pilot.core import events
from ensemble.pilot.startup import Ready

_log = logging.getLogger(__name__)


class NodeReleases:
    """Carries out the core's `ReleaseNodes` in a thread, since the batch system can take a minute to answer."""

    def __init__(
        self,
        system: BatchSystem,
        job: JobHandle | None,
        nodes: Sequence[str],
        ready: Ready,
        attempts: Attempts,
        post: Callable[..., None],
    ) -> None:
        """`nodes` are all that the job was granted, also those without a worker."""
        self._system, self._job, self._nodes, self._ready = system, job, nodes, ready
        self._attempts, self._post = attempts, post

    def release(self, action: events.ReleaseNodes) -> None:
        method, job = self._ready.method, self._job
        if job is None or not self._system.can_shrink:
            self._post(events.NodesKept(f"{self._system.title} cannot shrink it"))
        elif self._ready.site.service or method.consecutive_nodes:
            self._post(events.NodesKept(f"{method.name} needs all the nodes with which the job has begun"))
        else:
            kept = [node for node in self._nodes if node in action.kept or node == self._ready.own_node]
            self._attempts.losses.leaving.update(action.nodes)
            try:
                call = asyncio.get_running_loop().run_in_executor(None, self._system.shrink, job, kept)
            except RuntimeError as error:  # No thread is to be had under the process limit.
                self._keep(action, error)
            else:
                call.add_done_callback(partial(self._on_answer, action))

    def _on_answer(self, action: events.ReleaseNodes, call: "asyncio.Future[Mapping[str, str]]") -> None:
        try:
            variables = call.result()
        except BatchError as error:
            self._keep(action, error)
            return
        _log.info("has given back %s", ", ".join(node for node in self._nodes if node in action.nodes))
        self._attempts.go_on_without(action.nodes, variables)
        self._post(events.NodesGivenBack())

    def _keep(self, action: events.ReleaseNodes, error: Exception) -> None:
        self._attempts.losses.leaving.difference_update(action.nodes)
        self._post(events.NodesKept(str(error)))
