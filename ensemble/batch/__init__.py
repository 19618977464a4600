"""Drives the batch systems: each submits, watches and cancels the pilot, and tells it what it was granted."""
