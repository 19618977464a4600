"""From a started job to nodes that take tasks: the launcher, its daemon, and the workers."""

import asyncio
import contextlib
import shlex
import time
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec

from ensemble.batch import launcher, nodes
from ensemble.batch.base import Allocation
from ensemble.batch.registry import SYSTEMS
from ensemble.exceptions import Refused
from ensemble.journal.state import SessionState
from ensemble.pilot import rehearsal
from ensemble.pilot.events import Event, NodesJoined, Noticed
from ensemble.pilot.helpers import Helpers
from ensemble.pilot.hub import HEAD, Hub
from ensemble.scheduler.shape import RankShape, Shape
from ensemble.session import snapshot
from ensemble.session.config import Config
from ensemble.session.directory import Epoch, Session
from ensemble.session.tail import last_lines
from ensemble.text import count, shorten
from launch_methods import mps
from launch_methods.base import BASH, Call, LaunchMethod, Site
from launch_methods.registry import METHODS

_JOIN_SECONDS = 300


class Ready(NamedTuple):
    method: LaunchMethod
    site: Site
    events: list[Event]
    caveat: str | None
    """About the launcher, for the first task that uses it."""
    on_one_node: launcher.Launcher | None = None


class _WorkerLaunch(NamedTuple):
    title: str
    nodes: list[str]
    call: Call


