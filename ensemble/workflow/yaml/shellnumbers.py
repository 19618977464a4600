"""Finds where bash reads a value as a number, and so takes one with a leading zero for octal."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from ensemble.workflow.yaml import shellrisks
from ensemble.workflow.yaml.shellrisks import SLOT
from ensemble.workflow.yaml.shellscan import Extent, Outline, outline
from resource_configs.regexes import regex

_PADDED = regex(r"^([+-]?)0+(?=[0-9]+$)")
_MISREAD = regex(r"[+-]?0+(?:[89]|[1-9][0-9]+)")
# Behind `10#`, `0x` or a name, a value does not begin a number.
_OPERAND = regex(r"""(?<![\w#\0}${"'])["']*(?:\0|\$\{(\w+)(?=[}\[]|:?-)|\$(\w+)|([A-Za-z_]\w*))""", re.ASCII)
_CONVERSION = regex(r"%[-+ #0-9.*\0]*[hlL]*([A-Za-z%])")
_ASSIGNMENT = regex(
    r"(?<![\w-])(\w+)=(\([^()]*\)|[^\s;&|()]*)|\bfor (\w+) in ([^;\n]*)|\bread (?:-r )?(\w+) *<<<([^;&|\n]*)"
)
_WHOLE_VALUE = regex(r"(?:^|(?<=[\s({,])|(?<=\.\.))(?:\0|\$\{(\w+)\}|\$(\w+))(?=$|[\s)},]|\.\.)")
_DECLARED = r"\b(?:declare|typeset|local) +-\w*{}\w* +([^;&|\n]*)"

Operand = int | str
"""A gap, by its place among the text's gaps; or a variable, by its name."""


class Misreading(NamedTuple):
    gap: int
    variable: str
    """The one that takes the value to where it is read, if any."""


def is_misread(value: str) -> bool:
    """Returns whether bash takes a value for another number than it is in decimal, or for none."""
    return value[:1] in "0+-" and _MISREAD.fullmatch(value) is not None


def unpadded(value: str) -> str:
    return _PADDED.sub(r"\1", value) if value[:1] in "0+-" else value


def numeric_gaps(text: str) -> set[int]:
    """Returns the gaps whose values are read only as numbers, so that their leading zeros can go."""
    found = outline(text)
    return {each for each in _operands(text, found, _numbers(found)) if isinstance(each, int)}


def misreadings(text: str, unpadded_gaps: set[int]) -> Iterator[Misreading]:
    """Yields the other gaps whose values come to be read as numbers: in a second shell, as an index, or from a
    variable.
    """
    flat = re.sub(r"""['"\\]""", "", text)
    has_keys = re.search(_DECLARED.format("A"), flat) is not None
    read = set(_all_operands(text, with_subscripts=not has_keys))
    for declared in re.findall(_DECLARED.format("i"), flat):
        read.update(re.findall(r"(?<!\S)[A-Za-z_]\w*", declared))
    # Whoever writes `10#$n` or `${n#0}` has seen to it.
    read -= {"".join(names) for names in re.findall(r"\b(\w+)=\$\(\( *10#|\b(\w+)=\$\{\w+#", flat)}
    yield from (Misreading(each, "") for each in read - unpadded_gaps if isinstance(each, int))

    sources = [*_assignments(flat), *_parameters(text)]
    waiting = sorted(each for each in read if isinstance(each, str))
    for variable in waiting:
        for source in (source for name, source in sources if name == variable):
            if isinstance(source, str):
                if source not in waiting:
                    waiting.append(source)
            elif source not in unpadded_gaps:
                yield Misreading(source, variable)


def _all_operands(text: str, with_subscripts: bool) -> Iterator[Operand]:
    found = outline(text)
    yield from _operands(text, found, [*_numbers(found), *(found.subscripts if with_subscripts else ())])
    for start, code in found.code:
        before = text.count(SLOT, 0, start)
        yield from (n + before if isinstance(n, int) else n for n in _all_operands(code, with_subscripts))


def _numbers(found: Outline) -> list[Extent]:
    """Returns the extents of arithmetic, and of the arguments that built-ins evaluate."""
    extents = list(found.arithmetic)
    for command in found.commands:
        if not command.call:
            continue
        name, *arguments = command.call
        is_integer = any(re.match(r"-\w*i", word.text) for word in arguments)
        if name.text == "let" or (name.text in shellrisks.DECLARE and is_integer):
            extents += ((word.start, word.end) for word in arguments if not word.text.startswith("-"))
        elif name.text.rpartition("/")[2] == "printf":
            while arguments and arguments[0].text in ("-v", "--"):
                del arguments[: 2 if arguments[0].text == "-v" else 1]
            kinds = _conversions(arguments[0].text) if arguments else ""
            if not kinds:
                continue
            for index, word in enumerate(arguments[1:]):
                if kinds[index % len(kinds)] in "*diouxX":
                    extents.append((word.start, word.end))
    return extents


def _conversions(template: str) -> str:
    """Returns one letter for each argument that a format takes."""
    return "".join("*" * each[0].count("*") + each[1].strip("%") for each in _CONVERSION.finditer(template))


def _operands(text: str, found: Outline, extents: list[Extent]) -> Iterator[Operand]:
    for start, end in extents:
        inner = [
            (a, b) for a, b in (*found.substitutions, *found.patterns, *found.subscripts) if start < a < end
        ]
        for operand in _OPERAND.finditer(text[start:end]):
            at = start + operand.end() - 1
            if not any(a <= at < b for a, b in inner):
                yield operand[operand.lastindex] if operand.lastindex else text.count(SLOT, 0, at)


def _assignments(flat: str) -> Iterator[tuple[str, Operand]]:
    """Yields each variable with what it may be given whole.

    `flat` has no quotes, so this finds a second shell's too.
    """
    for assignment in _ASSIGNMENT.finditer(flat):
        last = assignment.lastindex or 0
        for source in _whole_values(assignment[last], flat.count(SLOT, 0, assignment.start(last))):
            yield assignment[last - 1], source


def _parameters(text: str) -> Iterator[tuple[str, Operand]]:
    """Yields what `$1` and so on may be given whole: by the text's function calls, `set --`, and `bash -c CODE
    NAME`.
    """
    functions = {
        "".join(names) for names in re.findall(r"(?<![\w-])([\w-]+) *\(\)|\bfunction +([\w-]+)", text)
    }
    for command in outline(text).commands:
        words = [word.text for word in command.call]
        if code := shellrisks.code_among(words):
            first = code[-1] + 2
        elif words[:2] == ["set", "--"]:
            first = 2
        else:
            first = 1 if functions.intersection(words[:1]) else len(words)
        for number, word in enumerate(command.call[first:], 1):
            for source in _whole_values(word.text, text.count(SLOT, 0, word.start)):
                yield str(number), source


def _whole_values(text: str, gaps_before: int) -> Iterator[Operand]:
    for value in _WHOLE_VALUE.finditer(text):
        yield value[1] or value[2] or gaps_before + text.count(SLOT, 0, value.start())
