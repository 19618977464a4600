"""Defines what each module of `radical.entk` and `radical.pilot` holds."""

from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import NoReturn

import ensemble
from ensemble import exceptions, states
from ensemble.exceptions import EnTKError, EnTKMissingError, InputError

_Names = Mapping[str, object]

_INTERFACE = "1.93.0"
"""Scripts compare EnTK's version to learn what it can do."""
NO_PROFILES = "A run writes no RADICAL profiles; `ensemble export SESSION --radical DIR` makes them."
_RETIRED = {
    "ResourceManager": "Set `resource_desc` and `workflow` on the AppManager.",
    "Profiler": NO_PROFILES,
    **dict.fromkeys(("Kernel", "ResourceHandle", "EoP", "PoE"), "Use Pipeline, Stage and Task."),
}
_PROFILE_TOOLS = (
    "get_hostmap", "get_hostmap_deprecated", "get_session_description", "get_session_profile",
    "write_session_description",
)  # fmt: skip


class _Retired(InputError, ImportError):
    pass


def _version() -> _Names:
    detail = f"{_INTERFACE}+ensemble.{ensemble.__version__}"
    return {
        **dict.fromkeys(("version", "version_short", "version_base", "version_tag"), _INTERFACE),
        **dict.fromkeys(("__version__", "version_detail"), detail),
        "version_branch": "ensemble",
    }


def _classes(*names: str) -> _Names:
    return {name: getattr(ensemble, name) for name in names}


def _top() -> _Names:
    # `version` is a module too. Importing that later would put it in the place of the string.
    for part in ("states", "exceptions", "utils", "version", "appman", "pipeline", "stage", "task"):
        import_module(f"radical.entk.{part}")
    return {**_classes("AppManager", "Pipeline", "Stage", "Task"), **_version(), "__getattr__": _not_in_entk}


def _not_in_entk(name: str) -> NoReturn:
    if name in _RETIRED:
        raise _Retired(f"{name} is of EnTK before 0.7, and Ensemble does not have it. {_RETIRED[name]}")
    raise AttributeError(f"module 'radical.entk' has no attribute {name!r}")


def _states() -> _Names:
    ranks = {"state_numbers": states.state_numbers}
    return {name: value for name, value in vars(states).items() if name.isupper()} | ranks


def _exceptions() -> _Names:
    names = ("EnTKError", "EnTKMissingError", "EnTKTypeError", "EnTKValueError")
    return {
        **{name: getattr(exceptions, name) for name in names},
        "MissingError": exceptions.EnTKMissingError,
        "TypeError": exceptions.EnTKTypeError,
        "ValueError": exceptions.EnTKValueError,
        # The built-in two catch ours. Under their names, ours would not catch the script's own.
        "__all__": [*names, "MissingError"],
    }


def _unavailable(name: str, remedy: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: object, **keywords: object) -> NoReturn:
        raise EnTKError(f"radical.entk.utils.{name} is not available. {remedy}")

    return refuse


def _utils() -> _Names:
    return {
        **{name: _unavailable(name, NO_PROFILES) for name in _PROFILE_TOOLS},
        "write_workflows": _unavailable("write_workflows", "Use AppManager(write_workflow=True)."),
    }


def _tools() -> _Names:
    tools = import_module("ensemble.tools")
    return {name: getattr(tools, name) for name in tools.__all__}


def _pilot_constants() -> _Names:
    return {name: name for name in ("MPI", "OpenMP", "CUDA", "ROCm", "POSIX")}


def _pilot_states() -> _Names:
    return {"FINAL": states.FINAL, **{name: name for name in ("NEW", *states.FINAL)}}


def _pilot() -> _Names:
    import_module("radical.pilot.states")
    import_module("radical.pilot.constants")
    return {**_pilot_constants(), **_pilot_states(), **_version(), "__getattr__": _not_in_pilot}


def _not_in_pilot(name: str) -> NoReturn:
    raise EnTKMissingError(
        f"radical.pilot.{name} is not available: Ensemble has only RADICAL-Pilot's constants, such as OpenMP and "
        "FAILED. Describe the work with Pipeline, Stage and Task, or install radical.pilot."
    )


_HOMES = {
    "AppManager": ("appman", "appman.appmanager"),
    "Pipeline": ("pipeline", "pipeline.pipeline"),
    "Stage": ("stage", "stage.stage"),
    "Task": ("task", "task.task"),
}
ENTK: dict[str, Callable[[], _Names]] = {
    "radical.entk": _top,
    "radical.entk.exceptions": _exceptions,
    "radical.entk.states": _states,
    "radical.entk.version": _version,
    **{f"radical.entk.{path}": _tools for path in ("tools", "tools.darshan", "tools.provenance")},
    **{f"radical.entk.{path}": _utils for path in ("utils", "utils.prof_utils")},
    **{f"radical.entk.{path}": partial(_classes, name) for name, paths in _HOMES.items() for path in paths},
}
PILOT: dict[str, Callable[[], _Names]] = {
    "radical.pilot": _pilot,
    "radical.pilot.constants": _pilot_constants,
    "radical.pilot.states": _pilot_states,
}


def fill(module: ModuleType) -> None:
    vars(module).update((ENTK | PILOT)[module.__name__]())
