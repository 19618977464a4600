"""Spares a loop of `submit` the pickling of a function that is provably as it was."""

import sys
from collections.abc import Callable
from functools import lru_cache
from operator import is_
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType

from ensemble.client.python.calls import Calls
from ensemble.functions.packing import is_small

_ABSENT = object()
_MOST_FUNCTIONS = 16
_OF_THE_MODULE = ("__package__", "__name__", "__path__", "__file__")
"""The globals that cloudpickle sends with every function."""


class PackedFunctions:
    """Packs functions, and remembers the last one for as long as all that its pickle was made from stays the same."""

    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._last: tuple[list[object], int, str] = [], 0, ""

    def packed(self, function: Callable[..., object]) -> str:
        import cloudpickle  # Packing needs it in any case.

        parts: list[object] = [self._calls.store]
        if cloudpickle.list_registry_pickle_by_value() or not _add_parts(function, parts, set()):
            return self._calls.function(function)
        # A pickle also names those submodules of its modules that have been imported.
        (known, modules, packed), modules_now = self._last, len(sys.modules)
        if modules != modules_now or len(known) != len(parts) or not all(map(is_, known, parts)):
            packed = self._calls.function(function)
            self._last = parts, modules_now, packed
        return packed


def _add_parts(value: object, parts: list[object], seen: set[int]) -> bool:
    """Lists the objects that the pickle of `value` is made from. Returns False if one of them can change in place."""
    parts.append(value)
    if value is _ABSENT or is_small(value) or id(value) in seen or _travels_by_name(value):
        return True
    if type(value) is not FunctionType or len(seen) == _MOST_FUNCTIONS:
        return False
    if value.__dict__ or value.__closure__ or value.__kwdefaults__:
        return False
    seen.add(id(value))
    parts += value.__code__, value.__name__, value.__qualname__, value.__defaults__, *value.__annotations__
    held = [value.__globals__.get(name, _ABSENT) for name in _names_in(value.__code__)]
    held += value.__module__, value.__doc__, *(value.__defaults__ or ()), *value.__annotations__.values()
    return all(_add_parts(each, parts, seen) for each in held)


def _travels_by_name(value: object) -> bool:
    if type(value) is ModuleType:
        return sys.modules.get(value.__name__) is value
    if not isinstance(value, FunctionType | BuiltinFunctionType | type) or value.__module__ == "__main__":
        return False
    return getattr(sys.modules.get(value.__module__), value.__qualname__, None) is value


@lru_cache(maxsize=256)
def _names_in(code: CodeType) -> frozenset[str]:
    """Returns at least the names of the globals that are sent with this code."""
    inner = (_names_in(each) for each in code.co_consts if type(each) is CodeType)
    return frozenset(code.co_names).union(_OF_THE_MODULE, *inner)
