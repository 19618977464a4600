"""Compares states."""

import dataclasses


def everything(state):
    """Returns all fields of a state and of its parts. It is equal for a replay and for a summary with its tail."""

    def fields(part, *links):
        return {f.name: getattr(part, f.name) for f in dataclasses.fields(part) if f.name not in links}

    return (
        fields(state, "pipelines", "tasks", "replaced", "_shapes"),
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
