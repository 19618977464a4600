"""The journal is the truth about a session: an append-only file of records, and the state that they add up to."""
