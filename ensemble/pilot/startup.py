"""Takes a started job to nodes that take tasks: it finds the launcher, and starts its daemon and the workers."""

import asyncio
import os
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ensemble.batch import refusals
from ensemble.batch.base import Allocation, NodeGrant
from ensemble.batch.registry import SYSTEMS
from ensemble.exceptions import Refused
from ensemble.journal.jobs import Job
from ensemble.journal.task_state import TaskState
from ensemble.launching import choice, launchers, nodes, task_launch
from ensemble.model.cause import Cause
from ensemble.model.shape import Shape
from ensemble.pilot import rehearsal, shared_node, survey
from ensemble.pilot.core.events import Event, NodesJoined, Noticed
from ensemble.pilot.subprocesses import Subprocesses
from ensemble.pilot.worker_connections import HEAD, WorkerConnections
from ensemble.pilot.worker_launches import WorkerLaunches
from ensemble.session import snapshot
from ensemble.session.config import Config
from ensemble.session.directory import Session
from ensemble.session.tail import last_lines
from ensemble.text import count, shorten
from ensemble.worker.probe import probe
from launch_methods import mps
from launch_methods.base import BASH, LauncherCall, LaunchMethod, Settings, Site
from launch_methods.registry import METHODS
from resource_configs.own_options import concerned

_JOIN_SECONDS = 300
_STRAGGLER_SECONDS = 60
"""The wait for workers goes on past `_JOIN_SECONDS`, as long as one joins within so many seconds of the last."""
_PAUSE_SECONDS_A_NODE = 50e-6
"""Each look goes over all nodes, and is to leave nearly all of the time to their handshakes."""
_JOBS_CLEARED_UP = 1000
"""Workers end what so many of the latest jobs have left. Tags tell a few thousand jobs apart."""


class Ready(NamedTuple):
    """Holds what start-up has found, and the events that tell the core of it."""

    method: LaunchMethod
    site: Site
    events: list[Event]
    caveat: str | None
    """About the launcher, for the first task that uses it."""
    on_one_node: launchers.Launcher | None = None
    has_found_launcher: bool = True
    """False in a job that has started without a task of several ranks, and did not expect one."""

    own_node: str = ""
    """The one that runs the job's script."""

    def with_launcher(self, config: Config, shape: Shape) -> "Ready":
        """Returns the same with the launcher for a task that has been added. Raises `Refused` if there is none."""
        method, settings, caveat = choice.find(config, [shape])
        site = replace(self.site, settings=settings)
        return self._replace(method=method, site=site, caveat=caveat, has_found_launcher=True)


class StartFailed(Refused):
    """The pilot cannot start, and the end of a log may say why."""

    def __init__(self, what: str, details: str, log: str) -> None:
        self.cause = Cause("pilot", f"the pilot could not start: {what}", details=details, log=log)
        super().__init__(self.cause.full_message)


