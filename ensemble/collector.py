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


def import_quickly(name: str) -> ModuleType:
    """Imports a large module, and puts its objects straight into the collector's oldest generation.

    On their way there, they would each be walked twice.
    """
    if name in sys.modules:
        return import_module(name)  # Which waits, if another thread is still importing it.
    with collector_paused():
        module = import_module(name)
        if not gc.get_freeze_count():  # What the script has frozen stays so.
            gc.freeze()
            gc.unfreeze()
    return module
