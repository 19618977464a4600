"""Decides which task starts next, and which CPUs and GPUs each of its ranks gets. No I/O, no clock."""
