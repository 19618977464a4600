"""The end of `ensemble --on HOST` that ssh starts on the host, for the length of one command."""
