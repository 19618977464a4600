"""Makes the request for a run that has no YAML file."""

from collections.abc import Mapping
from pathlib import Path

from ensemble import paths
from ensemble.client.inputs import recording
from ensemble.client.job.request import RunRequest, Source
from ensemble.exceptions import Refused
from ensemble.model.task import PipelineSpec, StageSpec
from ensemble.workflow import commands, identity
from ensemble.workflow.compile import Workflow
from ensemble.workflow.overrides import Overrides
from ensemble.workflow.resource import THIS_COMPUTER, ResourceDescription


def request_from_lines(file: Path, fields: Mapping[str, str], overrides: Overrides) -> RunRequest:
    """Returns the run with a task for each line of the file. `fields` has the tasks' options."""
    listed = commands.of_lines(file, fields)
    stage = StageSpec(identity.uid("stage", 0), listed.tasks, "lines", by_line=True)
    workflow = Workflow([PipelineSpec(identity.uid("pipeline", 0), (stage,), "commands")], listed.place)
    recording.record(workflow, paths.current_directory())
    name = fields.get("name") or (listed.file.stem if listed.file else "commands")
    return _request(name, workflow, overrides, listed)


def request_without_tasks(overrides: Overrides) -> RunRequest:
    """Returns the run of a job that only waits for work."""
    return _request("ensemble", Workflow([]), overrides, commands.Commands(()))


def source_of(listed: commands.Commands) -> Source:
    return Source(listed.file and paths.absolute(listed.file), listed.text)


def _request(name: str, workflow: Workflow, overrides: Overrides, listed: commands.Commands) -> RunRequest:
    if overrides.variables:
        raise Refused("--set is for the variables of a YAML file, and this run has none.")
    return RunRequest(
        name=name,
        workflow=workflow,
        resource=ResourceDescription(resource=THIS_COMPUTER),
        origin=paths.current_directory(),
        on_failure="continue",
        resource_place="",
        warnings=listed.warnings,
        source=source_of(listed),
    ).overridden(overrides)
