"""Pure functions from a task's layout to the command line and the files that start its ranks."""
