"""The pilot: the process in the batch job that runs the workflow."""
