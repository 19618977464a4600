"""Handles classes that travel by value, such as a script's own.

cloudpickle keeps one object for each such class in a process, and writes the pickled attributes over it at
every load. Left at that, a result would overwrite the script's class with the call's copy, methods and their
globals included; and an attribute that one call has added would be there for the next.
"""

import contextlib
from abc import ABCMeta
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

SETTER = "_class_setstate"
"""The function of cloudpickle's that a pickle calls to fill a class in."""
_sent: "WeakSet[type]" = WeakSet()
_received: "WeakKeyDictionary[type, set[str]]" = WeakKeyDictionary()
"""Each with the attributes that it had before it was filled in."""


def send(value: Any, reduced: Any) -> Any:
    """Takes what cloudpickle has made of any value, and gives what is to be pickled."""
    if reduced is NotImplemented or getattr(reduced[-1], "__name__", None) != SETTER:
        return reduced
    _sent.add(value)
    # Named tuples and other metaclasses see to their slots themselves.
    if "__slots__" not in vars(value) or type(value) not in (type, ABCMeta) or issubclass(value, tuple):
        return reduced
    # The copy would have a `__dict__` instead, and its instances would not fit the original.
    make, (metaclass, name, bases, namespace, *rest), *others = reduced
    return make, (metaclass, name, bases, namespace | {"__slots__": value.__slots__}, *rest), *others


def fill_in(setter: Callable[[type, Any], object], kind: type, state: Any) -> None:
    """Sets a loaded class's attributes, and drops those added since. This process's own class is left alone."""
    if kind not in _received:
        if kind in _sent:
            return  # It is this process's own.
        _received[kind] = set(vars(kind))
    for name in vars(kind).keys() - _received[kind] - state[0].keys():
        with contextlib.suppress(AttributeError):
            delattr(kind, name)
    setter(kind, state)
