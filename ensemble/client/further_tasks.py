"""Adds tasks to a session in whatever state it is, for `ensemble submit`.

A session that has a job gets a request. For one that has ended, the tasks and a new job go into one commit. Whoever
loses a race has changed nothing, and starts again from the state that the winner has left.
"""

import contextlib
import dataclasses
import os
import re
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from ensemble import paths
from ensemble.client import provenance, resume
from ensemble.client.command_request import source_of
from ensemble.client.inputs.recording import Recorder
from ensemble.client.job import pitfalls, target
from ensemble.client.job.admission import Admission
from ensemble.client.job.fit import Setting
from ensemble.client.job.target import JobPlan, RunRequest
from ensemble.client.session_client import AnotherClient, SessionClient, cannot_write
from ensemble.exceptions import Refused
from ensemble.journal.queries import has_work
from ensemble.journal.records import Record, SessionResumed
from ensemble.journal.state import SessionState
from ensemble.journal.task_state import PipelineState
from ensemble.launching.choice import EarlyCheck
from ensemble.model.task import Dependency, PipelineSpec, StageSpec
from ensemble.session import liveness, relocation, snapshot, work_requests
from ensemble.session.messages import Submit
from ensemble.session.ownership import SessionJournal
from ensemble.views import phrases
from ensemble.views.job_nodes import JobNodes
from ensemble.worker import process_tags
from ensemble.workflow.commands import Commands
from ensemble.workflow.compile import Workflow
from ensemble.workflow.groups import GroupTable
from ensemble.workflow.task_index import find_tasks
from launch_methods import environment, rank_variables
from launch_methods.base import Site
from launch_methods.registry import METHODS

_OWN_SESSION = rank_variables.NAMES["session_directory"][0]


class Added(NamedTuple):
    pipeline: PipelineState
    has_new_job: bool
    warnings: Sequence[str]


