"""This package makes the decisions about a whole session. The pilot of a session without pools uses parts of it too.

Nothing here does I/O or reads a clock, so plans and simulations run the same code.
"""
