"""Reads, compares and cuts sweeps by their columns, without making a `TaskSpec` of each copy."""

from collections.abc import Container, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, groupby, product
from math import prod
from typing import TypeVar

from msgspec.structs import replace

from ensemble.model.sweep import Axis, Column, Numbers, filler
from ensemble.model.task import StageSpec, Sweep, SweptTasks, TaskSpec

_Part = TypeVar("_Part")


def counted_uids(first: str, count: int) -> Sequence[str]:
    """Returns so many uids, which count on from the `first` as those of a sweep do."""
    if count == 1:
        return (first,)
    return _counted_uids(first, count)


@lru_cache(maxsize=8)  # An incremental run asks a dozen times for the same.
def _counted_uids(first: str, count: int) -> tuple[str, ...]:
    return tuple(each_uid(first, count))


def uids_of(sweep: Sweep) -> Sequence[str]:
    return counted_uids(sweep.model.uid, sweep.size)


def each_uid(first: str, count: int) -> Iterator[str]:
    """Yields the `counted_uids` of a sweep, and keeps none."""
    prefix = first.rstrip("0123456789")
    start, digits = int(first[len(prefix) :]), len(first) - len(prefix)
    return map(f"{prefix.replace('%', '%%')}%0{digits}d".__mod__, range(start, start + count))


def later_uid(first: str, steps: int) -> str:
    """Returns the uid that a sweep's copy has so many steps after the `first`."""
    prefix = first.rstrip("0123456789")
    return prefix + str(int(first[len(prefix) :]) + steps).zfill(len(first) - len(prefix))


def models_in(stage: StageSpec) -> Iterator[tuple[TaskSpec, Sequence[str]]]:
    """Yields the model of each sweep with its copies' uids, and each other task with its own."""
    if isinstance(stage.tasks, SweptTasks):
        return ((each.model, counted_uids(each.model.uid, each.size)) for each in stage.tasks.sweeps)
    return ((task, (task.uid,)) for task in stage.tasks)


def uids_in(stage: StageSpec) -> list[str]:
    if isinstance(stage.tasks, SweptTasks):
        return [uid for _, uids in models_in(stage) for uid in uids]
    return [task.uid for task in stage.tasks]


def sweeps_in(stage: StageSpec) -> Iterable[Sweep]:
    """Returns a stage's tasks as sweeps, however it holds them."""
    return stage.tasks.sweeps if isinstance(stage.tasks, SweptTasks) else map(Sweep, stage.tasks)


def rows(sweep: Sweep) -> Iterator[tuple[str, ...]]:
    """Yields each copy's value of each column."""
    axes = [zip(*axis, strict=True) for axis in sweep.axes]
    return axes[0] if len(axes) == 1 else (sum(row, ()) for row in product(*axes))


def parts(sweep: Sweep, part: _Part) -> list[_Part]:
    """Returns each copy's version of a part of the model, such as its name."""
    fill = filler(part) if sweep.axes else None
    return list(map(fill, rows(sweep))) if fill else [part] * sweep.size


def cut(sweep: Sweep, start: int, stop: int, uid: str = "") -> Iterator[Sweep]:
    """Yields sweeps with just the copies from `start` to before `stop`. Their uids count on from `uid`, if given."""
    uid = uid or sweep.uid(start)
    if stop - start == 1:
        yield Sweep(replace(sweep.copy(start), uid=uid))
        return
    renamed, position = replace(sweep, model=replace(sweep.model, uid=uid)), 0
    for axes in _boxes(sweep.axes, start, stop):
        yield (box := replace(sweep, model=replace(sweep.model, uid=renamed.uid(position)), axes=axes))
        position += box.size


def only(sweep: Sweep, uids: Container[str]) -> Iterator[Sweep]:
    """Yields sweeps that have just those of the copies that have these uids."""
    start = 0
    for is_wanted, run in groupby(counted_uids(sweep.model.uid, sweep.size), uids.__contains__):
        stop = start + len(list(run))
        if is_wanted:
            yield from cut(sweep, start, stop)
        start = stop


def equal_copies(old: Iterable[Sweep], new: Iterable[Sweep]) -> set[str]:
    """Returns the uids whose copies have the same model and the same values on both sides.

    Those are equal. Others may be too, such as a copy that one side has as a task by itself.
    """
    before: dict[str, tuple[int, tuple[str, ...]]] = {}
    models: dict[Sweep, int] = {}

    def described(sweep: Sweep) -> Iterator[tuple[str, tuple[int, tuple[str, ...]]]]:
        model = models.setdefault(replace(sweep, model=replace(sweep.model, uid=""), axes=()), len(models))
        uids = counted_uids(sweep.model.uid, sweep.size)
        return zip(uids, ((model, row) for row in rows(sweep)), strict=True)

    stored = {sweep.model.uid: sweep for sweep in old if sweep.axes}
    found: set[str] = set()
    others = []
    for sweep in (each for each in new if each.axes):
        if stored.get(sweep.model.uid) == sweep:
            del stored[sweep.model.uid]
            found.update(counted_uids(sweep.model.uid, sweep.size))
        else:
            others.append(sweep)
    for sweep in stored.values() if others else ():
        before.update(described(sweep))
    found.update(uid for uid, now in chain.from_iterable(map(described, others)) if before.get(uid) == now)
    return found


def _boxes(axes: tuple[Axis, ...], start: int, stop: int) -> Iterator[tuple[Axis, ...]]:
    """Yields axes whose products, one after the other, are a range of the product of these."""
    if not axes:
        yield ()
        return
    outer, inner = axes[0], axes[1:]
    size = prod(len(axis[0]) for axis in inner)
    while start < stop:
        row, offset = divmod(start, size)
        if whole := 0 if offset else (stop - start) // size:
            yield tuple(_cut(column, row, row + whole) for column in outer), *inner
            start += whole * size
        else:
            single = tuple(_cut(column, row, row + 1) for column in outer)
            length = min(size - offset, stop - start)
            yield from ((single, *rest) for rest in _boxes(inner, offset, offset + length))
            start += length


def _cut(column: Column, start: int, stop: int) -> Column:
    if isinstance(column, Numbers):
        return replace(column, first=column.first + start * column.step, size=stop - start)
    return column[start:stop]
