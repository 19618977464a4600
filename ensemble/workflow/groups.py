"""Keeps the groups of tasks that others come after."""

from collections.abc import Iterable, Sequence

from ensemble.model.graph import group_name, members_of


class GroupTable:
    """Names groups, and answers questions about a large one without reading it again for each task that asks."""

    def __init__(self) -> None:
        self.members: dict[str, tuple[str, ...]] = {}
        self._sets: dict[str, frozenset[str]] = {}
        self._sizes: dict[tuple[str, ...], int] = {}

    def add(self, uids: Sequence[str]) -> str:
        """Returns the name of the group of these tasks, which are all different."""
        name = group_name(uids)
        if len(uids) > 1:
            self.members.setdefault(name, tuple(uids))
        return name

    def of(self, group: str) -> Sequence[str]:
        return members_of(group, self.members)

    def has(self, group: str, uid: str) -> bool:
        if group not in self.members:
            return group == uid
        if group not in self._sets:
            self._sets[group] = frozenset(self.members[group])
        return uid in self._sets[group]

    def size(self, groups: Iterable[str]) -> int:
        """Returns how many different tasks these groups have."""
        # The largest come first: they are the ones that many tasks have in common, and are counted once for all.
        counted: tuple[str, ...] = ()
        size = 0
        for group in sorted(groups, key=lambda group: (-len(self.of(group)), group)):
            earlier, counted = counted, (*counted, group)
            if counted not in self._sizes:
                new = (not any(self.has(each, uid) for each in earlier) for uid in self.of(group))
                self._sizes[counted] = size + (sum(new) if earlier else len(self.of(group)))
            size = self._sizes[counted]
        return size
