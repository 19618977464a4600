"""Defines `AppManager`, which runs a script's pipelines."""

import atexit
import json
import os
import sys
import time
from collections.abc import Collection, Mapping
from itertools import count
from pathlib import Path
from typing import Any

from ensemble import paths, standby
from ensemble.client import files, plan_hook, provenance, resume
from ensemble.client.forks import Starter
from ensemble.client.inputs.recording import Recorder
from ensemble.client.job import target
from ensemble.client.job.request import RunRequest
from ensemble.client.manager import options
from ensemble.client.manager.scriptrun import ScriptRun
from ensemble.exceptions import EnTKError, EnTKTypeError, EnTKValueError, InputError, Refused
from ensemble.session import store
from ensemble.session.config import NO_IDLE_TIMEOUT
from ensemble.session.rehearsal_files import set_aside_warnings
from ensemble.terminal import say
from ensemble.workflow import resource, staging
from ensemble.workflow.compile import Workflow
from ensemble.workflow.fields import validated
from ensemble.workflow.objects import Compiler, compile_objects, in_order
from ensemble.workflow.pipeline import Pipeline
from ensemble.workflow.task import Task
from resource_configs.inputs import Field, Input

_numbers = count()


class _Files(Input):
    shared_data: staging.Entries = Field(default_factory=list)
    outputs: staging.Entries = Field(default_factory=list)


