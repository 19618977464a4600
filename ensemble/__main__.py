"""Runs the command line as `python -m ensemble`."""

from ensemble.cli import main

main()
