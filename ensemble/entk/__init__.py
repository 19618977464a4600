"""Runs scripts that import `radical.entk`: `python -m ensemble.entk SCRIPT`, or `install()` before the import."""

from ensemble.entk.importer import install

__all__ = ["install"]
