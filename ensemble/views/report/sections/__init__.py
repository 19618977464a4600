"""Renders the parts of the report that need no script."""
