"""Defines stages and pipelines. They are plain objects, since scripts subclass them and add attributes.

For the same reason, what EnTK's classes lack is kept out of their namespace, or has the prefix `_ens`.
"""

import threading
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

from ensemble import states
from ensemble.exceptions import EnTKError, EnTKTypeError, EnTKValueError, UnknownField
from ensemble.workflow import changes, identity
from ensemble.workflow.fields import Name, Uid, validated
from ensemble.workflow.task import Task
from resource_configs.errors import suggest
from resource_configs.inputs import Input

_Member = TypeVar("_Member")
_BRANCHING = ("condition", "on_true", "on_false")
"""Before 1.0, EnTK's callback was a dict of these three functions."""


class _Identity(Input):
    uid: Uid | None = None
    name: Name | None = None


class _Part:
    """Holds what stages and pipelines have in common: a uid, a name, a state and its history."""

    def __init__(self, name: str | None, unknown: Iterable[str], known: Iterable[str]) -> None:
        for key in unknown:
            raise UnknownField(f"{_kind(self).title()} has no keyword '{key}'. {suggest(key, known)}")
        self._uid = identity.next_uid(_kind(self))
        self._name: str | None = None
        self._state = states.INITIAL
        self._state_history = [states.INITIAL]
        self.name = name

    @property
    def uid(self) -> str:
        return self._uid

    @property
    def name(self) -> str | None:
        return self._name

    @name.setter
    def name(self, name: str | None) -> None:
        self._name = None if name is None else validated(_Identity, {"name": name}, self._uid).name

    @property
    def state(self) -> str:
        return self._state

    @state.setter
    def state(self, state: str) -> None:
        self._state = identity.checked_state(state, _label(self))
        self._state_history.append(state)

    @property
    def state_history(self) -> list[str]:
        return self._state_history

    def as_dict(self) -> dict[str, Any]:
        return {
            "uid": self.uid,
            "name": self.name,
            "state": self.state,
            "state_history": list(self.state_history),
        }

    def to_dict(self) -> dict[str, Any]:
        return self.as_dict()

    def from_dict(self, data: Mapping[str, Any]) -> None:
        if not isinstance(data, Mapping):
            raise EnTKTypeError(f"{_label(self)}: from_dict takes a dict, not {data!r}.")
        checked = validated(_Identity, {key: data.get(key) or None for key in ("uid", "name")}, _label(self))
        state, history = data.get("state") or states.INITIAL, data.get("state_history") or self._state_history
        self._state, *self._state_history = (
            identity.checked_state(each, _label(self)) for each in (state, *_listed(history, str))
        )
        self._uid, self._name = checked.uid or self._uid, checked.name or self._name

    def __repr__(self) -> str:
        return f"{type(self).__name__}(uid={self._uid!r}, name={self._name!r}, state={self._state!r})"


class Stage(_Part):
    """A stage is a set of tasks that may run at the same time."""

    def __init__(
        self,
        name: str | None = None,
        tasks: Task | Iterable[Task] = (),
        post_exec: Callable[[], object] | None = None,
        **unknown: object,
    ) -> None:
        super().__init__(name, unknown, ("name", "tasks", "post_exec"))
        self.parent_pipeline: dict[str, str | None] = {"uid": None, "name": None}
        self._post_exec: Callable[[], object] | None = None
        self._ens_called_back = False
        self.tasks = tasks
        self.post_exec = post_exec

    @property
    def luid(self) -> str:
        pipeline = self.parent_pipeline["name"] or self.parent_pipeline["uid"]
        return ".".join(filter(None, [pipeline, self.name or self.uid]))

    @property
    def tasks(self) -> set[Task]:
        return self._tasks

    @tasks.setter
    def tasks(self, tasks: Task | Iterable[Task]) -> None:
        members = _listed(tasks, Task)
        _check_not_begun(self)
        self._tasks: set[Task] = set()
        if members:
            self.add_tasks(members)

    @property
    def post_exec(self) -> Callable[[], object] | None:
        return self._post_exec

    @post_exec.setter
    def post_exec(self, callback: Callable[[], object] | None) -> None:
        if isinstance(callback, Mapping) and all(callable(callback.get(key)) for key in _BRANCHING):
            callback = partial(_branch, *(callback[key] for key in _BRANCHING))
        if not (callback is None or callable(callback)):
            raise EnTKTypeError(
                f"{_label(self)}: post_exec must be a function, not {callback!r}. Do not call it."
            )
        if callback and self._state != states.INITIAL and not self._post_exec:
            raise EnTKValueError(
                f"{_label(self)}: it has begun without a post_exec. Give it one before that."
            )
        self._post_exec = callback
        changes.touch(self.parent_pipeline["uid"])

    def add_tasks(self, tasks: Task | Iterable[Task]) -> None:
        _check_not_begun(self)
        for task in _members(self, tasks, Task):
            vars(task).update(
                parent_stage={"uid": self.uid, "name": self.name}, parent_pipeline=dict(self.parent_pipeline)
            )
            self._tasks.add(task)
        changes.touch(self.parent_pipeline["uid"])

    def as_dict(self) -> dict[str, Any]:
        return super().as_dict() | {"parent_pipeline": dict(self.parent_pipeline)}

    def from_dict(self, data: Mapping[str, Any]) -> None:
        super().from_dict(data)
        self.parent_pipeline = dict(data.get("parent_pipeline") or self.parent_pipeline)


