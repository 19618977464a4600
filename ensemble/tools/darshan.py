"""EnTK's Darshan helpers can be imported. Using one is refused: a run without the traces would be wasted."""

from typing import NoReturn

from ensemble.exceptions import Refused


def _refuse(name: str) -> NoReturn:
    raise Refused(
        f"{name}: Ensemble has no Darshan helpers. To trace a task, load Darshan in its pre_exec and set "
        "task.prefix = 'env LD_PRELOAD=$DARSHAN_ROOT/lib/libdarshan.so'. For the graph, use task.annotate()."
    )


def cache_darshan_env(*arguments: object, **keywords: object) -> NoReturn:
    _refuse("cache_darshan_env")


def with_darshan(*arguments: object, **keywords: object) -> NoReturn:
    _refuse("with_darshan")


def enable_darshan(*arguments: object, **keywords: object) -> NoReturn:
    _refuse("enable_darshan")


def annotate_task_with_darshan(task: object) -> None:
    """Does nothing, as in EnTK when Darshan has not been enabled."""
