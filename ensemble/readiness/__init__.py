"""Holds the rules for when a waiting task may ask for a place. The core applies them, and the views explain by them."""