class FurtherTasks:
    """Takes one submission to one session."""

    def __init__(
        self, client: SessionClient, commands: Commands, after: Sequence[str], stop: threading.Event
    ) -> None:
        self._client, self._session, self._state = client, client.session, client.state
        self._commands, self._stop = commands, stop
        self._inside = os.environ.get(_OWN_SESSION)
        """The session of the task that this process belongs to, if it does."""
        if client.monitor.config.ends_with_client:
            raise Refused(
                f"{self._session.name} is an Executor's session, which takes work only from its script. "
                "Start another with `ensemble run`."
            )
        here = paths.current_directory()
        [stage] = Recorder(Path(client.monitor.config.origin), Workflow([])).stages(
            [StageSpec("", commands.tasks)]
        )
        groups, tasks = GroupTable(), stage.tasks
        if after:
            found = find_tasks(self._state.pipeline_specs(), after)
            awaited = tuple(
                Dependency(groups.add(uids), text) for uids, text in zip(found, after, strict=True)
            )
            tasks = tuple(replace(task, after=awaited) for task in tasks)
        self._message = Submit(tasks, groups.members, provenance.of(source_of(commands), here))

    def add(self) -> Added:
        """Adds the tasks, once. If this raises `Refused`, none of them will run."""
        while True:
            try:
                self._client.await_a_known_job(self._stop)
                with contextlib.suppress(AnotherClient):
                    if (
                        added := self._with_a_new_job()
                        if self._state.ended is not None
                        else self._to_the_job()
                    ):
                        return added
            except OSError as error:
                raise cannot_write(self._session, error) from None

    def _to_the_job(self) -> Added | None:
        """Adds the tasks to a job that runs or is queued. Returns None if that job ends first."""
        pipeline = work_requests.pipeline_of(self._state, self._message)
        warnings = [
            *self._commands.warnings,
            *pitfalls.of_commands([pipeline], set(), paths.current_directory()),
        ]
        try:
            self._check_fit(work_requests.pipeline_of(self._state, Submit(self._message.tasks[:1])))
        except Refused:
            job = self._client.job
            self._client.close_if_abandoned()
            if job.ended is not None:
                return None
            if not self._may_replace_the_job():
                raise
            return self._in_place_of_the_job()
        answer = self._client.request(self._message, self._stop)
        return None if answer.too_late else Added(self._state.pipelines[answer.added], False, warnings)

    def _check_fit(self, pipeline: PipelineSpec) -> None:
        """Refuses a task that the present job could never run."""
        job, config = self._client.job, self._session.config()
        shape = pipeline.stages[0].tasks[0].shape
        if any(task.spec.shape == shape for task in self._state.unfinished_tasks()):
            return
        if job.ready and job.ended is None:
            found = JobNodes(job, config)
            nodes = {name: kind.topology for name, kind in found.live_nodes().items()}
            site = Site(config.launch, nodes, "/", config.origin, config.job.system)
            method = METHODS[config.launch.method]
            setting: Setting = "local" if config.job.system == "local" and not config.rehearsal else "running"
            # The pilot's PATH may not be this process's.
            check = EarlyCheck(config.launch, local=False, is_submitted=True, has_setup=False)
            admission = Admission(site, method, found.rules, config.resource, setting, None, check)
            admission.check([pipeline], self._place)
        elif job.handle and job.ended is None:
            request = self._request()
            size = {"nodes": job.handle.nodes, "cpus": None, "gpus": None, "memory": 0}
            request = dataclasses.replace(
                request,
                workflow=Workflow([pipeline], self._place),
                resource=request.resource.model_copy(update=size),
            )
            needed = target.resolve(request, here=False).config.job.directives
            if any(rank.gpus for rank in shape.groups) and not set(needed) <= set(config.job.directives):
                raise Refused(
                    f"{phrases.job(job.handle)} has not asked for GPUs. Submit the task when it has ended."
                )

    def _may_replace_the_job(self) -> bool:
        """Returns whether the job is still queued, and has its size only from the tasks that were submitted before."""
        job, wanted = self._client.job, self._request().resource
        return (
            job.started is None
            and not (wanted.nodes or wanted.cpus or wanted.gpus or self._session.config().adaptive)
            and all(task.stage.pipeline.spec.submitted for task in self._state.unfinished_tasks())
        )

    def _in_place_of_the_job(self) -> Added:
        """Adds the tasks with a job that is large enough for them too, and withdraws the one that is queued."""
        config = self._session.config()
        records, uid = work_requests.submitted(self._state, self._message, time.time())
        request = dataclasses.replace(
            self._request(), keeps_open=config.keeps_open, idle_seconds=config.idle_seconds
        )
        job_plan = self._job_for(request, self._after(records))
        self._client.replace_job(records, job_plan.config)
        return Added(self._state.pipelines[uid], True, [*self._commands.warnings, *job_plan.warnings])

    def _with_a_new_job(self) -> Added:
        """Adds the tasks to an ended session, with a job for them alone."""
        client, session = self._client, self._session
        if self._inside and session.host.disk.is_same(Path(self._inside), session.directory):
            raise Refused("the job of this task has ended, so the task can add no more work.")
        client.await_the_end(self._stop)
        config, now = session.config(), time.time()
        added, uid = work_requests.submitted(self._state, self._message, now)
        records = [SessionResumed(now, automatic=True, only_new=True), *added]
        state = self._after(records)
        if not has_work(state, config.on_failure):
            raise Refused(
                "--after names a task that has failed or was canceled, so this one would be skipped. "
                f"Run that again first: ensemble resume {phrases.handle(session)} --retry-failed"
            )
        relocation.follow_move(session, state)
        # A script that is between two runs may send its next one to this job.
        has_script = config.adaptive and liveness.has_live_client(session)
        request = dataclasses.replace(self._request(), idle_seconds=config.idle_seconds if has_script else 0)
        job_plan = self._job_for(request, state)

        def prepare() -> None:
            if not has_script:
                session.client_heartbeat.unlink(missing_ok=True)
            snapshot.write(session.code)

        client.resume(
            records, job_plan.config, prepare, job_plan.setting == "attached", spares_updates=has_script
        )
        return Added(self._state.pipelines[uid], True, [*self._commands.warnings, *job_plan.warnings])

    def _after(self, records: Sequence[Record]) -> SessionState:
        """Returns the state that the session would have after these records."""
        trial = SessionJournal(self._session)
        trial.read_all()
        if (len(trial.state.jobs), trial.state.submissions) != (
            len(self._state.jobs),
            self._state.submissions,
        ):
            raise AnotherClient
        trial.assume(records)
        return trial.state

    def _request(self) -> RunRequest:
        """Returns the session's request. Unless it ran in a job of the user's own, it takes no such job for its own."""
        request, job = resume.stored_request(self._session), self._session.config().job
        request.workflow.place = self._place
        if self._inside or job.minutes is not None:
            return dataclasses.replace(
                request, resource=request.resource.model_copy(update={"new_job": True})
            )
        return request

    def _job_for(self, request: RunRequest, state: SessionState) -> JobPlan:
        job_plan = resume.resolve(self._session, request, state)
        if self._inside and job_plan.setting != "submitted":
            raise Refused(
                f"{self._session.name} has ended, and a pilot that this task started for it would end with the task. "
                "Submit from a shell, or start that session with --keep-open."
            )
        if self._inside:
            _forget_this_task()
        job_plan.config = replace(job_plan.config, wanted=self._session.config().wanted)
        return job_plan

    def _place(self, uid: str) -> str:
        """Returns the first line of the list, since its tasks all need the same."""
        return self._commands.place(self._commands.tasks[0].uid)


def _forget_this_task() -> None:
    """Removes the variables that describe the task around this process, which a new job would inherit."""
    names = [name for each in rank_variables.NAMES.values() for name in each]
    own = re.compile(
        "|".join([*names, *environment.OPENMP_BINDING, environment.GPU_SETTINGS, process_tags.VARIABLE])
    )
    for name in filter(own.fullmatch, list(os.environ)):
        del os.environ[name]
