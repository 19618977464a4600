"""Reads a YAML value with placeholders once, and fills it in for each copy."""

import glob
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from posixpath import basename
from typing import Any, Literal, NamedTuple

from ensemble.workflow import naming, staging
from ensemble.workflow.fields import Mixed
from ensemble.workflow.patterns import Pattern
from ensemble.workflow.yaml import named_files, placeholders, shellrisks
from ensemble.workflow.yaml.placeholders import Piece, Problem, Sandbox, Value
from ensemble.workflow.yaml.shellquote import ShellText, Unsafe
from ensemble.workflow.yaml.stand_ins import StandIn
from launch_methods.recipe import Part
from resource_configs.checkers import Checker, checker
from resource_configs.errors import suggest
from resource_configs.mistakes import Location, short_repr
from resource_configs.regexes import regex
from resource_configs.validation import as_list, check_shell_text

_Kind = Literal["plain", "shell", "word", "code", "staging", "glob", "pattern", "after"]
"""`word` is an argument or a variable's value; `code` is an argument that a shell will read."""

_SHELL = ("command", "executable", "prefix", "pre_exec", "post_exec", "pre_launch", "post_launch", "setup")
_STAGING = (*staging.INPUTS, *staging.OUTPUTS, "templates", "shared_data", "outputs")
_KINDS: dict[str, _Kind] = {
    **dict.fromkeys(_SHELL, "shell"),
    **dict.fromkeys(_STAGING, "staging"),
    **dict.fromkeys(("arguments", "environment"), "word"),
    "glob": "glob",
    "after": "after",
}
_SYNTAXES: dict[str, named_files.Syntax] = {
    **dict.fromkeys(_SHELL, "shell"),
    **dict.fromkeys(("command", "executable"), "command"),
    **dict.fromkeys(("arguments", "environment"), "word"),
    **dict.fromkeys(("link_input_data", "copy_input_data"), "staging"),
}
_SECTIONS = ("rank_groups", "resource")
"""Fields that hold fields."""
_OUTPUT_FILE = regex(rf"/(?:{'|'.join(naming.OUTPUT_NAMES)})\s*(?:>|$)")


class NamedTask(NamedTuple):
    """A task that a placeholder names."""

    uids: naming.Reference
    directory: str
    values: Mapping[str, str]


Find = Callable[[Sandbox, Mapping[str, str], Location], Sequence[NamedTask]]


@dataclass(slots=True)
class Copy:
    """Holds what the placeholders mean for one copy of a task."""

    values: Mapping[str, str]
    offered: Sequence[str] = ()
    """Names that would have a value too, had the file used them: the other columns of a table."""
    find: Find | None = None
    gathered: NamedTask | None = None

    def value(self, piece: Value, at: Location) -> str:
        if not piece.parts and (value := self.values.get(piece.name)) is not None:
            return value
        try:
            return piece.among(self.values)
        except KeyError:
            known = [name for name in (*self.values, *self.offered) if placeholders.NAME.fullmatch(name)]
            advice = suggest(piece.name, known) if known else "Give it one under `sweep` or `variables`."
            raise Problem(at, f"{piece.written} has no value here. {advice}", piece.written) from None

    def targets(self, piece: Sandbox, at: Location) -> Sequence[NamedTask]:
        if self.find is None:
            raise Problem(at, _misplaced(piece), piece.written)
        if piece.gathers and self.gathered:
            return [self.gathered]
        for name in piece.path:
            for part in name:
                if isinstance(part, Value):
                    self.value(part, at)
        return self.find(piece, self.values, at)


_Fill = Callable[[Copy], Any]


