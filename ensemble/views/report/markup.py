"""Builds HTML in which every text is escaped, unless it has been made here."""

import re
from collections.abc import Iterable, Sequence
from html import escape

from ensemble.text import printable


class Html(str):
    """Marks text that is HTML already."""


def join(parts: Iterable[str | None], separator: str = "") -> Html:
    return Html(
        separator.join(each if isinstance(each, Html) else escape(printable(each)) for each in parts if each)
    )


def tag(name: str, kind: str = "", /, *children: str | None, **attributes: object) -> Html:
    """Returns an element of the class `kind`. An attribute has `_` for `-`, and is left out if it is None or False."""
    written = "".join(
        f' {key.replace("_", "-")}="{"" if value is True else escape(printable(str(value)))}"'
        for key, value in {"class": kind or None, **attributes}.items()
        if value is not None and value is not False
    )
    return Html(f"<{name}{written}>{join(children)}</{name}>")


def with_code(sentence: str) -> Html:
    """Sets the words between backticks as code."""
    pieces = re.split(r"`([^`]+)`", sentence)
    return join(tag("code", "", piece) if at % 2 else piece for at, piece in enumerate(pieces))


def note(*children: str | None) -> Html:
    return tag("p", "note", *children)


def section(name: str, title: str, *children: str | None) -> Html:
    """Returns a section, or nothing if it would have only its title."""
    return tag("section", "", tag("h2", "", title), *children, id=name) if any(children) else Html()


def table(heads: Sequence[str], rows: Sequence[Sequence[str]], texts: int = 1) -> Html:
    """Returns a table whose first so many columns are `texts`, and the others figures. Empty columns are left out.

    In a narrow window each row becomes a card, for which its cells carry their headings.
    """
    columns = [at for at in range(len(heads)) if any(row[at] for row in rows)]
    kinds = ["" if at < texts else "figure" for at in range(len(heads))]
    head = tag("tr", "", *(tag("th", kinds[at], heads[at], scope="col") for at in columns))
    body = (
        tag("tr", "", *(tag("td", kinds[at], row[at], data_label=heads[at]) for at in columns))
        for row in rows
    )
    return tag("div", "scroll", tag("table", "cards", tag("thead", "", head), tag("tbody", "", *body)))


def bar(parts: Iterable[tuple[str, float]], whole: float) -> Html:
    """Returns a bar with a part of each class and size."""
    pieces = (tag("i", kind, style=f"width:{100 * size / whole:.3f}%") for kind, size in parts if size > 0)
    return tag("span", "bar", *pieces, aria_hidden="true")
