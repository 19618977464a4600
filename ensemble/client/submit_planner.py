"""Prepares the tasks of `ensemble submit`, checks them against the session's job, and plans a new one."""

import dataclasses
import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from ensemble import paths
from ensemble.client import provenance, resume
from ensemble.client.command_request import source_of
from ensemble.client.further_tasks import NewJob
from ensemble.client.inputs.recording import Recorder
from ensemble.client.job import live_admission, pitfalls, shared_nodes, target
from ensemble.client.job.request import RunRequest
from ensemble.exceptions import Refused
from ensemble.journal.queries import has_work
from ensemble.journal.state import SessionState
from ensemble.model.job import JobHandle
from ensemble.model.task import Dependency, PipelineSpec, StageSpec
from ensemble.session import relocation, snapshot, work_requests
from ensemble.session.directory import Session
from ensemble.session.messages import Submit
from ensemble.views import phrases
from ensemble.worker import process_tags
from ensemble.workflow.commands import Commands
from ensemble.workflow.compile import Workflow
from ensemble.workflow.groups import GroupTable
from ensemble.workflow.task_index import find_tasks
from launch_methods import environment, rank_variables


class SubmitPlanner:
    """Is the `Planner` for some commands. `state` is the client's, and so moves on with the session."""

    def __init__(self, session: Session, state: SessionState, commands: Commands) -> None:
        self._session, self._state, self._commands = session, state, commands
        self._here = paths.current_directory()
        self._inside = os.environ.get(rank_variables.NAMES["session_directory"][0])
        """The session of the task that this process belongs to, if it does."""

    def message(self, after: Sequence[str]) -> Submit:
        """Returns the request for the commands, which come after the tasks that these patterns match."""
        [stage] = Recorder(Path(self._session.config().origin), Workflow([])).stages(
            [StageSpec("", self._commands.tasks)]
        )
        groups, tasks = GroupTable(), tuple(stage.tasks)
        if after:
            found = find_tasks(self._state.pipeline_specs(), after)
            awaited = tuple(
                Dependency(groups.add(uids), text) for uids, text in zip(found, after, strict=True)
            )
            tasks = tuple(replace(task, after=awaited) for task in tasks)
        return Submit(tasks, groups.members, provenance.of(source_of(self._commands), self._here))

    def warnings(self, added: PipelineSpec, job: NewJob | None) -> list[str]:
        of_tasks = job.warnings if job else pitfalls.of_commands([added], set(), self._here)
        return [*self._commands.warnings, *of_tasks]

    def check_fit(self, message: Submit) -> None:
        state, first = self._state, message.tasks[0]  # They all need the same.
        pipeline = work_requests.pipeline_of(state, Submit((replace(first, after=()),)))
        if state.pools is not None:
            live_admission.LivePools(state, self._session.config()).check([pipeline], self._place)
            return
        job, kind = state.jobs[-1], (first.shape, first.pool)
        if job.ended is not None or any(
            (t.spec.shape, t.spec.pool) == kind for t in state.unfinished_tasks()
        ):
            return
        if job.ready:
            live_admission.of_job(job, self._session.config()).check([pipeline], self._place)
        elif job.handle:
            self._check_queued(job.handle, pipeline, any(rank.gpus for rank in first.shape.groups))

    def may_grow(self) -> bool:
        wanted = self._request().resource
        return not (wanted.nodes or wanted.cpus or wanted.gpus or self._session.config().adaptive)

    def job_for(self, state: SessionState, waits: bool) -> NewJob:
        session, before, request = self._session, self._session.config(), self._request()
        has_ended = self._state.ended is not None
        if has_ended and self._inside and session.host.disk.is_same(Path(self._inside), session.directory):
            raise Refused("the job of this task has ended, so the task can add no more work.")
        if not has_work(state, before.on_failure):
            raise Refused(
                "--after names a task that has failed or was canceled, so this one would be skipped. "
                f"Run that again first: {phrases.command('resume', session)} --retry-failed"
            )
        if has_ended:
            relocation.follow_move(session, state)
        if waits:
            request = dataclasses.replace(
                request, keeps_open=before.keeps_open, idle_seconds=before.idle_seconds
            )
        job_plan = resume.resolve(session, request, state)
        if self._inside and job_plan.setting != "submitted":
            raise Refused(
                f"{session.name} has ended, and a pilot that this task started for it would end with the task. "
                "Submit from a shell, or start that session with --keep-open."
            )
        if self._inside:
            _forget_this_task()
        config = replace(job_plan.config, wanted=before.wanted)
        prepare = partial(snapshot.write, session.code)
        return NewJob(config, prepare, job_plan.setting == "attached", job_plan.warnings)

    def _check_queued(self, job: JobHandle, pipeline: PipelineSpec, needs_gpus: bool) -> None:
        request = self._request()
        size = shared_nodes.size_of(self._session.config().job, job.nodes)
        request = dataclasses.replace(
            request,
            workflow=Workflow([pipeline], self._place),
            resource=request.resource.model_copy(update=size),
        )
        needed = target.resolve(request, here=False).config.job.directives
        if needs_gpus and not set(needed) <= set(self._session.config().job.directives):
            raise Refused(f"{phrases.job(job)} has not asked for GPUs. Submit the task when it has ended.")

    def _request(self) -> RunRequest:
        """Returns the session's request. Unless it ran in a job of the user's own, it takes no such job for its own."""
        request, job = resume.stored_request(self._session), self._session.config().job
        request.workflow.place = self._place
        if self._inside or job.minutes is not None:
            return dataclasses.replace(
                request, resource=request.resource.model_copy(update={"new_job": True})
            )
        return request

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
