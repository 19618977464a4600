"""Compares states, and what the views show of them."""

import dataclasses
import json

import msgspec

from ensemble.views import export, selection, summary
from ensemble.views.status import StatusView


def shown(observer, now, names):
    """Returns what `status`, and `status` and `inspect` of these tasks, show. None of them walks all tasks."""
    tasks = [each for name in names for each in selection.select(observer.state, name)]
    view = StatusView(observer, now)
    pieces = msgspec.json.encode(view.as_json(tasks)), b"".join(export.as_json(observer, tasks))
    found = [json.loads(piece, parse_float=lambda text: round(float(text), 2)) for piece in pieces]
    return *found, view.text(), summary.next_command(observer.session, observer.census())


def everything(state):
    """Returns all fields of a state and of its parts. It is equal for a replay and for a summary with its tail."""

    def fields(part, *links):
        return {f.name: getattr(part, f.name) for f in dataclasses.fields(part) if f.name not in links}

    return (
        fields(state, "pipelines", "tasks", "replaced", "_shapes", "packs_copies", "_listed_in_order"),
        {uid: each.index for uid, each in state.tasks.items()},
        [
            (
                (each.spec.uid, each.spec.name, each.spec.services, fields(each, "spec", "stages")),
                [
                    (s.spec.uid, s.spec.name, s.spec.callback, fields(s, "spec", "pipeline", "tasks"))
                    for s in each.stages
                ],
                [fields(t, "stage") for s in each.stages for t in s.tasks],
            )
            for each in state.pipelines.values()
        ],
    )
