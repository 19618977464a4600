"""Sums up a workflow's dependencies by entry, for a plan: all copies of one written task make one line."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache

from msgspec import Struct, field

from ensemble.model.graph import Awaited, EntryOrder
from ensemble.workflow.groups import GroupTable
from ensemble.workflow.task_index import TaskIndex

_NUMBER = re.compile(r"\d+(?:\.\d+)?")

EntryOf = Callable[[str], tuple[Hashable, str]]
"""Gives for a task's uid what all copies of its entry have in common, and the entry's name."""


class _Alike(Struct):
    """Collects the texts that count as one."""

    first: str
    general: str
    differ: bool = False
    copies: int = 0
    groups: set[str] = field(default_factory=set)

    def add(self, text: str, copies: int = 1) -> None:
        self.copies += copies
        self.differ = self.differ or text != self.first

    def __str__(self) -> str:
        return self.general if self.differ else self.first


def by_entry(
    index: TaskIndex,
    groups: GroupTable,
    unfilled: Mapping[str, Sequence[str]],
    entry_of: EntryOf | None,
    sizes: Mapping[str, int],
) -> list[EntryOrder]:
    """Returns the entries that come after others. `unfilled` has the written text of each task's dependencies.

    `sizes` has the tasks that stand for whole sweeps.
    A script has no entries, and no `entry_of`. There, names that differ only in their numbers count as one.
    """

    def name(uid: str) -> str:
        pipeline, stage, _ = index.position_of(uid)
        return "/".join(filter(None, (index.pipelines[pipeline].name, stage.name, index.name(uid))))

    @cache
    def members(group: str) -> str:
        """Names the `Task` objects of a group."""
        names = [name(uid) if uid in index.tasks else uid for uid in groups.of(group)]
        if len({_general(each) for each in names}) > 1:
            return f"{_general(names[0])} and others"
        parts = zip(*(each.split("/") for each in names), strict=True)
        return "/".join(_general(alike[0]) if len(set(alike)) > 1 else alike[0] for alike in parts)

    entries: dict[Hashable, tuple[_Alike, dict[tuple[str, bool], _Alike]]] = {}
    for uid, texts in unfilled.items():
        key, text = entry_of(uid) if entry_of else (_general(name(uid)), name(uid))
        if key not in entries:
            entries[key] = _Alike(text, _general(text)), {}
        copies, awaited = entries[key]
        copies.add(text, sizes.get(uid, 1))
        for dependency, written in zip(index.tasks[uid][0].after, texts, strict=True):
            text = written or members(dependency.group)
            general = text if entry_of else _general(text)
            if (alike := awaited.get((general, dependency.implied))) is None:
                alike = awaited[general, dependency.implied] = _Alike(text, general)
            alike.add(text)
            alike.groups.add(dependency.group)

    @cache
    def size(names: frozenset[str]) -> int:
        if len(names) == 1:
            return len(groups.of(min(names)))
        return len({uid for group in names for uid in groups.of(group)})

    return [
        EntryOrder(
            str(copies),
            copies.copies,
            [Awaited(str(each), size(frozenset(each.groups)), key[1]) for key, each in awaited.items()],
        )
        for copies, awaited in entries.values()
        if awaited
    ]


def _general(name: str) -> str:
    return _NUMBER.sub("*", name)