class Template:
    """Turns a YAML value into the function `fill`, which gives that value for one copy.

    `key` is the field that `data` is the value of, and says how values go in.
    """

    def __init__(self, data: object, at: Location, key: str = "", command: object = "") -> None:
        self.names: set[str] = set()
        self.values: set[Value] = set()
        self.sandboxes: list[tuple[Sandbox, Location]] = []
        self.has_open_keys = False
        self.texts: list[tuple[list[Piece], Location, str]] = []
        """Its texts that have placeholders, each with its place. An argument also has the words before it."""
        self.fill = self._field(data, at, key, command)

    def advice_on_paths(self, copy: Copy) -> str:
        """Says how to leave out the directories, if one of its values is a path. It is for a name, which has no `/`."""
        paths = [piece.name for piece in self.values if "/" in piece.among(copy.values)]
        return (
            f" For a file's name without its directory and suffix, write {{{{{min(paths)}.stem}}}}."
            if paths
            else ""
        )

    def mentions(self, path_names: Collection[str]) -> Iterator[named_files.Mention]:
        """Yields the paths that begin with one of these placeholders, where a task may read them."""
        for pieces, at, before in self.texts:
            if syntax := _SYNTAXES.get(field_at(at)):
                yield from named_files.mentions(pieces, syntax, path_names, before)

    def _field(self, data: Any, at: Location, key: str, command: object) -> _Fill:
        kind = _KINDS.get(key, "plain")
        if data is not None and (key == "arguments" or kind == "staging"):
            return self._entries(data, at, key, command)
        if key in _SECTIONS and isinstance(data, list):
            return _list([self._field(item, (*at, i), key, command) for i, item in enumerate(data)])
        if key in _SECTIONS and isinstance(data, dict):
            command = data.get("command") or data.get("executable") or command
            fields = {name: self._field(item, (*at, name), name, command) for name, item in data.items()}
            return lambda copy: {name: fill(copy) for name, fill in fields.items()}
        if key == "results" and isinstance(data, dict):
            kind = "pattern"
        known = len(self.sandboxes)
        fill = self._value(data, at, kind)
        for piece, place in self.sandboxes[known:]:
            if kind == "word" and piece.gathers:
                message = f"{piece.written} stands for several tasks, and a variable has one value."
                raise Problem(place, f"{message} Use it in `arguments`, staging or a command.", piece.written)
        return fill

    def _value(self, data: Any, at: Location, kind: _Kind, before: str = "") -> _Fill:
        if isinstance(data, list):
            return _list([self._value(item, (*at, i), kind) for i, item in enumerate(data)])
        if isinstance(data, dict):
            self.has_open_keys |= any("{{" in key for key in data)
            if kind == "pattern" and len(at) > 1:  # A result's `file` and `match`.
                parts = {
                    k: self._value(v, (*at, k), kind if k == "match" else "plain") for k, v in data.items()
                }
                return lambda copy: {key: fill(copy) for key, fill in parts.items()}
            pairs = [
                (self._value(k, (*at, k), "plain"), self._value(v, (*at, k), kind)) for k, v in data.items()
            ]
            return lambda copy: _mapping(pairs, copy, at)
        if not isinstance(data, str) or "{{" not in data:
            return lambda copy: data
        try:
            pieces = placeholders.parse(check_shell_text(data), at)
        except ValueError as error:
            raise Problem(at, f"{error}.") from None
        if len(pieces) == 1:
            return lambda copy: pieces[0]
        if kind == "staging":
            pieces = _with_targets(pieces, is_target=at[-1] == "target")
        self.texts.append((pieces, at, before))
        for piece in pieces:
            if isinstance(piece, Value):
                self.names.add(piece.name)
                self.values.add(piece)
            elif isinstance(piece, Sandbox) and kind in ("plain", "glob", "pattern", "after"):
                raise Problem(at, _misplaced(piece), piece.written)
            elif isinstance(piece, Sandbox):
                self.sandboxes.append((piece, at))
        if kind == "pattern":
            return _pattern(pieces, at)
        if kind == "after":
            return _task_pattern(data, pieces, at)
        if kind == "shell":
            return _shell(pieces, at)
        if kind == "glob":
            return _glob(pieces, at)
        return _plain(pieces, at) if kind == "plain" else _word(pieces, at, kind)

    def _entries(self, data: Any, at: Location, key: str, command: object) -> _Fill:
        """Reads a list in which an entry with a `*` reference is repeated for each task that it matches."""
        items: Any = as_list(data)
        before = command.split() if isinstance(command, str) else []
        code = shellrisks.code_among([*before, *map(str, items)]) if key == "arguments" else ()
        entries = []
        for index, item in enumerate(items):
            place = (*at, index) if isinstance(data, list) else at
            known = len(self.sandboxes)
            kind = "code" if len(before) + index in code else _KINDS[key]
            words = [*before, *items[max(0, index - 3) : index], ""] if key == "arguments" else []
            fill = self._value(item, place, kind, " ".join(map(str, words)))
            gathers = {piece.path: piece for piece, _ in self.sandboxes[known:] if piece.gathers}
            if len(gathers) > 1:
                raise Problem(place, "this entry has two different references with `*`. Make two entries.")
            entries.append((fill, next(iter(gathers.values()), None), place))
        if not any(piece for _, piece, _ in entries):
            return _list([fill for fill, _, _ in entries])

        def fill_all(copy: Copy) -> list[Any]:
            filled = []
            for fill, piece, place in entries:
                filled += _gather(fill, piece, copy, place, key) if piece else [fill(copy)]
            return filled

        return fill_all


