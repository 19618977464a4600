"""Defines the fields `after` and `after_at_least`, and what a spec holds until `resolver.py` has resolved them."""

import copy
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, MutableSequence, Sequence
from fractions import Fraction
from math import ceil
from typing import Annotated, Any, Literal, Protocol
from weakref import WeakValueDictionary

from ensemble.model.task import Dependency
from ensemble.text import count
from ensemble.workflow.patterns import Pattern
from resource_configs.checkers import PlainValidator, WithJsonSchema
from resource_configs.mistakes import Location, WrongType, short_repr
from resource_configs.validation import check_shell_text

FEW_ENTRIES = 8
"""A longer list is shared among the tasks that have it, and the tasks that it names become one group."""


class HasUid(Protocol):
    @property
    def uid(self) -> str: ...


class _Uid(str):
    """Stands for a `Task` in a pickle or a deep copy, which would otherwise follow a whole chain of them."""

    __slots__ = ()

    @property
    def uid(self) -> str:
        return str(self)


Entry = str | Pattern | HasUid


class Entries:
    """Holds the checked entries of an `after`. It never changes, so any number of tasks can share it."""

    __slots__ = ("__weakref__", "items", "source")

    def __init__(self, items: Sequence[Any], source: object = None) -> None:
        self.items = items
        self.source = source
        """A copy of the long collection that they were given in."""

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Entries, ([_Uid(each.uid) if hasattr(each, "uid") else each for each in self.items],)


_NONE = Entries([])
_long_lists: WeakValueDictionary[tuple[int, int, int], Entries] = WeakValueDictionary()
"""By their length, and the ids of their first entry and of their last one, or of the set itself."""


def entries_of(value: object) -> Entries:
    """Checks a value of `after`, and returns its entries as they are now."""
    if isinstance(value, After):
        return value.entries
    if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
        value = [value]
    given = value if isinstance(value, list | tuple | set | frozenset) else list(value)
    if len(given) <= FEW_ENTRIES:
        return Entries(_checked(given))
    key = (len(given), id(next(iter(given))), id(given[-1] if isinstance(given, list | tuple) else given))
    known = _long_lists.get(key)
    # It may have been changed since. Comparing it takes far less time than checking it would, and no memory.
    if known is None or not (known.source is given or known.source == given):
        known = _long_lists[key] = Entries(_checked(given), copy.copy(given))
    return known


def _checked(given: Collection[Any]) -> list[Any]:
    for entry in given:
        if isinstance(entry, str):
            check_shell_text(entry)
        elif hasattr(entry, "uid") and not (
            isinstance(entry, Mapping) or hasattr(entry, "add_done_callback")
        ):
            raise WrongType(f"expected tasks, not {entry!r}. For all tasks of a stage, give its `tasks`")
        elif not (isinstance(entry, Pattern) or hasattr(entry, "uid")):
            raise WrongType(f"expected a task's name, a pattern or a Task, not {short_repr(entry)}")
    return sorted(given, key=text_of) if isinstance(given, set | frozenset) else list(given)


def text_of(entry: Entry) -> str:
    return str(getattr(entry, "uid", entry))


class After(MutableSequence[Any]):
    """Is the list that a task's `after` gives. It shares its entries with other tasks until it is changed."""

    __slots__ = ("_own", "_shared")

    def __init__(self, entries: Entries = _NONE) -> None:
        self._shared = entries
        self._own: list[Any] | None = None

    @property
    def entries(self) -> Entries:
        if self._own is not None:
            self._shared, self._own = entries_of(self._own), None
        return self._shared

    @property
    def _items(self) -> Sequence[Any]:
        return self._shared.items if self._own is None else self._own

    def _to_change(self) -> list[Any]:
        if self._own is None:
            self._own = list(self._shared.items)
        return self._own

    def __len__(self) -> int:
        return len(self._shared.items if self._own is None else self._own)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def __getitem__(self, index: Any) -> Any:
        return self._items[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        self._to_change()[index] = value

    def __delitem__(self, index: Any) -> None:
        del self._to_change()[index]

    def insert(self, index: int, value: Any) -> None:
        self._to_change().insert(index, value)

    def __add__(self, other: Iterable[Any]) -> list[Any]:
        return [*self, *other]

    def __radd__(self, other: Iterable[Any]) -> list[Any]:
        return [*other, *self]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, After | list | tuple) and len(self) == len(other) and [*self] == [*other]

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return repr([*self])

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return After, (self.entries,)


def _at_least(value: object) -> int | str | None:
    if value is None:
        return None
    text = str(value).strip()
    if re.fullmatch(r"[0-9]{1,9}", text):
        return int(text)
    if not (found := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})?) *%", text)):
        raise WrongType(
            f"expected a count, such as 9, or a percentage, such as '90%', not {short_repr(value)}"
        )
    if Fraction(found[1]) > 100:
        raise ValueError(f"{text} is more than all of them; give at most 100%")
    return f"{found[1]}%"


def count_of(at_least: int | str, total: int, may_grow: bool = False) -> int:
    """Returns what an `after_at_least` asks of so many tasks. Raises `ValueError` if they could never do."""
    if not total:
        raise ValueError("this task comes after no other. Name those that it counts under `after`.")
    if isinstance(at_least, str):
        return ceil(Fraction(at_least.removesuffix("%")) * total / 100)
    if at_least > total and not may_grow:
        raise ValueError(f"it is {at_least:,}, and this task comes after {count(total, 'task')}. Lower it.")
    return at_least


AfterField = Annotated[
    Any,
    PlainValidator(lambda value: After(entries_of(value))),
    WithJsonSchema({"type": "array", "items": {"type": "string"}}),
]
AtLeast = Annotated[
    int | str | None, PlainValidator(_at_least), WithJsonSchema({"type": ["number", "string"]})
]


class Wanted(Dependency, frozen=True, gc=False):
    """Holds a task's `after` and `after_at_least` as they were given."""

    entries: Entries = _NONE
    at_least: int | str | None = None


Kind = Literal["own_stage", "files", "path"]
"""`files` and `path` reach into another pipeline. A task waits for `files`, and not for a mere `path`."""


class Referred(Dependency, frozen=True, gc=False):
    """Holds the tasks that a reference to their sandboxes has named, where that may imply `after`."""

    uids: tuple[str, ...] = ()
    kind: Kind = "files"
    unfilled: str = ""
    at: Location = ()
    """Where it is among the task's fields."""
