"""Keeps a session on disk: its files, its settings and its inbox, and how it is found and submitted."""
