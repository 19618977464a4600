"""Handles the script's side of Python tasks: their calls, and the environments that they run in."""
