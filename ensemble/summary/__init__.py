"""Counts a session's tasks in classes, and stores them beside a large journal, so that readers need not replay it."""

FEWEST_TASKS = 20_000
"""A session with fewer gets no summary. Its replay takes about as long as the start of a command."""
