"""`Executor`, and the session that carries its calls."""
