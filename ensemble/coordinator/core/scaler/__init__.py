"""Holds the parts of `scaling.py`: the work that is left, what jobs can take of it, and what limits a pool."""