class AppManager:
    """Runs a script's pipelines. Set `resource_desc` and `workflow`, then call `run()`.

    Scripts subclass this, so its private names are mangled. `_sid` and `_workflow` are not: EnTK's scripts read
    them.
    """

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self.__options, notes = options.parse(arguments, keywords)
        self.__secrets = options.passwords(arguments, keywords)
        for note in notes:
            say(note)
        self.name = self.__options.name
        self._sid = (
            self.name or f"re.session.{time.strftime('%Y%m%d.%H%M%S')}.{os.getpid()}.{next(_numbers):04d}"
        )
        if self.__options.resume:
            self._sid = store.find(self.__options.resume).config().sid or self._sid
        self._workflow: Collection[Pipeline] | None = None
        self.__workflows: list[Collection[Pipeline]] = []
        self.__resource_desc: Mapping[str, Any] | None = None
        self.__files = _Files()
        self.__services: list[Task] = []
        self.__resume = self.__options.resume
        self.__choices = plan_hook.choices.over(self.__options.choices)
        options.check_incremental(self.__options, self.__choices)
        self.__batches = 0
        """How many `run()`s have brought their pipelines to the session."""
        self.__run: ScriptRun | None = None
        self.__session: Path | None = None
        self.__starter = Starter("AppManager")

    @property
    def sid(self) -> str:
        return self._sid

    @property
    def session(self) -> Path | None:
        """Returns the directory of the latest session."""
        return self.__run.session.directory if self.__run and self.__run.session else self.__session

    @property
    def resource_desc(self) -> Mapping[str, Any] | None:
        return self.__resource_desc

    @resource_desc.setter
    def resource_desc(self, description: Mapping[str, Any]) -> None:
        wanted = resource.from_python(description)[0]
        if self.__options.rts != "mock":
            target.machine_of(wanted, paths.current_directory(), "resource_desc: ")
        self.__resource_desc = description

    @property
    def workflow(self) -> Collection[Pipeline] | None:
        return self._workflow

    @workflow.setter
    def workflow(self, pipelines: Collection[Pipeline]) -> None:
        compile_objects(pipelines, fresh=not self.__options.resume)
        self._workflow = pipelines
        self.__workflows.append(pipelines)

    @property
    def workflows(self) -> list[Collection[Pipeline]]:
        return self.__workflows

    @property
    def shared_data(self) -> list[str]:
        return self.__files.shared_data

    @shared_data.setter
    def shared_data(self, entries: object) -> None:
        self.__files.shared_data = self.__entries("shared_data", entries)

    @property
    def outputs(self) -> list[str]:
        return self.__files.outputs

    @outputs.setter
    def outputs(self, entries: object) -> None:
        self.__files.outputs = self.__entries("outputs", entries)

    @property
    def services(self) -> list[Task]:
        return self.__services

    @services.setter
    def services(self, tasks: Task | Collection[Task] | None) -> None:
        given: list[object] = []
        if isinstance(tasks, list | tuple | set):
            given = list(tasks)
        elif tasks is not None:
            given = [tasks]
        services = [task for task in given if isinstance(task, Task)]
        if len(services) < len(given):
            raise EnTKTypeError(f"services: expected a Task or a list of them, not {tasks!r}.")
        Compiler().services(services)
        self.__services = services

    def run(self) -> None:
        """Runs the workflow, and returns when all pipelines have ended.

        A task that fails is no error; read its `state`.
        """
        if self.__run:
            self.__starter.refuse_another_process()
        if self.__run and self.__run.is_running:
            raise EnTKError(
                "run() has not returned yet. To add a pipeline, append it to the workflow's list."
            )
        if self._workflow is None and not self.__resume:
            raise Refused("there is no workflow to run. Set `manager.workflow = [pipeline]` first.")
        is_first = self.__run is None
        run = self.__run or self.__new_run()
        if is_first:
            self.__starter.claim()
            atexit.register(self.__end)
        self.__run, run.changes.batch = run, self.__batches + 1
        try:
            self.__carry_out(run, is_first)
            self.__batches += 1
        except BaseException as error:
            # A typing mistake in a further batch must not cost the allocation.
            if is_first or not isinstance(error, InputError):
                self.__end()
                if run.session:
                    self.terminate()
            raise
        if self.__options.autoterminate or run.was_stopped:
            self.__end()
            self.terminate()

    def terminate(self) -> None:
        """Gives the allocation back, canceling what still runs. A further `run()` starts a new session."""
        self.__end()

    def resource_terminate(self) -> None:
        self.__end()  # Not terminate(): subclasses call this from their own.

    def __new_run(self) -> ScriptRun:
        if not self.__choices.is_incremental:
            self.__batches = 0
            return ScriptRun(self.__options)
        # Most scripts are spared the import.
        from ensemble.client.manager.incremental.run import IncrementalRun

        return IncrementalRun(self.__options, self.__choices)

    def __carry_out(self, run: ScriptRun, is_first: bool) -> None:
        """Resumes a session, adds a batch to the current one, or starts a new one."""
        request, warnings = self.__request()
        run.changes.recorder = run.changes.recorder or Recorder(request.origin, request.workflow)
        if self.__resume and not plan_hook.on_run:
            name, self.__resume = self.__resume, None
            run.resume_session(name, self._workflow, request)
            return
        assert self._workflow is not None or plan_hook.on_run
        if not is_first:
            run.extend(self._workflow or (), request)
            return
        # An incremental run may need no job, and calls the script's callbacks before it starts one.
        needs_job = not (plan_hook.on_run or self.__choices.is_incremental)
        with standby.kept(needs_job and request.resource.is_plain_localhost):
            run.start(self._workflow or (), self.__services, request, warnings)
        if self.__choices.is_incremental and run.session:
            self._sid = run.session.config().sid or self._sid

    def __request(self) -> tuple[RunRequest, list[str]]:
        """Returns the request for this run, as yet without pipelines, and the warnings about it."""
        chosen, description = self.__options, self.__resource_desc
        if chosen.rts == "mock":
            description = {"resource": "local.localhost"}
        wanted, warning = resource.from_python(description or {"resource": "local.localhost"})
        if self.__resume and not description:
            wanted = resume.stored_request(store.find(self.__resume)).resource
        if chosen.rts != "mock":
            wanted = self.__with_keywords(wanted, is_stored=not description)
        workflow = Workflow([])
        if chosen.rts != "mock":
            workflow.shared_data = self.__entries("shared_data", self.shared_data)
            workflow.outputs = self.__entries("outputs", self.outputs)
        request = RunRequest(
            name=self.name or Path(sys.argv[0] if sys.argv else "").stem,
            workflow=workflow,
            resource=wanted,
            origin=paths.current_directory(),
            on_failure=chosen.on_failure,
            resource_place="resource_desc: ",
            max_allocations=chosen.allocations(wanted.has_pools),
            idle_timeout=chosen.idle_timeout,
            max_failures=chosen.max_failures or 0,
            idle_seconds=0 if chosen.autoterminate else (chosen.idle_timeout or NO_IDLE_TIMEOUT),
            sid=self._sid,
            source=provenance.this_script(self.__secrets),
        )
        return request, [warning] if warning else []

    def __with_keywords(
        self, wanted: resource.ResourceDescription, is_stored: bool
    ) -> resource.ResourceDescription:
        """Returns the description with `pools` and `max_node_hours` from the keywords, which replace stored ones."""
        given = {key: value for key in resource.SESSION_KEYS if (value := getattr(self.__options, key))}
        written = wanted.model_dump(exclude_defaults=True)
        for key in () if is_stored else sorted(given.keys() & written.keys()):
            raise EnTKValueError(f"AppManager: {key}: resource_desc has this too. Keep one of the two.")
        return validated(resource.ResourceDescription, written | given, "AppManager") if given else wanted

    def __entries(self, key: str, entries: object) -> list[str]:
        checked: list[str] = getattr(validated(_Files, {key: entries}, "AppManager"), key)
        files.parse(key, checked)
        return checked

    def __end(self) -> None:
        """Ends the current session, if there is one, and fetches its `outputs`."""
        # A child that the script has forked inherits the exit handler, and not the run.
        if (run := self.__run) is None or self.__starter.is_another_process or not run.end():
            return
        if self.__run is not run:
            return  # Another thread was first.
        self.__run = None
        atexit.unregister(self.__end)
        if run.session:
            self.__session = run.session.directory
            outputs = files.parse("outputs", self.outputs) if self.__options.rts != "mock" else ()
            warnings = files.fetch_outputs(run.session, outputs, run.changes.state)
            for warning in warnings + set_aside_warnings(run.session):
                say(f"warning: {warning}")
            if self.__options.write_workflow:
                self.__write_workflow()

    def __write_workflow(self) -> None:
        workflows = [
            {
                "pipes": [
                    pipeline.as_dict()
                    | {
                        "stages": [
                            s.as_dict() | {"tasks": [t.as_dict() for t in in_order(s.tasks)]}
                            for s in pipeline.stages
                        ]
                    }
                    for pipeline in workflow
                ]
            }
            for workflow in self.__workflows
        ]
        file = Path(self.__options.base_path, self._sid, "entk_workflow.json")
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.touch(mode=0o600)  # Tasks' environments may hold tokens.
            file.write_text(json.dumps({"workflows": workflows}, indent=2, default=str, skipkeys=True))
        except OSError as error:
            say(f"warning: write_workflow: cannot write {file}: {error.strerror}.")
