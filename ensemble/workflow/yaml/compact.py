"""Compiles a swept entry to a `Sweep`: once, with stand-ins for its values, as far as that gives the same.

Where compiling looks into the values of an axis, as it does for a number or for a path with directories, the entry
is compiled for each of those values. Whatever goes wrong, it is then compiled copy by copy, which names the copy.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, combinations, product
from math import prod
from posixpath import normpath
from typing import cast

from ensemble.model import task as model
from ensemble.model.sweep import Column, Numbers
from ensemble.model.task import TaskSpec
from ensemble.workflow import staging
from ensemble.workflow.sweeps.folding import fold
from ensemble.workflow.sweeps.marks import MARK, Marks, is_file_name
from ensemble.workflow.yaml.document import SWITCHES
from ensemble.workflow.yaml.placeholders import Piece, Problem, Sandbox, Value
from ensemble.workflow.yaml.stand_ins import StandIn, ValuesNeeded
from ensemble.workflow.yaml.sweep import Sweep
from ensemble.workflow.yaml.tasks import TaskTemplate
from ensemble.workflow.yaml.template import field_at
from resource_configs.mistakes import Location
from resource_configs.regexes import regex

_STEPS = ("pre_exec", "post_exec")
_TEXTS = ("command", "executable", "prefix", "arguments", "environment", "pre_launch", "post_launch", *_STEPS)
_PATHS = (
    "sandbox", "workdir", "stdout", "stderr", "creates", "depends_on_files", "templates",
    *staging.INPUTS, *staging.OUTPUTS,
)  # fmt: skip
_DEPENDS_ON_THE_NAME = regex(rf"(?:\A~[^/]*|\(.*){MARK.pattern}|{MARK.pattern}.*\.\.", re.DOTALL)
"""Matches a path in which a value names a user, or a link that `..` leaves, or may make it look like a pattern."""


class CompactEntry:
    """Compiles all copies of one entry in one stage."""

    def __init__(
        self,
        task: TaskTemplate,
        sweep: Sweep,
        outer: Mapping[str, str],
        compile_copy: Callable[[int, Mapping[str, str], bool], TaskSpec],
        make_room: Callable[[int], None],
    ) -> None:
        """`compile_copy` takes a position, the values, and whether there are stand-ins among them.

        `make_room` is told how many copies are about to be compiled.
        """
        self._task, self._sweep, self._outer = task, sweep, outer
        self._compile_copy, self._make_room = compile_copy, make_room
        self._sizes = [axis.size for axis in sweep.axes]
        self._known: dict[str, StandIn] = {}
        self._stand_ins = [
            tuple(StandIn(column, at, self._known) for column in axis.columns)
            for at, axis in enumerate(sweep.axes)
        ]
        self._axes: list[dict[str, Column]] = [{} for _ in sweep.axes]

    def compile(self) -> Sequence[model.Sweep | TaskSpec]:
        whole = range(len(self._sizes))
        needed = {each.axis for each in self._known.values() if not _can_be_stored(each.column)}
        while True:
            try:
                return fold(self._axes, self._sizes, needed, self._rows)
            except ValuesNeeded as error:
                needed.add(error.axis)
            except Problem:
                if needed.issuperset(whole):
                    raise
                needed.update(whole)

    def _rows(self, run: range) -> list[TaskSpec]:
        axes, step = self._sweep.axes, prod(self._sizes[run.stop :])
        self._make_room(prod(self._sizes[run.start : run.stop]))
        self._task.forget()
        has_stand_ins = len(run) < len(axes)
        choices = (axes[at].rows() if at in run else [own] for at, own in enumerate(self._stand_ins))
        tasks = []
        for number, row in enumerate(product(*choices)):
            values = dict(zip(self._sweep.names, chain(*row), strict=True), **self._outer)
            if has_stand_ins:
                self._check_values(values)
            tasks.append(task := self._compile_copy(number * step, values, has_stand_ins))
            if has_stand_ins:
                self._check_compiled(task, values)
        for each in self._known.values():
            self._axes[each.axis][each] = each.column
        return tasks

    def _check_values(self, values: Mapping[str, str]) -> None:
        """Raises `ValuesNeeded` if a field would look into the values of a stand-in."""
        for template in self._task.templates.values():
            for pieces, at, _ in template.texts:
                for piece in pieces:
                    if isinstance(piece, Sandbox):
                        _need(chain(*piece.path), values)
                field = field_at(at)
                if template.has_open_keys:
                    _need(pieces, values)
                elif field == "name":
                    _require(pieces, values, _has_no_slash)
                elif field in _PATHS or _is_file_of_results(at):
                    _path(pieces, values)
                    if field == "sandbox":
                        _require(pieces, values, _is_no_part_of_a_switch)
                elif field not in _TEXTS:
                    _need(pieces, values)
                elif field in _STEPS and self._task.has_requirements:
                    _require(
                        pieces, values, _has_no_letter
                    )  # The variables that they name decide `exec_scope`.

    def _check_compiled(self, task: TaskSpec, values: Mapping[str, str]) -> None:
        """Raises `ValuesNeeded` if a copy might be refused, or have other files."""
        for text in (task.recipe.prefix, *(program.executable for program in task.recipe.programs)):
            if found := MARK.match(text.lstrip()):
                self._known[found[0]].require(_begins_a_command)
        named = {normpath(_path(mention.pieces, values)) for mention in self._task.mentions()}
        if any(map(MARK.search, named)):
            marks = Marks([{word: each.column for word, each in self._known.items()}])
            for one, other in combinations(named, 2):
                if marks.may_become_equal(one, other):
                    raise ValuesNeeded(self._known[MARK.findall(one + other)[0]].axis)


def _can_be_stored(column: Column) -> bool:
    return not isinstance(column, Numbers) or abs(column.first) + abs(column.step) * column.size < 2**63


def _is_file_of_results(at: Location) -> bool:
    return at[0] == "results" and (len(at) == 1 or at[2:] == ("file",))


def _stand_ins(pieces: Iterable[Piece], values: Mapping[str, str]) -> Iterator[StandIn]:
    for piece in pieces:
        if isinstance(piece, Value) and isinstance(values.get(piece.name), StandIn):
            yield cast(StandIn, piece.among(values))


def _need(pieces: Iterable[Piece], values: Mapping[str, str]) -> None:
    for each in _stand_ins(pieces, values):
        raise ValuesNeeded(each.axis)


def _require(pieces: Iterable[Piece], values: Mapping[str, str], holds: Callable[[str], object]) -> None:
    for each in _stand_ins(pieces, values):
        each.require(holds)


def _path(pieces: Sequence[Piece], values: Mapping[str, str]) -> str:
    """Returns a path's text, or raises `ValuesNeeded` unless its form is the same in all copies."""
    _require(pieces, values, is_file_name)
    text = ""
    for piece in pieces:
        with suppress(KeyError):  # The value is that of a task which the entry gathers.
            text += (
                piece if isinstance(piece, str) else piece.among(values) if isinstance(piece, Value) else "/"
            )
    if _DEPENDS_ON_THE_NAME.search(text):
        _need(pieces, values)
    return text


def _has_no_slash(value: str) -> bool:
    return "/" not in value


def _has_no_letter(value: str) -> bool:
    return not value.strip("-.0123456789")


def _is_no_part_of_a_switch(value: str) -> bool:
    return not any(value.lower() in switch for switch in SWITCHES)


def _begins_a_command(value: str) -> bool:
    return value.lstrip()[:1] not in ("", "-")