class Startup:
    """Brings up one job's launcher and workers, and finds out what its nodes offer."""

    def __init__(
        self,
        session: Session,
        job: Job,
        config: Config,
        connections: WorkerConnections,
        subprocesses: Subprocesses,
    ) -> None:
        self._session, self._job, self._config = session, job, config
        self._files = session.job_files(job.directory)
        self._connections, self._subprocesses = connections, subprocesses

    async def run(self, allocation: Allocation, tasks: Collection[TaskState], jobs: Sequence[Job]) -> Ready:
        """Returns once the workers have joined or been left out. `jobs` are the session's.

        Raises `Refused` with the reason if no task can run.
        """
        config, local = self._config, self._config.job.system == "local"
        first_shapes = {task.spec.shape for task in tasks}
        method, settings, warning = await asyncio.to_thread(self._launcher, first_shapes)
        is_put_off = not (config.rehearsal or config.expects_tasks) and launchers.is_put_off(
            config.launch, first_shapes, local
        )
        shapes = {task.spec.shape for task in tasks if task.ended is None}
        needs_gpus = any(rank.gpus for shape in shapes for rank in shape.groups)
        # A script may add tasks with GPUs to a job of the user's own; one that was submitted for it has asked.
        may_need_gpus = needs_gpus or config.keeps_open or (config.adaptive and config.job.minutes is None)
        grants = allocation.nodes if may_need_gpus else survey.without_implied_gpus(allocation.nodes)
        grants, notices = survey.evened(grants, shapes)
        events: list[Event] = [*notices, *survey.missing_gpus(grants, shapes, config)]
        if faulted := ", ".join(f"{node} ({words})" for node, words in allocation.faulted.items()):
            size = count(len(allocation.faulted), "node")
            events.append(Noticed("faulted", f"Left out {size} that had failed: {shorten(faulted, 300)}."))
        if config.job.part and config.topology and all(grant.cores is None for grant in grants.values()):
            seen = nodes.ProbedNode.of(probe())
            own_part = shared_node.own_part(config.job.part, config.topology, settings, seen, os.environ)
            grants, settings = dict.fromkeys(grants, own_part.grant), own_part.settings
            events += own_part.notices
        site = self._site(settings, grants)
        if allocation.preemption:
            site = replace(site, notice_reach="all" if allocation.preemption.signals_all else "first")
        # Under Slurm the workers need no daemon, and go first: they find the nodes that would fail its start.
        workers_first = site.batch_system == "slurm"
        if not workers_first:
            site = await self._start_service(method, site)

        def call_for(names: Sequence[str]) -> LauncherCall | None:
            return launchers.workers_call(method, site, names, self._node_worker(), config.worker_options)

        def stop_naming_gpus(complaint: str) -> bool:
            """Drops `--gres` if srun refuses it. The workers then say which GPUs a step gets unasked."""
            nonlocal site
            if not (site.gres and concerned(complaint, ["--gres"], ["--gres"])):
                return False
            site = replace(site, gres={})
            return True

        groups = launchers.worker_groups(method, site)
        workers = None if local else call_for(groups[0])
        job = self._job.handle
        release = SYSTEMS[job.system].cancel_command(job) if job else []
        ended = [each.number for each in jobs[-_JOBS_CLEARED_UP:] if each.ended is not None]
        await self._connections.open(
            self._files.contact, workers is not None, self._subprocesses.tag, ended, release
        )
        self._subprocesses.start_own_worker(self._files.contact)
        launches = WorkerLaunches(
            self._session, self._connections, self._subprocesses, call_for, stop_naming_gpus
        )
        if workers:
            for group in groups:
                launches.start(group)
        await self._until(lambda: launches.are_settled() and HEAD in self._connections.probes)
        self._connections.stop_admitting()
        self._files.contact.unlink()
        if not self._connections.has(HEAD) or (workers and not any(map(self._connections.has, site.nodes))):
            raise self._failure(
                launches.first_failure or f"no worker reached the pilot in {_JOIN_SECONDS} s", workers
            )
        if workers:
            site, notices = survey.surveyed(site, grants, config, self._connections, launches.complaint)
            events += notices
            if config.expects_tasks or any(task_launch.needs_port(task.spec) for task in tasks):
                site = replace(site, addresses=await survey.addresses(site.nodes, self._connections))
        if workers_first:
            site = await self._start_service(method, site)
        if config.mps and (not workers or "mps" in self._connections.notes):
            events.append(
                Noticed("mps", "NVIDIA's MPS could not be started, so ranks that share a GPU take turns.")
            )
        launcher = launchers.Launcher(method, site.settings)
        left = [task.spec.shape for task in tasks if task.ended is None]
        _, own, rules = await asyncio.to_thread(choice.settled, config, launcher, workers is not None, left)
        if config.rehearsal:
            rules = rules._replace(launch_all=True)  # The cap spares this computer.
        joined = NodesJoined(site.nodes, rules, allocation.script_node)
        return Ready(method, site, [*events, joined], warning, own, not is_put_off, allocation.script_node)

    def _launcher(self, shapes: set[Shape]) -> launchers.Launcher:
        config = self._config
        if config.rehearsal:
            return launchers.Launcher(rehearsal.stand_in(METHODS[config.launch.method]), config.launch)
        return choice.find(config, shapes)

    def _site(self, settings: Settings, grants: Mapping[str, NodeGrant]) -> Site:
        """Returns the job's nodes as the batch system describes them."""
        config = self._config
        topologies = {
            name: nodes.granted(config.topology, grant, None, config.job.smt)
            for name, grant in grants.items()
        }
        gres = {name: grant.gres for name, grant in grants.items() if grant.gres}
        return Site(
            settings,
            topologies,
            str(self._session.shared),
            config.origin,
            config.job.system,
            gres=gres,
            job=self._job.number,
        )

    def _node_worker(self) -> list[str]:
        command = snapshot.command(self._session.code, "worker", str(self._files.contact), "node")
        if not self._config.mps:
            return command
        job = self._files.mark
        start = ["(", *mps.start_lines(job), ") || export ENSEMBLE_WORKER_NOTE=mps", "trap : TERM"]
        return [BASH, "-c", "\n".join([*start, shlex.join(command), *mps.stop_lines(job)])]

    async def _start_service(self, method: LaunchMethod, site: Site) -> Site:
        directory = self._files.directory / "service"
        if (service := method.service(site, self._config.job.system, str(directory))) is None:
            return site
        directory.mkdir()
        self._subprocesses.start(f"{method.name}'s daemon", service.call, directory, daemon=True)
        if not await self._until(Path(service.ready).exists, service.starter):
            raise self._failure(f"{method.name}'s daemon was not ready after {_JOIN_SECONDS} s")
        return method.connected(replace(site, service=str(directory)), Path(service.ready).read_text())

    async def _until(self, condition: Callable[[], bool], call: LauncherCall | None = None) -> bool:
        waited, pause = 0.0, 0.001  # Not by the clock, which goes on while the job is suspended.
        connections = self._connections
        joined, longest = connections.size, max(0.01, len(connections.nodes) * _PAUSE_SECONDS_A_NODE)
        # Not asked again once it holds: `are_settled` might start a launch that nobody would wait for.
        while not (holds := condition()) and waited < _JOIN_SECONDS:
            if ended := self._subprocesses.ended():
                raise self._failure(ended, call)
            pause = min(1.2 * pause, longest)
            await asyncio.sleep(pause)
            waited += pause
            if connections.size > joined:
                joined, waited = connections.size, min(waited, _JOIN_SECONDS - _STRAGGLER_SECONDS)
        return holds

    def _failure(self, what: str, call: LauncherCall | None = None) -> StartFailed:
        """Returns the error, with the end of the log and any option of `call` that this speaks of."""
        log = "\n".join(f"    {line}" for line in dict.fromkeys(last_lines(self._session.log, 6)))
        advice = refusals.advice_for_call(log, call.argv, self._config.job.machine) if call else ""
        return StartFailed(what, log + advice, str(self._session.log))
