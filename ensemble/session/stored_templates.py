"""Gives a session its own copy of each template, so that no later edit reaches a task that has been submitted."""

from collections.abc import Iterator

import msgspec

from ensemble.model.sweep import has_mark
from ensemble.model.task import Sweep, TaskSpec
from ensemble.session.directory import Session

FOLDER = "templates"
CONTENTS: dict[str, tuple[bytes, int]] = {}
"""The bytes and the mode of each template that this process has read and checked, by its path in a session."""


def store(session: Session, work: object) -> None:
    """Writes the templates of all tasks in `work`, which is records or a request. Raises `OSError`."""
    if not CONTENTS:
        return
    used = {each.source.path for task in _tasks_in(work) for each in task.inputs if each.filling}
    for name in used & CONTENTS.keys():
        if not (path := session.directory / name).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            session.host.disk.write_whole(path, *CONTENTS[name], durable=True)


def _tasks_in(work: object) -> Iterator[TaskSpec]:
    if isinstance(work, TaskSpec):
        yield work
    elif isinstance(work, Sweep):
        differ = any(each.filling and has_mark(each.source.path) for each in work.model.inputs)
        yield from work.copies() if differ else (work.model,)
    elif isinstance(work, msgspec.Struct):
        yield from _tasks_in(msgspec.structs.astuple(work))
    elif isinstance(work, list | tuple | dict):
        for item in work.values() if isinstance(work, dict) else work:
            yield from _tasks_in(item)
