"""Ensemble runs pipelines of simulations in one batch job, with every rank in its place."""

from importlib import import_module

TYPE_CHECKING = False  # A local run starts its pilot before `typing` has been imported.

__version__ = "0.1.0"
version = __version__
__all__ = [
    "AppManager", "Executor", "Pipeline", "Stage", "Task", "Verbatim", "exceptions", "results", "states", "tools",
    "version",
]  # fmt: skip

if TYPE_CHECKING:
    from ensemble import exceptions, states, tools
    from ensemble.client.executor.pool import Executor
    from ensemble.client.manager.appmanager import AppManager
    from ensemble.views.results import results
    from ensemble.workflow.fields import Verbatim
    from ensemble.workflow.pipeline import Pipeline, Stage
    from ensemble.workflow.task import Task

_HOMES = {
    "AppManager": "ensemble.client.manager.appmanager",
    "Executor": "ensemble.client.executor.pool",
    "Pipeline": "ensemble.workflow.pipeline",
    "Stage": "ensemble.workflow.pipeline",
    "Task": "ensemble.workflow.task",
    "Verbatim": "ensemble.workflow.fields",
    "results": "ensemble.views.results",
}


def __getattr__(name: str) -> object:
    # The pilot and `ensemble inspect` pass through this module too, and must not pay for the client.
    if name not in __all__:
        raise AttributeError(f"module 'ensemble' has no attribute {name!r}")
    import_module("ensemble.exceptions").report_without_traceback()
    if name in _HOMES:
        return getattr(import_module("ensemble.collector").import_quickly(_HOMES[name]), name)
    return import_module(f"ensemble.{name}")
