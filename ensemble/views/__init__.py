"""Renders what users read: progress, summaries, plans, reports and the answers of `status` and `inspect`."""
