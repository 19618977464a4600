"""Reads an ensemble from a YAML file."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct

from ensemble import paths
from ensemble.collector import collector_paused
from ensemble.exceptions import Refused
from ensemble.session.config import OnFailure
from ensemble.workflow import text_size
from ensemble.workflow.compile import Workflow
from ensemble.workflow.overrides import NO_OVERRIDES, Overrides
from ensemble.workflow.python_envs import PythonEnvs
from ensemble.workflow.resource import ResourceDescription
from ensemble.workflow.session_uids import SessionUids
from ensemble.workflow.yaml import outline, resource_keys, sweep, template_names
from ensemble.workflow.yaml.build import Builder
from ensemble.workflow.yaml.document import FILLED_LATER, Document, Files
from ensemble.workflow.yaml.placeholders import HERE, Problem, Value, names_in, parse
from ensemble.workflow.yaml.places import Places
from ensemble.workflow.yaml.tasks import bad_entry
from ensemble.workflow.yaml.template import Copy, Template
from resource_configs.errors import ConfigError
from resource_configs.yamlfile import YamlFile

MAX_VARIABLE_LENGTH = 2**20


class Ensemble(Struct, frozen=True):
    name: str
    resource: ResourceDescription
    on_failure: OnFailure
    workflow: Workflow
    file: YamlFile
    max_allocations: int
    max_failures: int
    idle_timeout: float
    python_envs: PythonEnvs
    warnings: list[str]
    incremental: bool


def read(
    path: Path, overrides: Overrides = NO_OVERRIDES, session_uids: SessionUids | None = None
) -> Ensemble:
    try:
        with collector_paused():
            file = _load(path)
            try:
                return _read(file, overrides, session_uids or SessionUids())
            except Problem as problem:
                raise _in_file(problem, file) from None
    except ConfigError as error:
        raise Refused(str(error)) from None
    except MemoryError as error:
        error.__traceback__ = None  # Its frames hold what has filled the memory.
        raise Refused(f"{path}: there is too little memory here for its tasks. {text_size.REMEDY}") from None


def _load(path: Path) -> YamlFile:
    """Parses the file. One that is no YAML by its name or its content may be a list of commands."""
    is_other = path.suffix not in (".yaml", ".yml", ".json") and os.path.isfile(path)
    advice = "If it is a list of commands, give it to `run` or `plan` with --each-line."
    try:
        file = YamlFile(path, all_text_under=("environment", "variables"))
    except ConfigError as error:
        raise Refused(f"{error}\n{advice}" if is_other else str(error)) from None
    if is_other and isinstance(file.data, str):
        raise Refused(f"{path}: this is plain text, and no YAML workflow. {advice}")
    return file


def _read(file: YamlFile, overrides: Overrides, session_uids: SessionUids) -> Ensemble:
    data = file.data
    if not isinstance(data, dict):
        raise Problem((), f"a workflow is a set of `key: value` pairs. The smallest is {outline.SMALLEST}.")
    # Unknown keys first, or a misspelt `variables` would show up as placeholders without values.
    file.validate(Document, {key: value for key, value in data.items() if key not in Document.known_keys()})
    here = paths.normal(file.path.parent)
    variables = _variables(data.get("variables"), overrides.variables, here)
    overrides.check_variables([name for name in variables if name != HERE], file.path)
    settings = {
        key: Template(value, (key,), key).fill(Copy(variables))
        for key, value in data.items()
        if key not in FILLED_LATER
    }
    document, warnings = resource_keys.validated(file, data | settings, overrides)
    tables = sweep.Tables(
        file.path.parent,
        lambda: {*names_in(data), *template_names.names_in(data, variables)},
        _path_names(data.get("variables") or {}),
    )
    builder = Builder(outline.pipelines(document, variables, tables), variables, session_uids)
    builder.try_out()
    files = _files(file, builder.top)
    places = Places(file, builder)
    workflow = Workflow(
        builder.build(),
        lambda uid: f"{file.place(builder.location(uid))}: ",
        shared_data=files.shared_data,
        outputs=files.outputs,
        field_place=places.field,
        entry_of=places.entry,
    )
    resource = document.resource or ResourceDescription(resource="local.localhost")
    name = document.name or file.path.stem
    return Ensemble(
        name=name,
        resource=resource,
        on_failure=document.on_failure,
        workflow=workflow,
        file=file,
        max_allocations=document.max_allocations or 0,
        max_failures=document.max_failures or 0,
        idle_timeout=document.idle_timeout,
        python_envs=document.python_envs,
        warnings=[*warnings, *tables.warnings()],
        incremental=document.incremental,
    )


def _variables(data: Any, given: Mapping[str, str], here: str) -> dict[str, str]:
    """Returns the values of `variables`, of which each may use those above it. Those `given` win."""
    variables = {HERE: here}
    if not isinstance(data, dict | None):
        raise Problem(("variables",), "expected `name: value` pairs.")
    for name, value in (data or {}).items():
        at = ("variables", name)
        sweep.check_name(name, at)
        if name in given:
            variables[name] = given[name]
            continue
        if isinstance(value, list):
            raise Problem(at, "a variable has one value. For one copy a value, put the list under `sweep`.")
        variables[name] = Template(sweep.check_value(value, at), at).fill(Copy(variables))
        if len(variables[name]) > MAX_VARIABLE_LENGTH:
            raise Problem(at, f"the value has over {MAX_VARIABLE_LENGTH:,} characters. Put it in a file.")
    return variables


def _path_names(written: Mapping[str, str]) -> set[str]:
    """Returns `here`, unless the user has taken that name, and the variables that begin with it."""
    names = {"here"}
    for name, value in written.items():
        start = parse(value, ("variables", name))[:2] if isinstance(value, str) else []
        if start[:1] == [""] and isinstance(start[-1], Value) and start[-1].name in names:
            names.add(name)
        else:
            names.discard(name)
    return names


def _files(file: YamlFile, top: Copy) -> Files:
    filled = {}
    for key in Files.model_fields:
        template = Template(file.data.get(key), (key,), key)
        if key == "shared_data" and template.sandboxes:
            raise Problem(
                template.sandboxes[0][1], "these files are copied before any task has a sandbox. Use staging."
            )
        filled[key] = template.fill(top)
    files = file.validate(Files, filled)
    for key, entries in files:
        if problem := bad_entry(key, entries, file.data.get(key)):
            raise problem
    return files


def _in_file(problem: Problem, file: YamlFile) -> ConfigError:
    circumstances = []
    if problem.user:
        circumstances.append(f"for the task at {file.place(problem.user)}")
    if problem.copy:
        circumstances.append(f"in the copy with {problem.copy}")
    note = f" (This is {', '.join(circumstances)}.)" if circumstances else ""
    return file.error(problem.at, problem.message + note, problem.near)
