"""Holds what the user describes, in Python or YAML, and translates it into what the pilot runs."""
