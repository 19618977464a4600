"""Defines what a machine is: the schema of machine files, the shipped files, and topology arithmetic."""
