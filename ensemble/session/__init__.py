"""A session on disk: its files, its settings, its inbox, and how sessions are found."""
