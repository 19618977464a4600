"""Shows how a session's submissions were made. The observer has to have replayed the whole journal."""

import shlex
import time
from typing import Any

from msgspec.structs import asdict

from ensemble.model.provenance import Commit
from ensemble.text import count, shorten
from ensemble.views.observer import Observer
from ensemble.views.phrases import table

_LATEST_SHOWN = 3


def as_json(observer: Observer) -> list[dict[str, Any]]:
    return [{"time": each.time, **asdict(each.provenance)} for each in observer.journal.provenance or ()]


def lines(observer: Observer) -> list[str]:
    """Returns the first submission and the latest ones. Each shows only what differs from the one above it."""
    if not observer.journal.provenance:
        return []
    first, *others = observer.journal.provenance
    rows: list[tuple[str, str]] = []
    shown = {"Modules": "", "Git": ""}
    for record in (first, *others[-_LATEST_SHOWN:]):
        made, when = record.provenance, time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(record.time))
        rows.append(("Submitted", f"{when}, by {shorten(' '.join(shlex.join(made.command).split()), 200)}"))
        facts = {
            "Workflow": made.file or shown.get("Workflow", ""),
            "Ensemble": made.version,
            "Modules": ", ".join(made.modules),
            "Git": _commit(made.git) if made.git else "",
        }
        rows += [(f"  {name}", text or "none") for name, text in facts.items() if text != shown.get(name, "")]
        shown = facts
    more = len(others) - _LATEST_SHOWN
    return table(rows) + ([f"... and {count(more, 'more submission')}; --json has all."] if more > 0 else [])


def _commit(git: Commit) -> str:
    changes = {True: ", with uncommitted changes", False: "", None: ", not checked for changes"}
    return git.commit + changes[git.dirty]
