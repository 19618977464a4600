"""Spares Python's cycle collector work that would find nothing."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType


@contextmanager
def collector_paused() -> Iterator[None]:
    """Switches Python's cycle collector off for a block.

    While many thousands of objects are made and none is dropped, the cycle collector only doubles the time.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def long_lived() -> Iterator[None]:
    """Puts the objects that a block makes straight into the collector's oldest generation.

    On their way there, they would each be walked twice.
    """
    with collector_paused():
        yield
        if not gc.get_freeze_count():  # What the script has frozen stays so.
            gc.freeze()
            gc.unfreeze()


def import_quickly(name: str) -> ModuleType:
    """Imports a large module, whose objects are `long_lived`."""
    if name in sys.modules:
        return import_module(name)  # Which waits, if another thread is still importing it.
    with long_lived():
        return import_module(name)
