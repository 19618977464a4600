"""Lets Parsl run its apps on an `Executor`."""

from ensemble.adapters.parsl.executor import EnsembleExecutor

__all__ = ["EnsembleExecutor"]
