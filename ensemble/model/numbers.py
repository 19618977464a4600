"""Tells the texts that are plainly numbers from those that only look so."""

import math

from resource_configs.regexes import regex

# A leading zero marks a label, such as `007`, and more digits than a 64-bit integer has mark an id.
_PLAIN = regex(
    r"[-+]?(?:(0|[1-9][0-9]{0,17})|(?:(?:0|[1-9][0-9]*)\.[0-9]*|\.[0-9]+)|"
    r"(?:(?:0|[1-9][0-9]*)(?:\.[0-9]*)?|\.[0-9]+)[eE][-+]?[0-9]+)"
)
_PADDED = regex(r"0[0-9]+(?:\.[0-9]*)?")


def number_or_text(text: str) -> int | float | str:
    """Returns the number that a value of a sweep or of a YAML file plainly is, or else its text."""
    if len(text) > 40 or not (found := _PLAIN.fullmatch(text)):
        return text
    if found[1]:
        return int(text)
    return number if math.isfinite(number := float(text)) else text


def is_padded(text: str) -> bool:
    """Returns whether a text is a number but for its leading zeros."""
    return bool(_PADDED.fullmatch(text))
