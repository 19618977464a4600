"""What the user describes, in Python or YAML, and its translation into what the pilot runs."""
