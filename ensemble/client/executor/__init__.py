"""Provides `Executor`, and the session that runs its calls."""
