"""The working size and the steps for a user's folder, from its images and masks, as in nnU-Net."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from support.formats import Geometry
from support.masks import REST, Mask

THICK = 8  # pixels across that a structure should keep
WINDOW = 192  # the side of a window, where a slice is larger than WHOLE
WHOLE = 256**2  # pixels
BLEND = 1.5  # slices: the widest sigma of --blend
MEMORY = 2**28  # pixels in all slices. Colour, and the windows' overlap, take it to 2 GB or so
WORK = 360e6  # pixels in all batches of SADT's stage 2: under ten minutes on 2 cores
OVERHEAD = 3000  # for each image, the pixels that take as long as the optimizer does


def thickness(mask: Mask, listed: Sequence[int] | None) -> float:
    """Of the thinnest class, as a share of the slice's side."""
    codes = mask.codes[:: 1 + len(mask.codes) // 64]
    return _thinnest(codes, (1, 2), mask, listed) / math.sqrt(codes[0].size)


def blend(mask: Mask, grid: Geometry, listed: Sequence[int] | None) -> float:
    """In millimetres: a fifth of the depth of the shallowest class, which then survives it.

    A picture, or a mask that marks nothing, gives 0.
    """
    step = 1 + mask.codes.shape[1] // 128
    slices = _thinnest(mask.codes[:, ::step, ::step], (0,), mask, listed) / 5
    return min(slices, BLEND) * grid.gap * (len(mask.values) > 1) * (len(mask.codes) > 1)


def _thinnest(
    codes: np.ndarray, axes: Sequence[int], mask: Mask, listed: Sequence[int] | None
) -> float:
    """Twice a class's area over its outline, along these axes."""
    outline = np.zeros(len(mask.values))
    for along in (codes.swapaxes(0, axis) for axis in axes):
        a, b = along[1:], along[:-1]
        edge = a != b
        outline += np.bincount(np.append(a[edge], b[edge]), minlength=len(outline))
    widths = [
        2 * np.count_nonzero(codes == code) / outline[code]
        for code, value in enumerate(mask.values)
        if outline[code] and value not in mask.edges and (value != REST or REST in (listed or ()))
    ]
    return float(min(widths, default=math.inf))


def size(grids: Sequence[Geometry], thicknesses: Sequence[float], least: int) -> tuple[int, int]:
    """Of a typical slice: no larger than it is, nor than its thinnest structure needs.

    `least` is the side of one whose structures are large.
    """
    shape = np.median([grid.shape[1:] for grid in grids], axis=0)
    side = math.sqrt(shape.prod())
    if fields := [grid.field for grid in grids if grid.field]:
        shape = np.median(fields, axis=0)  # so that pixels are square
    thinnest = np.median([one for one in thicknesses if one < math.inf] or [1.0])
    room = math.sqrt(MEMORY / sum(grid.shape[0] for grid in grids))
    # A small image is doubled, since the network halves it at once.
    wanted = max(min(THICK / thinnest, side, room), min(least, 2 * side))
    return _sides(np.rint(shape * wanted / math.sqrt(shape.prod()) / 16))


def crop(size: tuple[int, int], fields: Sequence[Sequence[float]] | None) -> tuple[int, int] | None:
    """The whole of the largest slice, if that is small. `fields` are as an Encoding has them."""
    largest = _sides(
        np.ceil(np.multiply(size, np.divide(fields[2], fields[1]) if fields else 1) / 16)
    )
    if math.prod(largest) > WHOLE:
        return min(largest[0], WINDOW), min(largest[1], WINDOW)
    return largest if fields else None


def _sides(sixteens: np.ndarray) -> tuple[int, int]:
    height, width = (16 * sixteens).clip(32, 2048)
    return int(height), int(width)


def steps(cfg: Any, teachers: bool) -> int:
    """As many as take the same time at any size. With no teachers, a step is cheaper."""
    pixels = cfg.batch * (math.prod(cfg.crop or cfg.size) + OVERHEAD)
    cost = 1 if teachers else 0.45 if cfg.pretrain_on == "labelled" else 0.7
    return 100 * math.ceil(WORK / (pixels * cost) / 100)
