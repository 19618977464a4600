"""Keeps a pilot with a million tasks small and quick."""

import gc


def collect_rarely() -> None:
    """Makes garbage collections rare.

    The state is millions of objects that live to the end, and each full collection would walk them all.
    """
    gc.set_threshold(100_000, 50, 1000)
