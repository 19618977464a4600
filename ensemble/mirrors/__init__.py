"""Shows a session's journal to other tools, as RabbitMQ events, MongoDB documents and RADICAL profiles."""
