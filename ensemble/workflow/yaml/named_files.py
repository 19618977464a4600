"""Finds the paths that a task's text names with `{{here}}`, or with the value of a glob.

It cannot know what a program does with a path, but the shell's syntax often tells: a file after `>` is written,
and the command itself, its script and a file after `<` are read.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from ensemble import paths
from ensemble.model.task import InputFile
from ensemble.workflow.yaml.placeholders import Piece, Value
from resource_configs.regexes import regex

Syntax = Literal["command", "shell", "word", "staging"]
"""`command` is the shell text of the task's command, and `word` an argument or a variable's value."""
_Use = Literal["named", "read", "executable", "written"]

_END_OF_A_WORD = " \t\r\n;&|<>()`"
_MAY_END_A_PATH = regex(r"""[\s;&|<>()`'",:]""")
_OF_THE_SHELL = regex(r"[$*?]")
_INTERPRETER = (
    r"(?:\S*/)?(?:(?:python|pypy)[\d.]*|bash|sh|zsh|perl|Rscript|julia|gnuplot|source|\.)(?: +-[uBOexl]+)*"
)
_START = r"(?:^|[;&|\n]|(?<![\w=])\()\s*(?:\w+=\S* +)*"
_USES: tuple[tuple[_Use, re.Pattern[str]], ...] = (
    ("written", re.compile(r""">\|? *\Z""")),
    ("executable", re.compile(r"""\A\s*(?:\w+=\S* +)*\Z""")),
    ("read", re.compile(rf"""(?:< *|{_START}(?:{_INTERPRETER} +)?)\Z""")),
)
_LOOKED_BACK = 200


class Mention(NamedTuple):
    """Stands for one path in a task's text. It begins with a placeholder."""

    pieces: tuple[str | Value, ...]
    use: _Use


def mentions(
    pieces: Sequence[Piece], syntax: Syntax, path_names: Collection[str], before: str = ""
) -> Iterator[Mention]:
    """Yields the paths that begin with one of `path_names`. `before` is the shell text that an argument follows."""
    text = ""
    for index, piece in enumerate(pieces):
        if (
            isinstance(piece, Value)
            and piece.name in path_names
            and not (syntax == "staging" and ">" in text)
        ):
            rest = pieces[index + 1 :]
            use = _use(before + text) if before or syntax in ("command", "shell") else "named"
            use = "read" if use == "executable" and syntax != "command" else use
            # A quoted word may be one path with blanks, or text with a path in it, as after `python -c`.
            whole = (
                _shell_word(rest, _open_quote(text))
                if syntax in ("command", "shell")
                else _whole(rest, syntax)
            )
            for tail in dict.fromkeys([whole, _shortest(rest)]):
                if tail is not None and not any(isinstance(t, str) and _OF_THE_SHELL.search(t) for t in tail):
                    yield Mention((piece, *tail), use)
        text += piece if isinstance(piece, str) else "x"


def in_template(lines: Iterable[Sequence[Piece]], path_names: Collection[str]) -> Iterator[Mention]:
    """Yields the paths in a template's lines. Most decks quote as a shell does, but no syntax tells their use."""
    for line in lines:
        yield from (Mention(each.pieces, "named") for each in mentions(line, "shell", path_names))


def files(found: Iterable[Mention], values: Mapping[str, str]) -> tuple[InputFile, ...]:
    """Returns the paths of one copy that may be its inputs, as yet without digests."""
    uses: dict[str, _Use] = {}
    for pieces, use in found:
        try:
            path = "".join([piece if isinstance(piece, str) else piece.among(values) for piece in pieces])
        except KeyError:  # The value is that of a task which the entry gathers.
            continue
        if path.startswith("/") and (
            uses.get(path := paths.normal(path), "named") == "named" or use == "written"
        ):
            uses[path] = use
    return tuple([InputFile(path, "", use) for path, use in uses.items() if use != "written"])


def _use(before: str) -> _Use:
    """Returns what the shell text before a path says of its use."""
    text = before.replace("\\\n", " ")
    if quote := _open_quote(text):
        text = text.removesuffix(quote)
    if "<<" in text or _open_quote(text):  # It may be part of some program's input.
        return "named"
    end = text if len(text) <= _LOOKED_BACK else f"x {text[-_LOOKED_BACK:]}"
    return next((use for use, pattern in _USES if pattern.search(end)), "named")


_Tail = tuple[str | Value, ...] | None
"""What follows a path's first placeholder. None if it has a sandbox in it."""


def _shortest(rest: Sequence[Piece]) -> _Tail:
    tail: list[Piece] = []
    for piece in rest:
        if isinstance(piece, str) and (end := _MAY_END_A_PATH.search(piece)):
            return _tail([*tail, piece[: end.start()]])
        tail.append(piece)
    return _tail(tail)


def _whole(rest: Sequence[Piece], syntax: Syntax) -> _Tail:
    for index, piece in enumerate(rest):
        if syntax == "staging" and isinstance(piece, str) and ">" in piece:
            return _tail([*rest[:index], piece.partition(">")[0].rstrip()])
    return _tail(rest)


def _shell_word(rest: Sequence[Piece], quote: str) -> _Tail:
    """Returns the rest of a word without its quotes. `quote` is the one that is open at its start."""
    tail: list[Piece] = []
    for piece in rest:
        if not isinstance(piece, str):
            tail.append(piece)
            continue
        text = ""
        for character, is_quoted, left_open in _characters(piece, quote):
            quote = left_open
            if character and not is_quoted and character in _END_OF_A_WORD:
                return _tail([*tail, text])
            text += character
        tail.append(text)
    return _tail(tail)


def _open_quote(text: str) -> str:
    quotes = [quote for _, _, quote in _characters(text, "")]
    return quotes[-1] if quotes else ""


def _characters(text: str, quote: str) -> Iterator[tuple[str, bool, str]]:
    """Yields each character that the shell keeps, whether it is quoted, and the quote that is open after it.

    For a quotation mark it yields empty text.
    """
    characters = iter(text)
    for character in characters:
        if character == "\\" and quote != "'":
            yield next(characters, ""), True, quote
        elif character in "'\"" and quote in ("", character):
            quote = "" if quote else character
            yield "", True, quote
        else:
            yield character, bool(quote), quote


def _tail(pieces: Sequence[Piece]) -> _Tail:
    kept = tuple(piece for piece in pieces if piece and isinstance(piece, str | Value))
    return kept if len(kept) == sum(map(bool, pieces)) else None
