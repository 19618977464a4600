"""Compiles any number of copies from one task as it is written, with its defaults."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from ensemble.model.task import TaskSpec
from ensemble.workflow import compat, staging, templates
from ensemble.workflow.compile import OWN_FIELDS, TaskProblem, compile_like, compile_task
from ensemble.workflow.yaml import document, named_files
from ensemble.workflow.yaml.padding import PaddingCheck
from ensemble.workflow.yaml.placeholders import HERE, Problem
from ensemble.workflow.yaml.sweep import ONCE, Sweep, SweepTemplate, Tables
from ensemble.workflow.yaml.template import Copy, Template
from resource_configs.errors import suggest
from resource_configs.mistakes import Location, ValidationError, first_mistake

Layer = tuple[dict[str, Any], Location]
"""A task's own fields, or defaults for them, and where they stand."""

_TEXTS = ("name", "command", "executable", "prefix", "sandbox", "workdir", "stdout", "stderr", "environment")
_LISTS = (
    "arguments",
    "after",
    "pre_exec",
    "post_exec",
    "pre_launch",
    "post_launch",
    "creates",
    *staging.INPUTS,
    *staging.OUTPUTS,
    "templates",
    "depends_on_files",
)
_OTHER_NAME = {"command": "executable", "executable": "command"}
_MOST_REMEMBERED = 1024


class _Model(NamedTuple):
    """Holds a compiled copy, from which the next one may take all but its `OWN_FIELDS`."""

    shared_values: list[str | None]
    task: document.Task
    spec: TaskSpec


class TaskTemplate:
    """Holds one written task, merged with its defaults, and compiles a spec for each of its copies."""

    def __init__(self, layers: Sequence[Layer], tables: Tables) -> None:
        """`layers` go from the outermost defaults to the task itself."""
        self._layers = layers
        self.at = layers[-1][1]
        self._fixed = _merge(layers)
        sweep = self._fixed.pop("sweep", None)
        self.sweep = None if sweep is None else SweepTemplate(sweep, (*self.at, "sweep"), tables)
        command = self._fixed.get("command") or self._fixed.get("executable")
        self.written_command = command
        self.has_max_running = "max_running" in self._fixed
        self.has_requirements = not self._fixed.keys().isdisjoint(compat.REQUIREMENTS)
        self.entry = ""
        """What `max_running` counts its copies under. The outline gives it."""
        self.templates: dict[str, Template] = {}
        for key, value in self._fixed.items():
            if _has_braces(value):
                try:
                    self.templates[key] = Template(value, (key,), key, command)
                except Problem as problem:
                    raise self.locate(problem) from None
        if self.templates and (unknown := self._fixed.keys() - set(document.Task.known_keys())):
            # Or a misspelt `sweep` would show up as placeholders without values.
            key = min(unknown)
            raise self.locate(Problem((key,), f"unknown key. {suggest(key, document.Task.known_keys())}"))
        self.has_references = any(each.sandboxes for each in self.templates.values())
        self._padding = PaddingCheck(
            self._fixed, {p for each in self.templates.values() for p in each.values}
        )
        self._path_names = tables.path_names
        self._mentions = [each for t in self.templates.values() for each in t.mentions(self._path_names)]
        self._mentions_in: dict[str, list[named_files.Mention]] = {}
        """Those of its `templates`."""
        # Validation takes longer than all else, so it is repeated only when one of `_decisive` changes.
        # The `_unchecked` fields take any text, and go straight into a task that has been validated.
        self._unchecked: dict[str, str] = {}
        self._decisive: Sequence[str] | None = None
        self._validated: dict[tuple[str | None, ...], document.Task] = {}
        self._own_keys: list[str] = []
        self._shared_names: list[str] | None = None
        """The placeholders of all other keys. None if no copy can be the model for another."""
        self._model: _Model | None = None

    @property
    def written_name(self) -> object:
        return self._fixed.get("name")

    def resolve(self, outer: Copy) -> Sweep:
        return self.sweep.resolve(outer) if self.sweep else ONCE

    def text(self, key: str, copy: Copy) -> str:
        """Returns a field that other tasks need to know before this one is compiled."""
        try:
            value = self.templates[key].fill(copy) if key in self.templates else self._fixed.get(key)
        except Problem as problem:
            raise self.locate(problem) from None
        return value if isinstance(value, str) else ""

    def compile(self, uid: str, copy: Copy) -> TaskSpec:
        try:
            model = self._model_for(copy)
            task = (model and self._fields_like(model.task, copy)) or self._fields(copy)
            self._padding.check(copy)
            if model and task is model.task:
                spec = compile_like(model.spec, uid, task)
            else:
                spec = compile_task(uid, task, origin=copy.values[HERE], values=copy.values, entry=self.entry)
                if self._shared_names is not None and not (task.templates or task.max_running):
                    self._model = _Model([*map(copy.values.get, self._shared_names)], task, spec)
            return self._with_named_files(spec, copy) if self._mentions or task.templates else spec
        except TaskProblem as problem:
            key = problem.key
            if key in (*staging.INPUTS, *staging.OUTPUTS):
                found = bad_entry(key, getattr(task, key), self._fixed[key])
            else:
                found = None
            raise self.locate(found or Problem((key,), problem.message)) from None
        except Problem as problem:
            raise self.locate(problem) from None

    def _with_named_files(self, spec: TaskSpec, copy: Copy) -> TaskSpec:
        mentions = list(self._mentions)
        for name in (each.source.path for each in spec.inputs if each.filling):
            if name not in self._mentions_in:
                self._mentions_in[name] = list(
                    named_files.in_template(templates.LOADED[name].lines, self._path_names)
                )
            mentions += self._mentions_in[name]
        return replace(spec, files=spec.files + named_files.files(mentions, copy.values))

    def mentions(self) -> list[named_files.Mention]:
        """Returns the paths that its text names, and those in the templates of the copies compiled so far."""
        return [*self._mentions, *(each for found in self._mentions_in.values() for each in found)]

    def locate(self, problem: Problem) -> Problem:
        return _locate(problem, self._layers)

    def _model_for(self, copy: Copy) -> _Model | None:
        model = self._model
        is_alike = model and model.shared_values == [*map(copy.values.get, self._shared_names or ())]
        return model if is_alike else None

    def _fields_like(self, task: document.Task, copy: Copy) -> document.Task | None:
        """Changes the model's fields to those of a copy. Returns None if those have to be validated."""
        fields = vars(task)
        for key in self._own_keys:
            fields[self._unchecked[key]] = _as_field(key, self.templates[key].fill(copy))
        return None if "/" in task.name else task

    def _fields(self, copy: Copy) -> document.Task:
        """Returns the fields of one copy. The object may be shared, and changed for the next copy."""
        filled = {key: template.fill(copy) for key, template in self.templates.items()}
        signature = tuple(map(copy.values.get, self._decisive or ()))
        task = self._validated.get(signature)
        if (
            task is None
            or ("name" in filled and "/" in filled["name"])
            or str(filled.get("sandbox")).lower() in document.SWITCHES
        ):
            return self._validate(filled, copy)
        fields = vars(task)
        for key, name in self._unchecked.items():
            fields[name] = _as_field(key, filled[key])
        return task

    def _validate(self, filled: dict[str, Any], copy: Copy) -> document.Task:
        try:
            task = document.Task.model_validate(self._fixed | filled)
        except ValidationError as error:
            mistake = first_mistake(error)
            is_name = mistake.location == ("name",) and "name" in filled
            advice = self.templates["name"].advice_on_paths(copy) if is_name else ""
            raise Problem(mistake.location, mistake.message + advice) from None
        if self._decisive is None:
            for key, value in filled.items():
                name = "executable" if key == "command" else key
                is_text = (key in _TEXTS or key in _LISTS) and not self.templates[key].has_open_keys
                if is_text and getattr(task, name) in (value, [value]):
                    self._unchecked[key] = name
            self._decisive = [
                n for k, t in self.templates.items() if k not in self._unchecked for n in t.names
            ]
            self._own_keys = [key for key, name in self._unchecked.items() if name in OWN_FIELDS]
            others = [each for key, each in self.templates.items() if key not in self._own_keys]
            if not any(each.sandboxes for each in others):
                self._shared_names = list({name for each in others for name in each.names})
        if not any(each.sandboxes for key, each in self.templates.items() if key not in self._unchecked):
            if len(self._validated) >= _MOST_REMEMBERED:
                self._validated.clear()
            self._validated[tuple(map(copy.values.get, self._decisive))] = task
        return task

    def forget(self) -> None:
        self._validated.clear()
        self._model = None