class Pipeline(_Part):
    """A pipeline is a list of stages that run one after another."""

    def __init__(
        self, name: str | None = None, stages: Stage | Iterable[Stage] = (), **unknown: object
    ) -> None:
        super().__init__(name, unknown, ("name", "stages"))
        self._ens_lock = threading.RLock()
        self._ens_opened = 0
        self._ens_resumes_to = states.INITIAL
        self.stages = stages

    @property
    def luid(self) -> str:
        return self.name or self.uid

    @property
    def stages(self) -> list[Stage]:
        return self._stages

    @stages.setter
    def stages(self, stages: Stage | Iterable[Stage]) -> None:
        members = _listed(stages, Stage)
        self._stages: list[Stage] = []
        changes.touch(self.uid)
        if members:
            self.add_stages(members)

    @property
    def current_stage(self) -> int:
        """Returns the number of the current stage. It counts from 1, and stays on the last stage at the end."""
        return max(self._ens_opened, min(1, len(self._stages)))

    @property
    def completed(self) -> bool:
        return self.state in states.FINAL

    @property
    def lock(self) -> "threading.RLock":
        """Returns the lock that is held during the pipeline's callbacks."""
        return self._ens_lock

    def add_stages(self, stages: Stage | Iterable[Stage]) -> None:
        for stage in _members(self, stages, Stage):
            stage.parent_pipeline = {"uid": self.uid, "name": self.name}
            for task in stage.tasks:
                vars(task)["parent_pipeline"] = dict(stage.parent_pipeline)
            self._stages.append(stage)
        changes.touch(self.uid)

    def suspend(self) -> None:
        """Keeps any further stage from beginning. Tasks of the current one go on."""
        if self.state == states.SUSPENDED:
            raise EnTKError(f"{_label(self)} is suspended already.")
        self._ens_resumes_to, self.state = self.state, states.SUSPENDED
        changes.touch(self.uid)

    def resume(self) -> None:
        if self.state != states.SUSPENDED:
            raise EnTKError(f"{_label(self)} is not suspended, so it cannot be resumed. It is {self.state}.")
        self.state = self._ens_resumes_to
        changes.touch(self.uid)

    def as_dict(self) -> dict[str, Any]:
        return super().as_dict() | {"completed": self.completed}

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_ens_lock"}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state, _ens_lock=threading.RLock())


def progress(pipeline: Pipeline, state: str, opened: int | None = None, run_is_over: bool = False) -> None:
    """Sets a pipeline's state from the run.

    Until the run is over, a suspended pipeline only keeps the new state for its `resume()`.
    """
    pipeline._ens_opened = opened or pipeline._ens_opened
    if pipeline.state == states.SUSPENDED and not run_is_over:
        pipeline._ens_resumes_to = state
    elif pipeline.state != state:
        pipeline.state = state


def adopt(pipeline: Pipeline, stage: Stage) -> None:
    """Fills in the parents of what the script has put straight into `stages` or `tasks`."""
    stage.parent_pipeline = {"uid": pipeline.uid, "name": pipeline.name}
    for task in stage.tasks:
        parent = {"uid": stage.uid, "name": stage.name}
        vars(task).update(parent_stage=parent, parent_pipeline=dict(stage.parent_pipeline))


def _branch(
    condition: Callable[[], object], on_true: Callable[[], object], on_false: Callable[[], object]
) -> object:
    return on_true() if condition() else on_false()


def _kind(part: _Part) -> str:
    return "stage" if isinstance(part, Stage) else "pipeline"


def _label(part: _Part) -> str:
    return f"{_kind(part)} {part._name!r}" if part._name else part._uid


def _check_not_begun(stage: Stage) -> None:
    if stage.state != states.INITIAL and stage.parent_pipeline["uid"] in changes.watchers:
        raise EnTKValueError(
            f"{_label(stage)}: it has begun (it is {stage.state}). Add the tasks to a new stage."
        )


def _members(owner: _Part, given: object, kind: type[_Member]) -> list[_Member]:
    members: list[Any] = list(given) if isinstance(given, list | set | tuple) else [given]
    wrong = [member for member in members if not isinstance(member, kind)]
    if wrong or not members:
        found = repr(wrong[0]) if wrong else "an empty collection"
        raise EnTKTypeError(f"{_label(owner)}: expected a {kind.__name__} or a list of them, not {found}.")
    return members


def _listed(given: Any, kind: type[_Member]) -> list[_Member]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, kind | str) else [given]
