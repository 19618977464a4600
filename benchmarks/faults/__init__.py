"""Holds the parts of chaos.py."""