class Startup:
    def __init__(self, session: Session, epoch: Epoch, config: Config, hub: Hub, helpers: Helpers) -> None:
        self._session, self._epoch, self._config = session, epoch, config
        self._hub, self._helpers = hub, helpers

    async def run(self, allocation: Allocation, state: SessionState) -> Ready:
        """Raises `Refused` with the reason if no task can run."""
        config, local = self._config, self._config.job.system == "local"
        method, settings, warning = await asyncio.to_thread(self._launcher, state)
        events: list[Event] = []
        if faulted := ", ".join(f"{node} ({words})" for node, words in allocation.faulted.items()):
            size = count(len(allocation.faulted), "node")
            events.append(Noticed("faulted", f"Left out {size} that had failed: {shorten(faulted, 300)}."))
        topologies = {
            name: nodes.granted(config.topology, grant, None, config.job.smt)
            for name, grant in allocation.nodes.items()
        }
        site = Site(settings, topologies, str(self._session.shared), config.origin, config.job.system)
        site = await self._start_service(method, site)

        workers = [] if local else self._worker_launches(method, site)
        job = self._epoch.job()
        release = SYSTEMS[job.system].cancel_command(job) if job else []
        await self._hub.open(
            self._epoch.contact, bool(workers), self._helpers.mark, self._epoch.number > 1, release
        )
        self._helpers.start_own_worker(self._epoch.contact)
        await self._start_workers(workers)
        self._hub.stop_admitting()
        self._epoch.contact.unlink()
        if not self._hub.has(HEAD) or (workers and not any(map(self._hub.has, topologies))):
            raise self._failure(f"no worker reached the pilot in {_JOIN_SECONDS} s")
        if workers:
            site = self._as_the_workers_see_it(site, allocation, events)
        if config.mps and (not workers or "mps" in self._hub.notes):
            events.append(
                Noticed("mps", "NVIDIA's MPS could not be started, so ranks that share a GPU take turns.")
            )
        rules = nodes.rules(method, config.share_cores, config.limits, has_workers=local or bool(workers))
        rules = (
            rules._replace(launch_all=True) if config.rehearsal else rules
        )  # The cap spares this computer.
        own = None
        if workers:
            shapes = (task.spec.shape for task in state.tasks.values() if task.ended is None)
            own = await asyncio.to_thread(launcher.on_one_node, method, site.settings, shapes)
        rules = rules._replace(node_local_mpi=own is not None)
        return Ready(method, site, [*events, NodesJoined(site.nodes, rules)], warning, own)

    def _launcher(self, state: SessionState) -> launcher.Launcher:
        config = self._config
        if config.rehearsal:
            return launcher.Launcher(rehearsal.stand_in(METHODS[config.launch.method]), config.launch)
        shapes = {task.spec.shape for task in state.tasks.values()}
        local = config.job.system == "local"
        if config.adaptive:
            with contextlib.suppress(Refused):  # It is an error only if a task needs the launcher.
                return launcher.find(config.launch, [*shapes, Shape((RankShape(2),))], local)
        return launcher.find(config.launch, shapes, local)

    def _worker_launches(self, method: LaunchMethod, site: Site) -> list[_WorkerLaunch]:
        """Returns none where workers would hold up tasks."""
        groups, command = launcher.worker_groups(method, site), self._node_worker()
        return [
            _WorkerLaunch(f"the launch of the workers{f' on {group[0]}' * (len(groups) > 1)}", group, call)
            for group in groups
            if (call := launcher.workers_call(method, site, group, command, self._config.worker_options))
        ]

    async def _start_workers(self, launches: list[_WorkerLaunch]) -> None:
        """Waits for the pilot's own worker, and for those of each launch that has not failed."""
        for launch in launches:
            self._helpers.start(launch.title, launch.call, self._session.shared)

        def is_settled(launch: _WorkerLaunch) -> bool:
            return self._helpers.has_ended(launch.title) or all(
                node in self._hub.probes for node in launch.nodes
            )

        titles = [launch.title for launch in launches]
        await self._until(lambda: HEAD in self._hub.probes and all(map(is_settled, launches)), titles)
        if launches and all(map(self._helpers.has_ended, titles)):
            raise self._failure(self._helpers.ended() or "")

    def _node_worker(self) -> list[str]:
        command = snapshot.command(self._session.code, "worker", str(self._epoch.contact), "node")
        if not self._config.mps:
            return command
        job = self._session.name
        start = ["(", *mps.start_lines(job), ") || export ENSEMBLE_WORKER_NOTE=mps", "trap : TERM"]
        return [BASH, "-c", "\n".join([*start, shlex.join(command), *mps.stop_lines(job)])]

    async def _start_service(self, method: LaunchMethod, site: Site) -> Site:
        directory = self._epoch.directory / "service"
        if (service := method.service(site, self._config.job.system, str(directory))) is None:
            return site
        directory.mkdir()
        self._helpers.start(f"{method.name}'s daemon", service.call, directory, daemon=True)
        if not await self._until(Path(service.ready).exists):
            raise self._failure(f"{method.name}'s daemon was not ready after {_JOIN_SECONDS} s")
        return method.connected(replace(site, service=str(directory)), Path(service.ready).read_text())

    def _as_the_workers_see_it(self, site: Site, allocation: Allocation, events: list[Event]) -> Site:
        config = self._config
        if absent := [node for node in site.nodes if not self._hub.has(node)]:
            names = shorten(", ".join(absent), 200)
            events.append(
                Noticed("absent", f"Left out {count(len(absent), 'node')} with no worker: {names}.")
            )
        # Nodes are alike, and so are most of their probes.
        by_text: dict[bytes, nodes.Seen] = {}
        topologies = {}
        for node in filter(self._hub.has, site.nodes):
            if (text := msgspec.json.encode(self._hub.probes[node])) not in by_text:
                by_text[text] = nodes.Seen.of(self._hub.probes[node])
            topologies[node] = nodes.granted(
                config.topology, allocation.nodes[node], by_text[text], config.job.smt
            )
        vendor = next((seen.vendor for seen in by_text.values() if seen.vendor), "")
        variable = site.settings.gpu_variable or nodes.GPU_VARIABLES.get(vendor)
        settings = msgspec.structs.replace(site.settings, gpu_variable=variable)
        return replace(site, settings=settings, nodes=topologies, left_out=absent)

    async def _until(self, condition: Callable[[], bool], may_end: Collection[str] = ()) -> bool:
        deadline, pause = time.monotonic() + _JOIN_SECONDS, 0.001
        while not condition() and time.monotonic() < deadline:
            if ended := self._helpers.ended(but=may_end):
                raise self._failure(ended)
            await asyncio.sleep(pause := min(1.2 * pause, 0.01))
        return condition()

    def _failure(self, what: str) -> Refused:
        log = "".join(f"\n    {line}" for line in last_lines(self._session.log, 6))
        return Refused(f"{what}. The end of {self._session.log}:{log}")
