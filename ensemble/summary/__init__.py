"""Keeps a summary and an index beside a large journal, so that a reader needs only the records after them."""
