"""How a Python call travels and runs.

A session holds a copy of this package under another name, for interpreters that have no Ensemble. So its
imports are relative, and it needs only the standard library and cloudpickle.
"""