def field_at(at: Location) -> str:
    """Returns the field that a text belongs to, also where that is inside one of the `_SECTIONS`."""
    return str(at[0] if at[0] not in _SECTIONS else next((p for p in at[1:] if isinstance(p, str)), ""))


def _misplaced(piece: Sandbox) -> str:
    return f"{piece.written} works only in staging lists, `arguments`, `environment` and a task's shell text."


def _list(items: Sequence[_Fill]) -> _Fill:
    return lambda copy: [fill(copy) for fill in items]


def _mapping(pairs: Sequence[tuple[_Fill, _Fill]], copy: Copy, at: Location) -> dict[str, Any]:
    filled = {key(copy): value(copy) for key, value in pairs}
    if len(filled) < len(pairs):
        raise Problem(at, "two of these keys become the same. Keep one of them.")
    return filled


def _plain(pieces: Sequence[Piece], at: Location) -> _Fill:
    kept = [piece for piece in pieces if piece and not isinstance(piece, Sandbox)]
    return lambda copy: "".join([p if isinstance(p, str) else copy.value(p, at) for p in kept])


def _glob(pieces: Sequence[Piece], at: Location) -> _Fill:
    kept = [piece for piece in pieces if not isinstance(piece, Sandbox)]
    return lambda copy: "".join([p if isinstance(p, str) else glob.escape(copy.value(p, at)) for p in kept])


def _pattern(pieces: Sequence[Piece], at: Location) -> _Fill:
    """Fills a regular expression, in which a value matches itself, unless it is the whole expression."""
    kept = [piece for piece in pieces if piece and not isinstance(piece, Sandbox)]
    if len(kept) == 1:
        return _plain(pieces, at)
    return lambda copy: "".join([p if isinstance(p, str) else re.escape(copy.value(p, at)) for p in kept])


def _with_targets(pieces: Sequence[Piece], is_target: bool) -> list[Piece]:
    """Marks the references that stand behind the `>` of a staging entry."""
    marked: list[Piece] = []
    for piece in pieces:
        is_target = is_target or (isinstance(piece, str) and ">" in piece)
        marked.append(piece._replace(is_target=is_target) if isinstance(piece, Sandbox) else piece)
    return marked


def _task_pattern(written: str, pieces: Sequence[Piece], at: Location) -> _Fill:
    names: list[list[str | Value]] = [[]]
    for piece in pieces:
        if isinstance(piece, Value):
            names[-1].append(piece)
        elif isinstance(piece, str):
            first, *others = piece.split("/")
            names[-1].append(first)
            names += ([other] for other in others)
    needed = [piece for piece in pieces if isinstance(piece, Value)]

    def fill(copy: Copy) -> Pattern:
        for piece in needed:
            copy.value(piece, at)  # It refuses one that has no value.
        return Pattern(tuple(placeholders.name_pattern(name, copy.values) for name in names), written)

    return fill


