"""Turns a task's layout into the command line and the files that start its ranks, by pure functions."""
