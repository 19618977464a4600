"""A session as other tools see it: RabbitMQ events, MongoDB documents and RADICAL profiles, all from the journal."""
