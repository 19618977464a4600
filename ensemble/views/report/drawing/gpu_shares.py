"""Gives each task that shares a GPU its own part of that GPU's band in the timeline.

The scheduler only counts the shares. Which part is whose matters to the drawing alone.
"""

from collections import defaultdict
from collections.abc import Hashable

from ensemble.model.shape import WHOLE_GPU

Piece = tuple[int, int]
"""From where to where, in millionths of the GPU."""


class GpuShares:
    def __init__(self) -> None:
        self._taken: defaultdict[Hashable, list[tuple[int, int, float]]] = defaultdict(list)

    def take(self, gpu: Hashable, share: int, start: float, end: float) -> tuple[Piece, ...]:
        """Returns the pieces that a task has for this time: one, if it can. Tasks have to come in order of `start`."""
        taken = self._taken[gpu] = sorted(each for each in self._taken[gpu] if each[2] > start)
        borders = [0, *(border for low, high, _ in taken for border in (low, high)), WHOLE_GPU]
        gaps = [(low, high) for low, high in zip(borders[::2], borders[1::2], strict=True) if low < high]
        pieces, left = [], share
        for low, high in next(([gap] for gap in gaps if gap[1] - gap[0] >= share), gaps):
            if left:
                pieces.append((low, min(high, low + left)))
                left -= pieces[-1][1] - low
        taken += ((low, high, end) for low, high in pieces)
        # Only clocks that disagree can make a GPU seem more than full.
        return tuple(pieces) or ((WHOLE_GPU - share, WHOLE_GPU),)