def _as_field(key: str, filled: object) -> object:
    """Returns what validation makes of text that it takes as it is."""
    return filled if key in _TEXTS or isinstance(filled, list) else [filled]


def bad_entry(key: str, entries: Sequence[str], written: object) -> Problem | None:
    """Returns the first fault in a staging list. Where a `*` has repeated entries, its place is the whole list."""
    for index, entry in enumerate(entries):
        try:
            staging.parse(key, entry)
        except ValueError as error:
            as_written = isinstance(written, list) and len(written) == len(entries)
            return Problem((key, index) if as_written else (key,), str(error))
    return None


def _has_braces(data: object) -> bool:
    if isinstance(data, dict | list):
        return any(map(_has_braces, [*data, *data.values()] if isinstance(data, dict) else data))
    return isinstance(data, str) and "{{" in data


def _merge(layers: Sequence[Layer]) -> dict[str, Any]:
    """Merges a task's fields over its defaults.

    Mappings merge key by key. Any other value, a list too, replaces its default.
    """
    merged: dict[str, Any] = {}
    for fields, _ in layers:
        given = {key: value for key, value in fields.items() if value is not None or key not in merged}
        for key in given.keys() & _OTHER_NAME:
            merged.pop(_OTHER_NAME[key], None)
        for key, value in given.items():
            both = isinstance(value, dict) and isinstance(merged.get(key), dict)
            merged[key] = merged[key] | value if both else value
    return merged


def _locate(problem: Problem, layers: Sequence[Layer]) -> Problem:
    """Moves a problem from its place among the merged fields to its place in the file."""
    key, *below = problem.at or ("",)
    spellings = (key, _OTHER_NAME.get(str(key)))
    found = [
        (f[name], (*at, name))
        for f, at in reversed(layers)
        for name in spellings
        if isinstance(name, str) and name in f
    ]
    own = layers[-1][1]
    if not found:
        missing = ("command",) if key == "executable" else problem.at
        return Problem((*own, *missing), problem.message, problem.near)
    at = next((at for value, at in found if below and isinstance(value, dict) and below[0] in value), None)
    at = at or next((at for value, at in found if value is not None), found[0][1])
    return Problem((*at, *below), problem.message, problem.near, user=() if at[:-1] == own else own)
