"""This package makes the pilot's decisions.

Nothing here does I/O or reads a clock, so plans and simulations run the same code.
"""
