"""This package packs a Python call, and runs it in another process.

A session holds a copy of this package under another name, for interpreters that have no Ensemble. So its
imports are relative, and it needs only the standard library and cloudpickle.
"""
