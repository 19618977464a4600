"""Answers imports of `radical.entk`, and leaves the rest of `radical` to the packages that are installed."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from pkgutil import extend_path
from types import ModuleType

from ensemble.entk import names
from ensemble.exceptions import InputError, Refused, report_without_traceback

_STAND_IN = str(Path(__file__).with_name("_path"))


class MissingModule(InputError, ModuleNotFoundError):
    """A script has imported a part of `radical` that is not there.

    Its `name` stays unset: Python would replace the message with its own in `from radical import utils`.
    """


def install() -> None:
    """Makes `radical.entk` stand for Ensemble in this process from now on, even if EnTK is installed."""
    if any(isinstance(finder, _EntkFinder) for finder in sys.meta_path):
        return
    if "radical.entk" in sys.modules:
        raise Refused("EnTK's own radical.entk has been imported already. Call install() before that import.")
    sys.meta_path[:] = [_EntkFinder(), *sys.meta_path, _FallbackFinder()]
    if _STAND_IN not in sys.path:
        sys.path.insert(min(1, len(sys.path)), _STAND_IN)
    report_without_traceback()


class _Loader:
    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        names.fill(module)


def _spec(name: str) -> ModuleSpec:
    return ModuleSpec(name, _Loader(), origin="ensemble", is_package=True)  # type: ignore[arg-type]


class _EntkFinder:
    """Answers for `radical.entk`. It comes first in `sys.meta_path`, and so hides an installed EnTK."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name in names.ENTK:
            return _spec(name)
        if name.startswith("radical.entk."):
            raise MissingModule(
                f"{name} is a part of EnTK's inside, and Ensemble has only the interface: Pipeline, Stage, Task, "
                "AppManager, states, exceptions and tools. Remove the import."
            )
        return None


class _FallbackFinder:
    """Answers for the rest of `radical`. It comes last, and so is asked only for what is not installed."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if not name.startswith("radical."):
            return None
        # The script may have added to sys.path since `radical` was imported.
        if name.count(".") == 1 and (found := PathFinder.find_spec(name, extend_path([], "radical"))):
            return found
        if name in names.PILOT:
            return _spec(name)
        if name == "radical.utils":
            raise MissingModule(
                "this needs radical.utils, which is not installed and is no part of Ensemble. "
                f"Install it: {sys.executable} -m pip install 'radical.utils<1.103'"
            )
        if name == "radical.analytics":
            raise MissingModule(f"radical.analytics is not installed. {names.NO_PROFILES}")
        return None
