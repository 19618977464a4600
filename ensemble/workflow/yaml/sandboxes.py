"""Finds the tasks that `{{sandbox:...}}` names."""

import contextlib
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from glob import escape
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

from ensemble.workflow import naming, staging, task_paths
from ensemble.workflow.yaml.outline import PipelineCopy, StageCopy
from ensemble.workflow.yaml.placeholders import Problem, Sandbox, Value
from ensemble.workflow.yaml.template import NamedTask
from resource_configs.errors import suggest
from resource_configs.validation import Location

_Item = TypeVar("_Item")
_Pattern = tuple[str, ...]
"""The texts between the stars. A star in a value is text."""
_MOST_NAMES_COMPARED = 2000


class Referrer(NamedTuple):
    """Says where the task that has the placeholder stands: its pipeline, and the position of its stage."""

    pipeline: PipelineCopy
    position: int


class _Names(Generic[_Item]):
    """Finds items by a name or a pattern, and returns them in their original order."""

    def __init__(self, items: Iterable[tuple[str, _Item]]) -> None:
        self._items = list(items)
        self._positions: dict[str, list[int]] = {}
        for position, (name, _) in enumerate(self._items):
            self._positions.setdefault(name, []).append(position)
        self._sorted: dict[int, list[str]] = {}

    def matching(self, pattern: _Pattern) -> list[_Item]:
        if len(pattern) == 1:
            return [self._items[position][1] for position in self._positions.get(pattern[0], ())]
        glob = "*".join(map(escape, pattern))
        names = (name for name in self._near(pattern) if fnmatchcase(name, glob))
        return [self._items[at][1] for at in sorted(at for name in names for at in self._positions[name])]

    def _near(self, pattern: _Pattern) -> list[str]:
        """Returns the names that start or end right, so that a thousand gathers do not each read a million names."""
        way = 1 if len(pattern[0]) >= len(pattern[-1]) else -1
        if way not in self._sorted:
            self._sorted[way] = sorted(name[::way] for name in self._positions)
        names, start = self._sorted[way], pattern[0] if way == 1 else pattern[-1][::-1]
        found = names[bisect_left(names, start) : bisect_left(names, start + "\U0010ffff")]
        return [name[::way] for name in found]

    def names(self) -> Iterable[str]:
        return self._positions


class Sandboxes:
    """Resolves sandbox placeholders to tasks. It reads the tasks' names only in stages that something refers to."""

    def __init__(self, pipelines: Sequence[PipelineCopy]) -> None:
        self._pipelines = pipelines
        self._by_name: _Names[PipelineCopy] | None = None
        self._stages: dict[str, _Names[tuple[int, StageCopy]]] = {}
        self._tasks: dict[str, _Names[NamedTask]] = {}

    def find(
        self, referrer: Referrer | None, piece: Sandbox, values: Mapping[str, str], at: Location
    ) -> list[NamedTask]:
        *outer, stage_name, task_name = (_pattern(name, values) for name in piece.path)
        try:
            stages = [
                (pipeline, *stage)
                for pipeline in self._pipelines_called(outer[0] if outer else None, referrer)
                for stage in self._stages_of(pipeline).matching(stage_name)
            ]
            if not stages:
                pipelines = self._pipelines_called(outer[0] if outer else None, referrer)
                raise _missing(
                    "stage", stage_name, (n for p in pipelines for n in self._stages_of(p).names())
                )
            return self._tasks_called(task_name, stages, referrer, piece.gathers, at)
        except LookupError as error:
            raise Problem(at, f"{piece.written}: {error}", piece.written) from None

    def leave_pipeline(self) -> None:
        """Forgets what was read of a pipeline, which is not needed again unless pipelines name one another."""
        if self._by_name is None:
            self._stages.clear()
            self._tasks.clear()

    def _pipelines_called(self, name: _Pattern | None, referrer: Referrer | None) -> Sequence[PipelineCopy]:
        if name is None:
            if referrer is None and len(self._pipelines) > 1:
                raise LookupError("there are several pipelines. Write pipeline/stage/task.")
            return [referrer.pipeline] if referrer else self._pipelines
        self._by_name = self._by_name or _Names((each.name or each.uid, each) for each in self._pipelines)
        if found := self._by_name.matching(name):
            return found
        raise _missing("pipeline", name, self._by_name.names())

    def _tasks_called(
        self,
        name: _Pattern,
        stages: Sequence[tuple[PipelineCopy, int, StageCopy]],
        referrer: Referrer | None,
        gathers: bool,
        at: Location,
    ) -> list[NamedTask]:
        needs_files = gathers or at[0] in staging.INPUTS
        found, too_late = [], None
        for pipeline, position, stage in stages:
            matches = self._tasks_of(pipeline, stage).matching(name)
            if (
                referrer is None
                or pipeline is not referrer.pipeline
                or not naming.is_too_late(position, referrer.position, needs_files)
            ):
                found += matches
            elif matches:
                too_late = "in this task's own stage" if position == referrer.position else "in a later stage"
        if not found and too_late:
            raise LookupError(
                f"that runs {too_late}, so its files are not there yet. Refer to an earlier stage."
            )
        if not found:
            raise _missing("task", name, (n for p, _, s in stages for n in self._tasks_of(p, s).names()))
        if len(found) > 1 and not gathers:
            raise LookupError(
                f"{len(found):,} tasks go by that name. Give them different names, with their sweep's "
                "placeholders; or add a `*`, to mean them all."
            )
        return found

    def _stages_of(self, pipeline: PipelineCopy) -> _Names[tuple[int, StageCopy]]:
        if pipeline.uid not in self._stages:
            stages = enumerate(pipeline.stages())
            self._stages[pipeline.uid] = _Names((s.name or s.uid, (position, s)) for position, s in stages)
        return self._stages[pipeline.uid]

    def _tasks_of(self, pipeline: PipelineCopy, stage: StageCopy) -> _Names[NamedTask]:
        if stage.uid not in self._tasks:
            self._tasks[stage.uid] = _Names(
                (
                    task.text("name", copy) or uid,
                    NamedTask(
                        naming.Reference(pipeline.uid, stage.uid, uid),
                        _directory(task.text("sandbox", copy), uid),
                        copy.values,
                    ),
                )
                for uid, task, copy in stage.tasks()
            )
        return self._tasks[stage.uid]


def _pattern(name: Sequence[str | Value], values: Mapping[str, str]) -> _Pattern:
    pattern = [""]
    for piece in name:
        first, *others = piece.split("*") if isinstance(piece, str) else [piece.among(values)]
        pattern[-1] += first
        pattern += others
    return tuple(pattern)


def _missing(kind: str, pattern: _Pattern, names: Iterable[str]) -> LookupError:
    name = "*".join(pattern)
    return LookupError(f"there is no {kind} '{name}'. {suggest(name, islice(names, _MOST_NAMES_COMPARED))}")


def _directory(sandbox: str, uid: str) -> str:
    with contextlib.suppress(ValueError):  # It is reported with the task itself.
        sandbox = task_paths.sandbox(sandbox)
    return {"false": ".", "true": uid}.get(sandbox.lower(), sandbox or uid)
