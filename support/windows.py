"""A slice as windows of one shape. Cases of any size then stack, and a network sees only those."""

import itertools
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Windows:
    """Slices of `size`, cut into n windows of `crop` that overlap by a quarter or more.

    A slice that is smaller lies in the middle of its window, with zeros around it.
    """

    size: tuple[int, int]
    crop: tuple[int, int]
    blend: float = 0.0  # the sigma of --blend, in this case's slices

    def corners(self) -> list[tuple[int, ...]]:
        def starts(side: int, window: int) -> list[int]:
            if side <= window:
                return [-((window - side) // 2)]
            gaps = math.ceil((side - window) / (0.75 * window))
            return [n * (side - window) // gaps for n in range(gaps + 1)]

        return list(itertools.product(*map(starts, self.size, self.crop)))

    def __len__(self) -> int:
        return len(self.corners())

    def _margins(self, top: int, left: int) -> list[int]:
        """What a slice has to the left, right, top and bottom of a window. It may be negative."""
        (height, width), (h, w) = self.size, self.crop
        return [left, width - w - left, top, height - h - top]

    def cut(self, slices: Tensor) -> Tensor:
        """From (D, ..., *size) to (D n, ..., *crop)."""
        if self.size == self.crop:
            return slices
        windows = [F.pad(slices, [-m for m in self._margins(*at)]) for at in self.corners()]
        return torch.stack(windows, dim=1).flatten(0, 1)

    def join(self, windows: Tensor) -> Tensor:
        """From (D n, C, *crop) to (D, C, *size). Where they overlap, a window's middle leads."""
        if self.size == self.crop:
            return windows
        (height, width), (h, w) = self.size, self.crop
        windows = F.interpolate(windows, self.crop, mode="bilinear")  # --grow had made them smaller
        windows = windows.unflatten(0, (-1, len(self)))
        if len(self) == 1:
            return F.pad(windows[:, 0], self._margins(*self.corners()[0]))
        weight = torch.outer(*(torch.hann_window(n + 1)[1:] for n in self.crop)).to(windows.device)
        total = windows.new_zeros(len(windows), windows.shape[2] + 1, max(height, h), max(width, w))
        for window, corner in zip(windows.unbind(1), self.corners(), strict=True):
            top, left = (max(0, start) for start in corner)
            total[:, :-1, top : top + h, left : left + w] += window * weight
            total[:, -1, top : top + h, left : left + w] += weight
        top, left = (-start for start in self.corners()[0])
        return (total[:, :-1] / total[:, -1:])[..., top : top + height, left : left + width]
