"""Brings a session up to date with an edited script, whose callbacks build its workflow as it runs."""
