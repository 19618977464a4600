"""The error for a file or description that cannot be used, and help with misspelt names."""

from collections.abc import Iterable
from difflib import get_close_matches

_MOST_NAMES_LISTED = 16


class ConfigError(Exception):
    """The message is for the user: it has the place, the cause and the remedy."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name nearest to `name`, or else lists the choices."""
    by_lower = {choice.lower(): choice for choice in known}
    wanted = name.lower()
    containing = sorted((choice for choice in by_lower if len(wanted) > 2 and wanted in choice), key=len)
    nearest = get_close_matches(wanted, by_lower, n=1, cutoff=0.75) or containing
    if nearest := nearest or get_close_matches(wanted, by_lower, n=1, cutoff=0.6):
        return f"Did you mean '{by_lower[nearest[0]]}'?"
    choices = list(by_lower.values())
    more = ", ..." if len(choices) > _MOST_NAMES_LISTED else ""
    return f"Choose from: {', '.join(choices[:_MOST_NAMES_LISTED])}{more}." if choices else "There are none."
