"""The pilot is the process in the batch job that runs the workflow."""
