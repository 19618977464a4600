"""Keeps text in a CSV file from being taken for a formula."""

import re

from ensemble.text import printable

# Spreadsheets skip blanks and quotes before a formula, and some take the full-width signs too. Where the
# locale's separator is the semicolon, a cell also starts after each of those, and after a tab or a newline.
_FORMULA = re.compile('(^|[;\t\n])(?=[\\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])')


def text_cell(text: str) -> str:
    """Returns text for a CSV cell.

    An apostrophe keeps a spreadsheet from taking a name or a message for a formula.
    """
    if text.isprintable() and ";" not in text and (text[:1].isalnum() or text[:1] == "/"):
        return text
    return _FORMULA.sub(r"\1'", printable(text))
