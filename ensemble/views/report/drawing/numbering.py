"""Lets the page's data hold what repeats only once, and refer to it by number."""

from collections.abc import Hashable
from typing import Generic, TypeVar

_Key = TypeVar("_Key", bound=Hashable)


class Numbers(dict[_Key, int], Generic[_Key]):
    """Gives each key the next number when it is first looked up."""

    def __missing__(self, key: _Key) -> int:
        self[key] = len(self)
        return self[key]
