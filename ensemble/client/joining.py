"""Adds the batch job that this process is part of to a session, and runs a pilot in it."""

import contextlib
import dataclasses
import threading

from msgspec.structs import replace

from ensemble.batch.base import BatchError
from ensemble.batch.registry import SYSTEMS
from ensemble.client import resume
from ensemble.client.follow import Signals
from ensemble.client.job import target
from ensemble.client.python import runner
from ensemble.client.session_client import AnotherClient, SessionClient, cannot_write
from ensemble.exceptions import Refused
from ensemble.journal.jobs import Job
from ensemble.journal.pools import JobSettings, Pool, Pools
from ensemble.journal.queries import has_work
from ensemble.journal.records import SessionResumed
from ensemble.model.cause import Cause
from ensemble.session import liveness, relocation, snapshot, submission
from ensemble.session.job_signs import JobSigns
from ensemble.session.messages import Join
from ensemble.views import phrases
from resource_configs.errors import suggest

_FOR_WANT_OF_A_JOB = ("walltime", "preempted", "node_lost", "pilot")
"""A session that has ended for any other cause was meant to, and a job that has waited in the queue leaves it so."""
_LOOK_SECONDS = 0.5
_ONE_JOB = {"max_jobs": 1, "min_nodes": None, "min_walltime": None, "shrink": False, "max_node_hours": None}


class Joining:
    """Joins one job to one session. All that can be refused is refused when it is made."""

    def __init__(self, client: SessionClient, pool: str) -> None:
        self._client, self._pool = client, pool
        self._session, self._state, self._host = client.session, client.state, client.session.host
        self._config = config = client.session.config()
        self._request = resume.stored_request(client.session)
        self.warnings: list[str] = []
        if config.job.system == "local":
            raise Refused(
                f"{self._session.name} runs on one computer, and no batch job can join it. Start it with the "
                "cluster as its `resource`."
            )
        if any(pipeline.spec.services for pipeline in self._state.pipelines.values()):
            raise Refused(
                f"{self._session.name} has services, which run in one job, so no other can join it."
            )
        if not (system := SYSTEMS[config.job.system]).current_job():
            raise Refused(
                f"this is not inside a {system.title} job. Put `ensemble join {phrases.handle(self._session)}` "
                "into a batch script, or run it in an interactive job."
            )
        self._settings = self._settings_of_this_job()
        self.nodes = self._settings.job.nodes

    def start(self, stop: threading.Event) -> Job | None:
        """Has the job recorded, and starts its pilot. Returns None if the session has ended, and stays so."""
        client = self._client
        try:
            while (job := self._enter(stop)) is None and client.has_a_job():
                pass
            if job:
                origin, session = self._config.origin, self._session.for_job(job)
                handle = submission.start(session, job.number, self._settings.job, origin, attached=True)
                JobSigns(session, job).leave(handle)
        except OSError as error:
            raise cannot_write(self._session, error) from None
        return job

    def await_the_end(self, job: Job, signals: Signals) -> Cause | None:
        """Waits for the pilot, and returns why its job has ended early, if it has. A signal ends only this job."""
        client, statuses = self._client, self._client.monitor.statuses
        while True:
            client.read()
            statuses.poll(job)
            if statuses.of(job).has_ended:
                break
            if (signals.stop.is_set() or signals.terminated) and (handle := statuses.handle_of(job)):
                signals.stop.clear()
                signals.terminated = False
                with contextlib.suppress(BatchError):
                    self._host.systems[handle.system].cancel(handle)
            self._host.sleep(_LOOK_SECONDS)
        client.journal.read_all()
        if job.started is None and job.closing and not job.closing.cause:
            return None  # The other jobs have finished the work first, so nothing was cut short.
        if job.ended is None and (status := statuses.of(job).status):
            known = job.with_handle(statuses.handle_of(job))
            return liveness.post_mortem(self._session.for_job(job), known, status)
        return job.cause

    def _enter(self, stop: threading.Event) -> Job | None:
        """Returns the job as the session has recorded it, or None if the session has ended or has changed hands."""
        client, state, process = self._client, self._state, self._host.this_process()
        if client.has_a_job():
            message = Join(self._settings, process, state.pools or self._pools_for_one_job(), self._pool)
            answer = client.request(message, stop)
            if answer.job:
                return state.jobs[answer.job - 1]
        with contextlib.suppress(AnotherClient):
            client.await_the_end(stop)
            if state.cause and state.cause.kind in _FOR_WANT_OF_A_JOB:
                return self._resume(Join(self._settings, process, Pools(()), self._pool))
        return None

    def _resume(self, message: Join) -> Job | None:
        """Takes an ended session up with this job alone. It submits no other, since nobody has asked for that."""
        client, session, config = self._client, self._session, self._config
        records = [SessionResumed(self._host.time())]
        trial = resume.trial_state(session, records, client.journal)
        if not has_work(trial, config.on_failure):
            return None
        resume.check_needs_no_script(session, trial, config.on_failure)
        relocation.follow_move(session, trial)

        def prepare() -> None:
            self._host.disk.remove(session.client_heartbeat)
            snapshot.write(session.code)
            runner.renew(session)

        number = len(self._state.jobs) + 1
        client.resume(records, config, prepare, joining=message)
        return self._state.jobs[number - 1]

    def _settings_of_this_job(self) -> JobSettings:
        described = self._request.resource.by_pool()
        if self._pool and self._pool not in described:
            names = list(filter(None, described))
            remedy = suggest(self._pool, names) if names else "It has none; leave the option out."
            raise Refused(f"--pool: {self._session.name} has no pool '{self._pool}'. {remedy}")
        wanted = described.get(self._pool) or next(iter(described.values()))
        own = {"new_job": False, "nodes": None, "cpus": None, "gpus": None, "memory": 0}
        request = dataclasses.replace(self._request, resource=wanted.model_copy(update=_ONE_JOB | own))
        job_plan = target.resolve(request)
        self.warnings += job_plan.warnings
        known = [pool.settings for pool in self._state.pools.pools] if self._state.pools else []
        needs_mps = self._config.mps or any(each.mps for each in known)
        return replace(job_plan.config.job_settings, mps=needs_mps)

    def _pools_for_one_job(self) -> Pools:
        """Returns the pools that let a session without any go on as it would have, beside the jobs that join."""
        config, state = self._config, self._state
        if config.job.minutes is None:  # It runs in a job of the user's own too.
            return Pools(())
        if config.sizing:
            node, rules, least = config.sizing.node, config.sizing.rules, config.sizing.least_nodes
        else:
            left = dataclasses.replace(
                self._request.workflow, pipelines=resume.work_left(state, config.on_failure)
            )
            wanted = self._request.resource.model_copy(update={"new_job": True})
            job_plan = resume.resolve_again(
                config, dataclasses.replace(self._request, workflow=left, resource=wanted)
            )
            node, rules, least = next(iter(job_plan.nodes.values())), job_plan.rules, config.job.nodes
        allowed = max(1, config.max_allocations - state.allocations + len(state.live_jobs))
        pool = Pool("", config.job_settings, node, rules, least)
        return Pools((pool,), allowed, idle_seconds=config.idle_seconds, counts_every_job=True)
