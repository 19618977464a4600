"""The end of `ensemble --on HOST` at which the user sits. It uses nothing that only Linux has."""
