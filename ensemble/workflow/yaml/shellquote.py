"""Puts values into shell text so that bash delivers them as they are, and executes none of them."""

import re
from collections.abc import Sequence
from functools import cached_property, partial

from ensemble.workflow.yaml import shellnumbers
from ensemble.workflow.yaml.shellrisks import SLOT
from ensemble.workflow.yaml.shellscan import Spot, scan
from ensemble.workflow.yaml.stand_ins import StandIn

_PLAIN = re.compile(r"[\w./+:,-]+").fullmatch
_INERT = re.compile(r"(?:[1-9A-Z]|[a-z]+[0-9A-Z_.])[\w.]*").fullmatch
"""Most values of a sweep: such a one is neither syntax, nor a keyword, nor padded with zeros."""
_SEQUENCE_BOUND = re.compile(r"-?[0-9]+|[A-Za-z]").fullmatch
_SYNTAX = re.compile(r"""[\x00-\x1f\x7f'"`$\\;&|<>(){}#]""")
_ESCAPES = {"\n": r"\n", "\t": r"\t"}
_KEYWORDS = "case coproc done elif else esac fi for function if in select then time until while"
_NOTHING = "${0+}"
"""Expands to nothing, where a pair of quotes would be text."""
_AROUND = {"bare": ("", ""), "double": ('"', '"'), "single": ("'", "'"), "ansi": ("'", "$'")}
_SHARED = "ENSEMBLE_SHARED"


class Unsafe(Exception):
    """Says why a value cannot stand in its place, and the remedy."""


class ShellText:
    """Holds shell text with gaps between its `pieces`. A gap is filled with what `value` or `directories` gives."""

    def __init__(self, pieces: Sequence[str]) -> None:
        self._text = SLOT.join(pieces)
        self._pieces = pieces
        self._spots, self._documents = scan(self._text)
        self._free_gaps = {gap for gap, spot in enumerate(self._spots) if _is_free(spot)}

    @cached_property
    def _numeric_gaps(self) -> set[int]:
        return shellnumbers.numeric_gaps(self._text)

    def value(self, gap: int, value: str) -> str:
        """Returns a value quoted for its gap. Raises `Unsafe` if no quoting would protect it there."""
        if isinstance(value, StandIn):
            quoted = value.mapped(partial(self.value, gap), key=(self, gap))
            if self._documents:
                quoted.require(partial(self._ends_no_document, gap), key=(self, gap, "documents"))
            return quoted
        if gap in self._free_gaps and _INERT(value):
            return value
        if (number := shellnumbers.unpadded(value)) != value and gap in self._numeric_gaps:
            value = number
        spot = self._spots[gap]
        for limit in spot.limits:
            if not limit.allowed.fullmatch(value):
                raise Unsafe(limit.reason)
        if spot.quoting == "bare":
            return value if _needs_no_quotes(value, spot) else _quote(value)
        if spot.quoting in _AROUND:
            if spot.joins_neighbour or spot.quoting == "ansi" or _SYNTAX.search(value):
                return _quote(value).join(_AROUND[spot.quoting])
            return value
        return value if spot.quoting == "raw" else _in_here_document(value, spot)

    def directories(self, gap: int, paths: Sequence[str], several: bool) -> str:
        """Returns shell text for paths from the shared directory.

        `several` make one word each, with the text around the gap.
        """
        spot = self._spots[gap]
        if spot.quoting in ("raw", "quoted_here"):
            raise Unsafe('bash would not expand a path here. Put it under `environment`, and use "$NAME".')
        if several and (spot.quoting != "bare" or re.match(r"\w+\+?=", spot.word)):
            raise Unsafe("it makes one word for each task, so it cannot stand in quotes or in an assignment.")
        if spot.quoting in ("double", "here"):
            root = f"${{{_SHARED}}}/"
        else:
            root = f'"${_SHARED}"/'.join(_AROUND[spot.quoting])
        if len(paths) > 1 and not any(path.startswith("/") for path in paths):
            return root + "{" + ",".join(self._alternative(gap, path) for path in paths) + "}"
        words = [("" if path.startswith("/") else root) + self._alternative(gap, path) for path in paths]
        return words[0] if len(words) == 1 else "{" + ",".join(words) + "}"

    def _alternative(self, gap: int, path: str) -> str:
        source = self.value(gap, path)
        return _quote(path) if self._spots[gap].quoting == "bare" and "," in path else source

    def join(self, fillings: Sequence[str]) -> str:
        """Returns the text with its gaps filled.

        Here-documents get other delimiters if a value would end one early.
        """
        text = _interleave(self._pieces, fillings)
        if self._documents and any(self._ends_early(text, each.delimiter) for each in self._documents):
            suffix = "_X"
            while suffix in text:
                suffix += "X"
            renamed = self._text
            for end in sorted((end for each in self._documents for end in each.delimiter_ends), reverse=True):
                renamed = renamed[:end] + suffix + renamed[end:]
            return _interleave(renamed.split(SLOT), fillings)
        return text

    def _ends_no_document(self, gap: int, filling: str) -> bool:
        """Returns whether a filling is sure to have no part in what `join` does about here-documents."""
        before = SLOT.join(self._pieces[: gap + 1]).rpartition("\n")[2]
        line = (before + filling).lstrip("\t")
        return not ("\n" in filling or "_X" in filling) and (
            SLOT in before
            or not any(
                line.startswith(end) or end.startswith(line) or re.search("[0-9]", end)
                for end in (each.delimiter for each in self._documents)
            )
        )

    def _ends_early(self, text: str, delimiter: str) -> bool:
        # Inside $(...), even a line that only starts with the delimiter can end a here-document.
        start = rf"(?m)^\t*{re.escape(delimiter)}"
        return len(re.findall(start, text)) > len(re.findall(rf"{start}$", self._text))


