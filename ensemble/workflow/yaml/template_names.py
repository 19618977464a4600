"""Finds the placeholders in a document's `templates`, so that a CSV file's columns can serve them."""

import contextlib
import glob
import os
from collections.abc import Iterator, Mapping

from ensemble import paths
from ensemble.workflow import lookups, templates
from ensemble.workflow.yaml.placeholders import HERE, Problem, Value, parse
from resource_configs.validation import as_list


def names_in(data: object, variables: Mapping[str, str]) -> Iterator[str]:
    """Yields the names in every file that an entry can stand for. What is wrong with one is reported with its task."""
    for source in set(_sources(data)):
        with contextlib.suppress(Problem):
            for name in lookups.current.glob(_pattern(source, variables), variables[HERE], recursive=False):
                with contextlib.suppress(ValueError):
                    file = templates.load(paths.normal(os.path.join(variables[HERE], name)))
                    yield from (piece.name for piece, _ in file.placeholders.values())


def _sources(data: object) -> Iterator[str]:
    if isinstance(data, dict):
        entries = as_list(data.get("templates"))
        for entry in entries if isinstance(entries, list) else ():
            source = entry.get("source") if isinstance(entry, dict) else str(entry).partition(">")[0].strip()
            yield os.path.expanduser(str(source))
    if isinstance(data, dict | list):
        for item in data.values() if isinstance(data, dict) else data:
            yield from _sources(item)


def _pattern(source: str, variables: Mapping[str, str]) -> str:
    """Returns a glob with `*` for each value of a sweep."""
    pattern = ""
    for piece in parse(source, ()):
        try:
            pattern += glob.escape(piece.among(variables) if isinstance(piece, Value) else str(piece))
        except KeyError:
            pattern += "*"
    return pattern
