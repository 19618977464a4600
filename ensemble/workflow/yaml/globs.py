"""Finds the files that a sweep's `glob` matches."""

import os
import re
from os.path import basename, expanduser, join

from ensemble import paths
from ensemble.session import store
from ensemble.workflow import lookups
from ensemble.workflow.yaml.placeholders import Problem
from resource_configs.mistakes import Location

_MOST_COMPARED = 2000


def matches(pattern: str, directory: str, at: Location) -> list[str]:
    """Returns the absolute paths that a pattern matches from `directory`, sorted. Refuses one that matches nothing."""
    pattern = expanduser(pattern)
    if found := _found(pattern, directory):
        lookups.current.note_matches(pattern, directory, found)
        return found
    raise Problem(at, f"{pattern!r} matches nothing. {_advice(pattern, directory)}")


def _found(pattern: str, directory: str) -> list[str]:
    names = lookups.current.glob(pattern, directory, recursive=True)
    found = sorted({paths.normal(join(directory, name)) for name in names})
    # Sandboxes have copies of the inputs, which would join the sweep from its second run on.
    sessions, fixed = f"{paths.normal(store.home())}/", re.split(r"[^/]*[*?[]", pattern)[0]
    if f"{paths.normal(join(directory, fixed))}/".startswith(sessions):
        return found
    return [path for path in found if not f"{path}/".startswith(sessions)]


def _advice(pattern: str, directory: str) -> str:
    """Says what is nearest to the first part of the pattern that finds nothing."""
    if "{" in pattern or "$" in pattern:
        return "Only *, ?, [abc] and ** are expanded; braces and variables are not."
    parts = pattern.rstrip("/").split("/")
    while True:
        last = parts.pop()
        above = "/".join([*parts, ""])
        if not parts or (parents := _found(above, directory)):
            break
    place = parents[0] if parts else directory
    if not (there := _found(f"{above}*", directory)[:_MOST_COMPARED]):
        return f"There is nothing in {place}."
    wanted = last.lower().replace("*", "")
    from difflib import SequenceMatcher  # Only a mistake needs it.

    nearest = max(there, key=lambda path: SequenceMatcher(None, wanted, basename(path).lower()).ratio())
    shown = nearest if os.path.isabs(pattern) else os.path.relpath(nearest, directory)
    return f"The nearest name is {shown!r}."
