"""The worker runs on each node, and starts, watches and ends processes. It imports only the standard library."""
