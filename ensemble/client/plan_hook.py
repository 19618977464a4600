"""Lets `ensemble plan` learn what a script would submit."""

from collections.abc import Callable

from ensemble.client.job import target

on_run: Callable[[target.RunRequest], None] | None = None
"""`ensemble plan` sets this to see a script's run in place of submitting it."""
