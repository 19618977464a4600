"""Renders a session as one HTML page, for `ensemble report`.

The style and the scripts beside this file go into it.
"""