def _word(pieces: Sequence[Piece], at: Location, kind: _Kind) -> _Fill:
    kept = [Part(piece, literal=False) if isinstance(piece, str) else piece for piece in pieces if piece]
    # Staging knows STDOUT and STDERR only for a task that is named as in EnTK.
    by_uids = kind == "staging" and any(
        isinstance(piece, Sandbox) and isinstance(after, str) and _OUTPUT_FILE.match(after)
        for piece, after in pairwise(pieces)
    )
    if by_uids and at[0] == "outputs":
        raise Problem(at, "only a task's own lists know STDOUT and STDERR. Use `download_output_data` there.")

    def fill(copy: Copy) -> Mixed:
        parts = []
        for piece in kept:
            if isinstance(piece, Part):
                parts.append(piece)
            elif isinstance(piece, Value):
                value = copy.value(piece, at)
                if kind == "code" and isinstance(value, StandIn):
                    value.require(shellrisks.SECOND_SHELL.allowed.fullmatch)
                if kind == "code" and not shellrisks.SECOND_SHELL.allowed.fullmatch(value):
                    raise _unsafe(piece, copy, at, shellrisks.SECOND_SHELL.reason)
                parts.append(Part(value, literal=True))
            else:
                parts += _path(copy.targets(piece, at)[0], by_uids)
        return Mixed(parts)

    return fill


def _path(target: NamedTask, by_uids: bool) -> Iterable[Part]:
    return [Part(str(target.uids), literal=False)] if by_uids else naming.sandbox_parts(target.directory)


def _shell(pieces: Sequence[Piece], at: Location) -> _Fill:
    text = ShellText([piece for piece in pieces if isinstance(piece, str)])
    gaps = list(enumerate(piece for piece in pieces if not isinstance(piece, str)))

    def fill(copy: Copy) -> str:
        fillings = []
        for gap, piece in gaps:
            try:
                if isinstance(piece, Value):
                    fillings.append(text.value(gap, copy.value(piece, at)))
                else:
                    paths = [target.directory for target in copy.targets(piece, at)]
                    fillings.append(text.directories(gap, paths, piece.gathers))
            except Unsafe as error:
                raise _unsafe(piece, copy, at, str(error)) from None
        return text.join(fillings)

    return fill


def _unsafe(piece: Value | Sandbox, copy: Copy, at: Location, reason: str) -> Problem:
    value = f", which is {short_repr(copy.value(piece, at))}," if isinstance(piece, Value) else ""
    return Problem(at, f"{piece.written}{value} cannot stand here: {reason}", piece.written)


def _gather(fill: _Fill, piece: Sandbox, copy: Copy, at: Location, key: str) -> list[Any]:
    """Fills an entry once for each task that `piece` matches, and refuses files that would get the same name."""
    targets = copy.targets(piece, at)
    entries = [fill(replace(copy, values={**t.values, **copy.values}, gathered=t)) for t in targets]
    if key == "arguments":
        return entries
    taken: set[object] = set()
    for entry, target in zip(entries, targets, strict=True):
        try:
            transfer = staging.parse(key, _staging_entries()(entry)[0])
        except ValueError:
            break  # Reported with the rest of the list.
        name = (
            "" if transfer.named or transfer.target.path[-1:] not in "/." else basename(transfer.source.path)
        )
        if (transfer.target, name) in taken:
            varying = [each for each, value in target.values.items() if targets[0].values.get(each) != value]
            example = "".join(f"-{{{{{each}}}}}" for each in varying if placeholders.NAME.fullmatch(each))
            raise Problem(
                at,
                f"the files of several tasks would all be called '{transfer.target.path}{name}'. Tell them apart "
                f"by the values of their sweep, as in `... > result{example or '-{{name}}'}`.",
            )
        taken.add((transfer.target, name))
    return entries


@cache
def _staging_entries() -> Checker:
    return checker(staging.Entries)
