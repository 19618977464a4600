"""Prepares the data from which the scripts of the report draw."""
