"""Refuses the objects in a call, mostly Ensemble's own, that make no sense in another process."""

from concurrent.futures import Executor, Future
from types import GeneratorType
from typing import Any

from ensemble import states
from ensemble.functions.packing import Shared
from ensemble.workflow.pipeline import Pipeline, Stage
from ensemble.workflow.task import Task

_OF_NOTE = (Task, Stage, Pipeline, Future, Executor, Shared, GeneratorType)


class Unsendable(Exception):
    """A value cannot be sent to another process. The text has the remedy."""


def reduce(value: object, sender: Task | None = None) -> Any:
    """Refuses or pickles Ensemble's own objects, as a pickler's `reducer_override`.

    A task's function may refer to that task, its `sender`.
    """
    if not isinstance(value, _OF_NOTE) or value is sender:
        return NotImplemented
    if isinstance(value, Future):
        raise Unsendable(
            "it holds a future. Pass future.result() instead, or give the future as an argument of an Executor's call."
        )
    if isinstance(value, GeneratorType):
        raise Unsendable("it holds a generator. Make a list of it.")
    if isinstance(value, Executor):
        raise Unsendable(
            "it holds an Executor, and calls cannot submit calls. Return what is to be done, and submit that "
            "from the script."
        )
    if isinstance(value, Shared):
        raise Unsendable("it holds a value that another Executor has shared. Use this one's share().")
    if value.state not in states.FINAL:
        raise Unsendable(
            f"it holds {value.luid}, which has not ended, so the call would get a copy without results. "
            "Set `args` in the post_exec of the stage before, where the results are known. With an Executor, pass "
            "the task's future."
        )
    if "_ens_result" not in vars(value):
        return NotImplemented
    # Only this process can load the result, so the copy gets the value.
    result = vars(value)["_ens_result"]()
    return object.__new__, (type(value),), vars(value) | {"_ens_result": lambda: result}
