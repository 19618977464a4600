"""Hides credentials in text that is stored only for the record: a workflow's text and its command line."""

import os
import re
from collections.abc import Collection, Iterable, Iterator

from ensemble.model.job import MIRROR_VARIABLES
from resource_configs.regexes import regex

HIDDEN = "***"
_NAME = (
    r"(?:pass(?:word|wd|phrase)|[_-]p(?:ass|wd?)|secret|token|credentials?|authorization"
    r"|(?:api|access|secret|private)[_-]?key)"
)
_IS_NAME = regex(rf"{_NAME}$", re.IGNORECASE)
_MAY_HAVE_NAME = regex("pass|pw|secret|token|cred|auth|key")
"""It spares most lines the slower search."""
# The rest of the line goes, since where a value ends depends on the language.
_GIVEN = regex(
    rf"(?:{_NAME}(?:[\"']\]?)?[ \t]*(?:=(?!=)|:)|{_NAME}[\"'],|--[\w-]{{0,30}}?{_NAME}(?=[ \t]))[ \t]*(.*)",
    re.IGNORECASE,
)
_GOES_ON = regex(r"[|>][-+\d]*|.*(?:[(\\]|\"\"\"|''')")
_LOGIN = regex(r"://(?:[^\s/@:]{0,256}:(?!\d+/)\S{0,1024}|[^\s/@:]{1,256})@")
_CURL_LOGIN = regex(r"(?<=\s)(-u|--user)([ =]*[\"']?[^\s:]{1,256}:)\S+")
_PRIVATE_KEY = regex(r"-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*-----|\Z)", re.DOTALL)
_SHORTEST_FROM_THE_ENVIRONMENT = 8
"""A shorter value, such as `1` or `none`, is a setting, and would hide half of the text."""


class Censor:
    """Hides the logins in URLs, what follows a name such as `password` or `token`, and some known values.

    Those are the `secrets`, and what the environment holds under such names.
    """

    def __init__(self, secrets: Collection[str] = ()) -> None:
        values = (v for name, v in os.environ.items() if name in MIRROR_VARIABLES or _IS_NAME.search(name))
        known = [*secrets, *(value for value in values if len(value) >= _SHORTEST_FROM_THE_ENVIRONMENT)]
        forms = {form for value in known if value for form in (value, repr(value)[1:-1])}
        self._known = sorted(forms, key=len, reverse=True)

    def text(self, text: str) -> str:
        for value in self._known:
            if value in text:
                text = re.sub(rf"(?<![^\W_]){re.escape(value)}(?![^\W_])", HIDDEN, text)
        text = _LOGIN.sub(f"://{HIDDEN}@", _PRIVATE_KEY.sub(HIDDEN, text))
        if "curl" in text:
            text = _CURL_LOGIN.sub(rf"\1\2{HIDDEN}", text)
        text = "\n".join(_without_given_values(text.split("\n")))
        return text.encode(errors="backslashreplace").decode()  # An argument need not be Unicode.

    def words(self, words: Iterable[str]) -> Iterator[str]:
        before = ""
        for word in words:
            is_value = before.startswith("-") and _IS_NAME.search(before)
            is_login = before in ("-u", "--user") and ":" in word
            yield HIDDEN if is_value or is_login else self.text(word)
            before = word


def _without_given_values(lines: Iterable[str]) -> Iterator[str]:
    """Yields the lines, without the values that they give to a credential's name."""
    depth = None  # While lines that are indented deeper continue such a value.
    for line in lines:
        if depth is not None and _indent(line) > depth:
            yield line[: _indent(line)] + HIDDEN
        elif (
            _MAY_HAVE_NAME.search(line.lower())
            and (given := _GIVEN.search(line))
            and (value := given[1].rstrip())
        ):
            depth = _indent(line) if _GOES_ON.fullmatch(value) else None
            yield line[: given.start(1)] + HIDDEN
        else:
            depth = None
            yield line


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
