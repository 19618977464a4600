"""Renders a session as one HTML page, for `ensemble report`.

`findings` works out the figures, `sections` puts them into HTML, and `drawing` gives the scripts what they draw from.
The style and the scripts in `browser` go into the page.
"""
