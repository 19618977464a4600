"""Changes to a machine file, and the search for those that make a trouble go away."""

import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import yaml

from ensemble.workflow.resource import ResourceDescription

Change = dict[str, Any]
"""Keys of a machine file, nested as they are there."""
Attempt = Callable[[Sequence[Change]], str | None]
"""Tries some changes together. Returns the site's words if the trouble stays, and None if it is gone."""


def merged(changes: Iterable[Change]) -> Change:
    """Returns the changes as one. Of two values for a key, the later stays."""
    result: Change = {}
    for change in changes:
        for key, value in change.items():
            result[key] = merged([result.get(key, {}), value]) if isinstance(value, dict) else value
    return result


def replacing(section: str, option: str, text: str | None = None) -> Change:
    """Returns the change that puts `text` in place of one of Ensemble's options, or else drops it."""
    return {section: {"replace_options": {option: text}}}


def file_text(machine: str, changes: Iterable[Change]) -> str:
    """Returns a machine file that extends `machine` with these changes."""
    return yaml.safe_dump({"extends": machine, **merged(changes)}, sort_keys=False, width=1000)


def applied(
    wanted: ResourceDescription, machine: str, changes: Sequence[Change], directory: Path
) -> ResourceDescription:
    """Returns the description with the very file that would be printed, which is written into `directory`."""
    if not changes:
        return wanted
    file = Path(tempfile.mkdtemp(dir=directory), "mended.yaml")
    file.write_text(file_text(machine, changes), encoding="utf-8")
    # The command's --mpi would win over the file's.
    mpi = None if "mpi" in merged(changes).get("launch", {}) else wanted.mpi
    return wanted.model_copy(update={"resource": str(file), "mpi": mpi})


def search(
    words: str, suspects: Callable[[str], list[Change]], others: Sequence[Change], attempt: Attempt
) -> list[Change]:
    """Returns the first changes under which `attempt` succeeds, or none. That is then its last call.

    `suspects` gives the changes that a site's `words` point to. A site names one fault at a time, so a change
    after which it no longer speaks of that one is kept. The `others` are for a site whose words say nothing.
    """
    kept: list[Change] = []
    tried: list[Change] = []
    while change := next((each for each in (*suspects(words), *others) if each not in tried), None):
        tried.append(change)
        if (now := attempt([*kept, change])) is None:
            return [*kept, change]
        if change in suspects(words) and change not in suspects(now):
            kept, words, tried = [*kept, change], now, [*kept, change]
    return []


def needed(changes: Sequence[Change], attempt: Attempt) -> list[Change]:
    """Returns `changes`, under which `attempt` succeeds, less those that it can do without."""
    kept = list(changes)
    for change in changes:
        if (rest := [each for each in kept if each != change]) and attempt(rest) is None:
            kept = rest
    return kept
