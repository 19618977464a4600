"""This package looks after a whole session: what is ready, which job gets it, and which jobs there are."""
