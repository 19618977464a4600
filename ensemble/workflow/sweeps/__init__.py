"""Lets the passes over a workflow work on the model and the columns of a sweep, and not on each copy."""
