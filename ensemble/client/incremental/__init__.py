"""Brings a session up to date with an edited workflow, and runs only what the edit makes necessary."""
