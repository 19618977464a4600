"""The parts of peers.py and testbed.py: one module a contender, and what they share."""