def _interleave(pieces: Sequence[str], fillings: Sequence[str]) -> str:
    parts = [""] * (2 * len(pieces) - 1)
    parts[::2], parts[1::2] = pieces, fillings
    return "".join(parts)


def _is_free(spot: Spot) -> bool:
    """Returns whether every `_INERT` value stands there as it is."""
    is_special = spot.limits or spot.joins_neighbour or "{" in spot.word or "[" in spot.word
    return spot.quoting == "bare" and not is_special


def _needs_no_quotes(value: str, spot: Spot) -> bool:
    # Not only for looks: the wrapper finds a program beside the workflow only by a plain word.
    if spot.joins_neighbour or not _PLAIN(value):
        return False
    if "{" in spot.word or "[" in spot.word:
        return bool(_SEQUENCE_BOUND(value))
    return value not in _KEYWORDS or not re.fullmatch(r"[a-z\0]*", spot.word)


def _quote(value: str) -> str:
    # With every mark of syntax spelt as a number, the value stays inert for whatever else cuts this text
    # up: backquotes, the wrapper's search for leading assignments, or a fault in our own reading.
    escaped = _SYNTAX.sub(lambda found: _ESCAPES.get(found[0]) or f"\\x{ord(found[0]):02x}", value)
    return f"'{value}'" if escaped == value else f"$'{escaped}'"


def _in_here_document(value: str, spot: Spot) -> str:
    if "\x01" in value or "\x7f" in value:
        raise Unsafe("bash garbles the characters \\x01 and \\x7f in a here-document. Use printf.")
    if spot.quoting == "quoted_here":
        if spot.strips_tabs and re.search(r"(?m)^\t", value):
            raise Unsafe("<<- would remove the tabs that start its lines. Use << instead.")
        return value
    escaped = re.sub(r"[\\$`]", r"\\\g<0>", value)
    if spot.strips_tabs:
        escaped = re.sub(r"(?m)^\t", _NOTHING + "\t", escaped)
    return _NOTHING + escaped if spot.joins_neighbour else escaped
