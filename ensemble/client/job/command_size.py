"""Finds arguments and variables that are too long for Linux to start a program with.

Each size is a lower bound, since what `$NAME` will expand to is not known yet.
"""

import os
import re
from collections.abc import Iterator

from ensemble.model.task import TaskSpec
from ensemble.text import printable, shorten
from ensemble.workflow.yaml.shellscan import outline
from launch_methods.recipe import Recipe, Word, texts_of
from launch_methods.shell import BUILTINS, argument
from resource_configs.regexes import regex

LONGEST_WORD = 32 * os.sysconf("SC_PAGE_SIZE")
"""Linux's MAX_ARG_STRLEN, which counts the closing zero. A smaller task needs no check."""
_MOST_WITH_ANY_STACK = 6 * 2**20
_STARTS_A_PROGRAM = frozenset({"exec", "command", "time"})
_WITHIN_BASH = (BUILTINS | {"echo", "true", "false", ":", "[", "[["}) - _STARTS_A_PROGRAM
_WORD = regex(r"""(?:'[^']*'|"[^"\\]*(?:\\.[^"\\]*)*"|\\.|[^\s'"\\;&|<>()]+)+""", re.DOTALL)
_RUN_OF_WORDS = regex(rf"{_WORD.pattern}(?:[ \t]+{_WORD.pattern})*", re.DOTALL)
_QUOTING = regex(r"""'([^']*)'|\\(.)|\$\{[^}]*\}|["]""", re.DOTALL)
_LONG_RUN = 1000
_WORDS_KEPT = 8
_REMEDY = "Put the text in a file, and give the program its name."


def problem(task: TaskSpec, has_these_limits: bool) -> str | None:
    """Returns why a program of the task could not start, or None.

    `has_these_limits` says whether the job will have this process's stack limit, on which the total depends.
    """
    from launch_methods import direct  # Most clients have no task that is so large.

    recipe = task.recipe
    environment = 0
    for program in recipe.programs:
        sizes = {
            name: _bytes(f"{name}={_text(value)}") for name, value in recipe.environment + program.environment
        }
        for name, size in sizes.items():
            if size > LONGEST_WORD:
                return f"environment: {name} has {_too_long(size)}"
        environment = max(environment, sum(sizes.values()))
    is_direct = not task.shape.launched and direct.command(recipe) is not None
    most = _MOST_WITH_ANY_STACK
    if has_these_limits and not any("ulimit" in text for text in _shell_texts(recipe)):
        most = min(most, os.sysconf("SC_ARG_MAX"))
    for text in _shell_texts(recipe):
        for name, longest, total in _calls(text, most - environment, is_direct):
            if longest > LONGEST_WORD:
                return f"an argument of `{name}` has {_too_long(longest)}"
            if total + environment > most:
                return (
                    f"the arguments and variables of `{name}` come to {total + environment:,} bytes, and Linux "
                    f"starts no program with over {most:,}. {_REMEDY}"
                )
    return None


def _too_long(size: int) -> str:
    return f"{size - 1:,} bytes, and Linux starts no program with one of {LONGEST_WORD:,} or more. {_REMEDY}"


def _shell_texts(recipe: Recipe) -> Iterator[str]:
    for command, program in zip(recipe.commands, recipe.programs, strict=True):
        yield " ".join([command, *map(argument, program.arguments)])
    yield from texts_of((*recipe.pre_launch, *recipe.pre_exec, *recipe.post_exec, *recipe.post_launch))


def _calls(text: str, room: int, echo_is_a_program: bool) -> Iterator[tuple[str, int, int]]:
    """Yields each program that a text starts, with the bytes of its longest argument and of all.

    It yields nothing if no word is too long, and all of them fit the `room`.
    """
    # Reading shell text takes seconds for each MB, so long runs of words are first replaced by marks.
    marks: dict[str, list[int]] = {}

    def mark(words: list[str]) -> str:
        marks[name := f"_ens_words_{len(marks)}"] = [_unquoted_bytes(word) for word in words]
        return name

    def shortened(run: re.Match[str]) -> str:
        if len(run[0]) < _LONG_RUN:
            return run[0]
        words = _WORD.findall(run[0])
        first = [word if len(word) < _LONG_RUN else mark([word]) for word in words[:_WORDS_KEPT]]
        return " ".join([*first, mark(words[_WORDS_KEPT:])] if len(words) > _WORDS_KEPT else first)

    short = _RUN_OF_WORDS.sub(shortened, text)
    if _bytes(text) <= room and all(max(sizes) <= LONGEST_WORD for sizes in marks.values()):
        return
    for _, call, _ in outline(short).commands:
        if call and (echo_is_a_program or call[0].text not in _WITHIN_BASH):
            sizes = [
                size for word in call for size in marks.get(word.source) or [_unquoted_bytes(word.source)]
            ]
            yield shorten(printable(call[0].text), 60), max(sizes), sum(sizes)


def _unquoted_bytes(word: str) -> int:
    if word.startswith(("$(", '"$(', "<(")):
        return 1  # The text of a substitution is no argument.
    return _bytes(_QUOTING.sub(r"\1\2", word))


def _text(word: Word) -> str:
    return word if isinstance(word, str) else "".join(part.text for part in word)


def _bytes(text: str) -> int:
    return len(text.encode(errors="surrogateescape")) + 1
