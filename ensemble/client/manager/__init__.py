"""Provides `AppManager`, and all that keeps a script's objects and its session in step."""
