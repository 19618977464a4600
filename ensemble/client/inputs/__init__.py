"""The files that tasks read: which they are, their digests, and whether they have changed since a task ran."""
