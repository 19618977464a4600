"""Stands in for the script as `__main__`, so that `pickle` and `multiprocessing` find its functions and classes.

Those travel by value, and so belong to no module here, but `pickle` looks them up by name. They are searched for
among what the current call holds, and only when somebody asks, so other calls pay nothing.
"""

import gc
import sys
from collections import deque
from collections.abc import Callable, Iterable
from functools import cache
from types import FunctionType, ModuleType
from typing import Any

from . import arguments
from .store import Store

_FOR_A_CHILD = """\
import sys
sys.path.insert(0, {carried!r})
from {module} import lookup_in_a_child
__getattr__ = lookup_in_a_child({directory!r}, {packed!r})
"""


class ScriptModule:
    """Replaces this process's `__main__` by a module that has the current call's part of the script."""

    def __init__(self, store: Store, carried: str) -> None:
        """`carried` is the directory from which this package is imported."""
        self.call: tuple[object, object, object, str, str] | None = None
        """The function, `args` and `kwargs`; then the function and the arguments as they were packed."""
        self.found: dict[str, object] = {}
        self._store, self._carried = store, carried
        self._runner = sys.modules["__main__"]
        module = sys.modules["__main__"] = ModuleType("__main__")
        vars(module)["__getattr__"] = self._attribute

    def _attribute(self, name: str) -> object:
        if name == "__file__":
            is_for_a_child = self.call and "multiprocessing.spawn" in sys.modules
            return self._file_for_a_child() if is_for_a_child else self._runner.__file__
        if name not in self.found:
            self.found[name] = _find(name, self.call[:3] if self.call else ())
        return self.found[name]

    def _file_for_a_child(self) -> str:
        """Returns a file that loads the call. A child that is not forked runs this in place of the script."""
        assert self.call is not None
        directory = self._store.directory
        text = _FOR_A_CHILD.format(
            carried=self._carried, module=__name__, directory=directory, packed=self.call[3:]
        )
        return f"{directory}/{self._store.put(memoryview(text.encode()))}"


def lookup_in_a_child(directory: str, packed: tuple[str, str]) -> Callable[[str], object]:
    """Returns the `__getattr__` of `__main__` for a child that `multiprocessing` has started afresh."""
    store = Store(directory)
    load = cache(lambda line: arguments.unpack(line, store))

    @cache
    def attribute(name: str) -> object:
        return _find(name, map(load, packed))

    return attribute


def _find(name: str, roots: Iterable[object]) -> object:
    """Returns the script's function or class of this name, from the first of the `roots` that leads to one."""
    seen: set[int] = set()
    for root in () if name.startswith("__") else roots:
        unread: deque[Any] = deque([root])
        while unread:
            value = unread.popleft()
            kind = type(value)
            if id(value) in seen or issubclass(kind, ModuleType):
                continue
            seen.add(id(value))
            if kind is FunctionType or issubclass(kind, type):
                if value.__module__ != "__main__":
                    continue
                # A global goes first: it may be a decorator's wrapper, around a function of the same name.
                if kind is FunctionType and _is_the_scripts(value) and name in value.__globals__:
                    return value.__globals__[name]
                if value.__qualname__ == name:
                    return value
            unread.extend(filter(gc.is_tracked, gc.get_referents(value)))
    raise AttributeError(f"the call has brought no {name!r} from its script")


def _is_the_scripts(function: FunctionType) -> bool:
    return bool(function.__globals__.get("__name__") == "__main__")
