"""The worker, one a node: starts, watches and ends processes. It imports only the standard library."""
