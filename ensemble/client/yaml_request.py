"""Reads the run that a YAML file asks for."""

from pathlib import Path

from ensemble import paths
from ensemble.client.inputs import recording
from ensemble.client.job.request import RunRequest, Source
from ensemble.exceptions import Refused
from ensemble.workflow import references
from ensemble.workflow.overrides import NO_OVERRIDES, Overrides
from ensemble.workflow.session_uids import SessionUids
from ensemble.workflow.sweeps.walks import all_models
from ensemble.workflow.yaml import reader, resource_keys


def request_from_yaml(
    file: Path, overrides: Overrides = NO_OVERRIDES, session_uids: SessionUids | None = None
) -> RunRequest:
    if file.suffix == ".py":
        raise Refused(
            f"{file}: this command takes YAML. Start a script with `python {file}`, "
            f"or with `python -m ensemble.entk {file}` if it imports radical.entk."
        )
    read = reader.read(file, overrides, session_uids)
    workflow = read.workflow
    place = overrides.place(read.file.place(("resource",)))
    workflow.pipelines = references.Directory(session_uids=session_uids).link(
        workflow.pipelines, workflow.place
    )
    warnings = []
    # Most workflows are spared the imports of these two steps.
    if any(task.after for task, _ in all_models(workflow.pipelines)):
        from ensemble.workflow.dependencies import resolve_workflow

        warnings = resolve_workflow(workflow)
    if read.python_envs or any(task.python_env for task, _ in all_models(workflow.pipelines)):
        _enter_environments(read, paths.absolute(file).parent)
    recording.record(workflow, paths.absolute(file).parent)
    return RunRequest(
        name=read.name,
        workflow=workflow,
        resource=read.resource,
        origin=paths.absolute(file).parent,
        on_failure=read.on_failure,
        resource_place=place,
        pool_places={
            name: overrides.place(resource_keys.place(read.file, "pools", name))
            for name in read.resource.pools
        },
        budget_place=f"{resource_keys.place(read.file, 'max_node_hours')}: ",
        max_allocations=read.max_allocations,
        max_failures=read.max_failures,
        idle_timeout=read.idle_timeout,
        options=overrides.names,
        incremental=read.incremental,
        warnings=[*read.warnings, *warnings],
        source=Source(paths.absolute(file), read.file.text),
    )


def _enter_environments(read: reader.Ensemble, origin: Path) -> None:
    from ensemble.client.python.environments import Environments

    workflow = read.workflow
    environments = Environments(
        read.python_envs, origin, lambda name: f"{read.file.place(('python_envs', name))}: "
    )
    workflow.pipelines = [environments.enter_all(each, workflow.place) for each in workflow.pipelines]
    workflow.prepare = environments.build
