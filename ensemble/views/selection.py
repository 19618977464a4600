"""Finds the tasks that a user names."""

import fnmatch
import re
from collections.abc import Collection, Iterable
from itertools import islice

from ensemble.exceptions import Refused
from ensemble.journal.state import SessionState
from ensemble.journal.task_state import TaskState
from resource_configs.errors import suggest

_NAMES_COMPARED = 5000


def select(state: SessionState, name: str, whole: str = "session") -> list[TaskState]:
    """Returns the tasks that `name` selects, and refuses if there are none.

    It may be a uid, a path, whole parts of a path (`solver`, `forward/solver`), or a pattern (`event-1*`). A refusal
    calls the state `whole`.
    """
    if task := state.tasks.get(name):
        return [task]
    if found := list(state.tasks_at(name)) or _ending_in(state, name) or among(state.tasks.values(), name):
        return found
    tasks = state.tasks.values()
    if _is_pattern(name):
        example = f" Paths look like {next(iter(tasks)).path}." if tasks else ""
        raise Refused(f"the {whole} has no task that matches '{name}'.{example}")
    names = (task.path if "/" in name else task.spec.name or task.spec.uid for task in tasks)
    raise Refused(f"the {whole} has no task '{name}'. {suggest(name, islice(names, _NAMES_COMPARED))}")


def _ending_in(state: SessionState, name: str) -> list[TaskState]:
    """Does as `among` without a walk over the sweeps, if `name` can select their copies only by their own names."""
    stages = {f"/{place.stage_path}/" for place in state.sweeps}
    parts = f"/{name.strip('/')}/"
    if not stages or _is_pattern(name) or any(parts in stage for stage in stages):
        return []
    front, own, _ = parts.rsplit("/", 2)
    paths = (stage[1:] + own for stage in stages if stage.endswith(f"{front}/"))
    found = {
        *among(list(state.in_memory()), name),
        *(task for path in paths for task in state.tasks_at(path)),
    }
    return sorted(found, key=lambda task: task.index)


def among(tasks: Collection[TaskState], name: str) -> list[TaskState]:
    """Returns those of the tasks that `name` selects, if any."""
    parts = f"/{name.strip('/')}/"
    found = [task for task in tasks if parts in f"/{task.path}/" or task.spec.uid == name]
    if found or not _is_pattern(name):
        return found
    matches = re.compile(fnmatch.translate(f"*{parts}*")).match
    return [task for task in tasks if matches(f"/{task.path}/")]


def _is_pattern(name: str) -> bool:
    return any(sign in name for sign in "*?[")


def narrow(tasks: Iterable[TaskState], states: Collection[str], causes: Collection[str]) -> list[TaskState]:
    """Keeps the tasks in one of the states and with one of the causes. An empty collection is no condition."""
    return [
        task
        for task in tasks
        if (not states or task.state in states) and (not causes or (task.cause and task.cause.kind in causes))
    ]
