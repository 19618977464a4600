"""Stages and pipelines. They are plain objects, since scripts subclass them and add attributes."""

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from ensemble import states
from ensemble.exceptions import EnTKTypeError, UnknownField
from ensemble.workflow import identity
from ensemble.workflow.fields import Name, Uid, validated
from ensemble.workflow.task import Task
from resource_configs.errors import suggest
from resource_configs.validation import Input

_Member = TypeVar("_Member")


class _Identity(Input):
    uid: Uid | None = None
    name: Name | None = None


class _Part:
    _kind: str

    def __init__(self, name: str | None, unknown: Iterable[str], known: Iterable[str]) -> None:
        for key in unknown:
            raise UnknownField(f"{self._kind.title()} has no keyword '{key}'. {suggest(key, known)}")
        self._uid = identity.next_uid(self._kind)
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
        self._state = identity.checked_state(state, self._label)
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
        checked = validated(_Identity, {key: data.get(key) or None for key in ("uid", "name")}, self._label)
        self._state = identity.checked_state(data.get("state") or states.INITIAL, self._label)
        self._state_history = list(data.get("state_history") or self._state_history)
        self._uid, self._name = checked.uid or self._uid, checked.name or self._name

    @property
    def _label(self) -> str:
        return f"{self._kind} {self._name!r}" if self._name else self._uid

    def _members(self, given: object, kind: type[_Member]) -> list[_Member]:
        members: list[Any] = list(given) if isinstance(given, list | set | tuple) else [given]
        if wrong := [member for member in members if not isinstance(member, kind)] or not members:
            found = repr(wrong[0]) if isinstance(wrong, list) else "an empty collection"
            raise EnTKTypeError(f"{self._label}: expected a {kind.__name__} or a list of them, not {found}.")
        return members

    def __repr__(self) -> str:
        return f"{type(self).__name__}(uid={self._uid!r}, name={self._name!r}, state={self._state!r})"


class Stage(_Part):
    """Tasks that may run at the same time."""

    _kind = "stage"

    def __init__(
        self,
        name: str | None = None,
        tasks: Task | Iterable[Task] = (),
        post_exec: Callable[[], object] | None = None,
        **unknown: object,
    ) -> None:
        super().__init__(name, unknown, ("name", "tasks", "post_exec"))
        self.parent_pipeline: dict[str, str | None] = {"uid": None, "name": None}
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
        self._tasks: set[Task] = set()
        if members:
            self.add_tasks(members)

    @property
    def post_exec(self) -> Callable[[], object] | None:
        return self._post_exec

    @post_exec.setter
    def post_exec(self, callback: Callable[[], object] | None) -> None:
        if not (callback is None or callable(callback)):
            raise EnTKTypeError(
                f"{self._label}: post_exec must be a function, not {callback!r}. Do not call it."
            )
        self._post_exec = callback

    def add_tasks(self, tasks: Task | Iterable[Task]) -> None:
        for task in self._members(tasks, Task):
            vars(task).update(
                parent_stage={"uid": self.uid, "name": self.name}, parent_pipeline=dict(self.parent_pipeline)
            )
            self._tasks.add(task)

    def as_dict(self) -> dict[str, Any]:
        return super().as_dict() | {"parent_pipeline": dict(self.parent_pipeline)}

    def from_dict(self, data: Mapping[str, Any]) -> None:
        super().from_dict(data)
        self.parent_pipeline = dict(data.get("parent_pipeline") or self.parent_pipeline)


class Pipeline(_Part):
    """Stages that run one after another."""

    _kind = "pipeline"

    def __init__(
        self, name: str | None = None, stages: Stage | Iterable[Stage] = (), **unknown: object
    ) -> None:
        super().__init__(name, unknown, ("name", "stages"))
        self._lock = threading.RLock()
        self._opened = 0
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
        if members:
            self.add_stages(members)

    @property
    def current_stage(self) -> int:
        """Counts from 1, and stays on the last stage at the end."""
        return max(self._opened, min(1, len(self._stages)))

    @property
    def completed(self) -> bool:
        return self.state in states.FINAL

    @property
    def lock(self) -> "threading.RLock":
        return self._lock

    def add_stages(self, stages: Stage | Iterable[Stage]) -> None:
        for stage in self._members(stages, Stage):
            stage.parent_pipeline = {"uid": self.uid, "name": self.name}
            for task in stage.tasks:
                vars(task)["parent_pipeline"] = dict(stage.parent_pipeline)
            self._stages.append(stage)

    def as_dict(self) -> dict[str, Any]:
        return super().as_dict() | {"completed": self.completed}


def _listed(given: Any, kind: type[_Member]) -> list[_Member]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, kind | str) else [given]
