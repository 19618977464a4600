"""What users read: progress, summaries and the answers of `inspect`."""
