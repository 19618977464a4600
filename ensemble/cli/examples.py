"""Formats the examples with which each command's help ends."""


def examples(*commands: str) -> str:
    """Returns an epilog with one command per line. The backspace keeps click from wrapping them."""
    title = "Examples:" if len(commands) > 1 else "Example:"
    return "\n".join(["\b", title, *(f"  {command}" for command in commands)])
