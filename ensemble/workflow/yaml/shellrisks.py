"""Finds the places where bash reads a word a second time, as code, so that no quoting protects a value."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from resource_configs.regexes import regex

SLOT = "\0"
"""Stands for a placeholder while shell text is read. No shell text can hold it."""


class Limit(NamedTuple):
    """The values that are harmless in some place, and what to say about any other."""

    allowed: re.Pattern[str]
    reason: str


class Word(NamedTuple):
    source: str
    start: int
    end: int

    @property
    def text(self) -> str:
        """Returns the word without its quotes."""
        return re.sub(r"""['"\\]""", "", self.source)


Span = tuple[int, int, Limit]


def only_plain(where: str, remedy: str) -> Limit:
    reason = f"{where}, so a value there may have only letters, digits and _./+:,@%=-. {remedy}"
    return Limit(re.compile(r"[\w./+:,@%=-]*"), reason)


def never(reason: str) -> Limit:
    return Limit(re.compile(r"(?!)"), reason)


USE_A_VARIABLE = 'Put the value under `environment`, and write "$NAME" here.'
NUMBER = Limit(
    regex(r"[+-]?[0-9]+"),
    "bash evaluates this as arithmetic, so only a whole number can stand here. Use awk for other values.",
)
SECOND_SHELL = only_plain(
    "a shell reads this text again as code",
    'Put the value under `environment`, and let that code say "$NAME".',
)
NAME = only_plain("bash evaluates this as a variable's name or as arithmetic", "Use a plain assignment.")

_SHELLS = frozenset({"sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "$SHELL", "$BASH"})
_RUN_THEIR_ARGUMENTS = frozenset({"eval", "trap", "alias", "ssh", "su", "watch", "compgen"})
_TAKE_NAMES = frozenset({"let", "unset", "read", "mapfile", "readarray"})
DECLARE = frozenset({"declare", "typeset", "local", "readonly", "export"})
_COMPARISONS = frozenset({"-eq", "-ne", "-lt", "-le", "-gt", "-ge"})
_BEFORE_THE_COMMAND = regex(r"[A-Za-z_\0][\w\0]*\+?=.*|command|builtin|exec|-p|--", re.DOTALL)
_EVALUATED_VARIABLE = regex(r"(?:S?RANDOM|SECONDS|OPTIND|HISTCMD|PS4|BASH_ENV)\+?=")


def code_among(words: Sequence[str]) -> Sequence[int]:
    """Returns the indexes of the words of a command that a shell reads again.

    In `bash -c CODE` it may follow `srun` or the like.
    """
    first = command_at(words)
    if first is not None and _program(words[first]) in _RUN_THEIR_ARGUMENTS:
        return range(first + 1, len(words))
    for after in _after_shells(words):
        has_code = False
        for index in range(after, len(words)):
            if words[index].startswith(("-", "+")):
                has_code = has_code or bool(re.fullmatch(r"-[A-Za-z]*c[A-Za-z]*", words[index]))
            elif not re.fullmatch(r"[-+][A-Za-z]*[oO]", words[index - 1]):
                if has_code:
                    return [index]
                break
    return []


def command_at(words: Sequence[str]) -> int | None:
    """Returns the index of the word that is the command's name."""
    return next((i for i, word in enumerate(words) if not _BEFORE_THE_COMMAND.fullmatch(word)), None)


def _after_shells(words: Sequence[str]) -> list[int]:
    return [index + 1 for index, word in enumerate(words) if _program(word) in _SHELLS]


def _program(word: str) -> str:
    return word.rpartition("/")[2]


def in_command(words: Sequence[Word], inputs: Sequence[tuple[int, int]]) -> Iterator[Span]:
    """Yields the parts of a simple command in which values are limited.

    `inputs` are the parts of the text that feed the command's standard input.
    """
    texts = [word.text for word in words]
    yield from ((w.start, w.end, NAME) for w in words if _EVALUATED_VARIABLE.match(w.text))
    code = code_among(texts)
    yield from ((words[index].start, words[index].end, SECOND_SHELL) for index in code)
    if (first := command_at(texts)) is None:
        return
    command, arguments = _program(texts[first]), words[first + 1 :]

    if command in ("source", "."):
        script_starts = [first + 1]
    elif code:
        script_starts = []
    else:
        script_starts = _after_shells(texts)
    for after in script_starts:
        file = next((word for word in words[after:] if not word.text.startswith("-")), None)
        if file is None or file.text == "/dev/stdin" or "-s" in texts[after:]:
            yield from ((*span, SECOND_SHELL) for span in inputs)
        elif file.text.startswith("<("):
            yield file.start, file.end, SECOND_SHELL

    if command in _RUN_THEIR_ARGUMENTS:
        yield from ((*span, SECOND_SHELL) for span in inputs)
    elif command in _TAKE_NAMES:
        yield from ((word.start, word.end, NAME) for word in arguments)
    elif command in DECLARE:
        evaluates = any(re.match(r"-\w*[aAin]", word.text) for word in arguments)
        for word in arguments:
            name, _, value = word.source.partition("=")
            yield word.start, word.end if evaluates and value[:1] != "(" else word.start + len(name), NAME
    elif command in ("printf", "test", "["):
        yield from _after_v(arguments)


def in_test(words: Sequence[Word]) -> Iterator[Span]:
    """Yields the parts of the words between `[[` and `]]` in which values are limited."""
    yield from _after_v(words)
    yield from ((w.start, w.end, NAME if "(" in w.text else NUMBER) for w in compared(words))


def compared(words: Sequence[Word]) -> Iterator[Word]:
    """Yields those of the words between `[[` and `]]` that are compared as numbers."""
    for before, word, after in zip(words, words[1:], words[2:], strict=False):
        if word.text in _COMPARISONS:
            yield from (before, after)


def _after_v(words: Sequence[Word]) -> Iterator[Span]:
    return ((word.start, word.end, NAME) for i, word in enumerate(words) if i and words[i - 1].text == "-v")
