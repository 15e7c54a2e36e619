"""What a mask's values mean: reading them as they were saved, and finding a folder's classes."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage

from metrics import IGNORE
from support import formats
from support.files import PICTURES, Case, InputError, extension, note
from support.formats import Geometry

MAX_CLASSES = 64  # with the background
COLOUR = 1 << 24  # a mask's value is a plain number, or COLOUR + 0xRRGGBB
REST = 1 << 25  # stands for every value that --classes does not name


@dataclass
class Mask:
    """A mask as saved. Only the whole folder can tell which class each value is: see Legend."""

    path: Path
    codes: np.ndarray  # (D, H, W) uint8: positions in `values`
    values: list[int]  # all that it holds at its own size
    edges: set[int] = field(default_factory=set)  # values that look like the smoothing of an edge
    palette: dict[int, int] = field(default_factory=dict)  # value -> index, if it has a palette
    blurred: bool = False  # a small class may have been taken for noise


def parse_classes(words: Sequence[str] | None) -> list[int] | None:
    """The values that --classes names."""
    if not words:
        return None
    try:
        listed = [
            REST if word == "rest" else _colour(word) if word[0] == "#" else int(word)
            for word in " ".join(words).replace(",", " ").split()
        ]
    except ValueError:
        listed = []
    if not 2 <= len(set(listed)) == len(listed) <= MAX_CLASSES or min(listed) < 0:
        raise InputError(
            f"--classes takes from 2 to {MAX_CLASSES} different values, background first: numbers, "
            "colours such as '#ff0000', or 'rest' for all other values."
        )
    return listed


def _colour(word: str) -> int:
    return int(_pack(np.frombuffer(bytes.fromhex(word[1:]), np.uint8)))


def _pack(pixels: np.ndarray) -> np.ndarray:
    """One number for each (r, g, b): its level if it is grey, else COLOUR + 0xRRGGBB."""
    r, g, b = np.moveaxis(pixels, -1, 0).astype(np.int32)
    return np.where((r == g) & (g == b), r, COLOUR | r << 16 | g << 8 | b)


def _unpack(value: int) -> tuple[int, ...]:
    return tuple((value - COLOUR).to_bytes(3)) if value >= COLOUR else (value,) * 3


def _names(values: Sequence[int]) -> list[str]:
    return [
        "rest" if v == REST else f"#{v - COLOUR:06x}" if v >= COLOUR else str(v) for v in values
    ]


def _distinct(array: np.ndarray) -> list[int]:
    return np.unique(formats.runs(array)[1]).astype(int).tolist()


# One mask ----------------------------------------------------------------------------------------


def read_mask(
    case: Case, grid: Geometry, listed: list[int] | None = None, size: Sequence[int] | None = None
) -> Mask:
    """A case's masks, joined, on its image's `grid` or else reduced to `size`."""
    mask, *others = (_read_file(path, grid, listed) for path in case.masks)
    for other in others:
        a, b = mask.codes, other.codes
        if ((a != b) & (a != 0) & (b != 0)).any():
            raise InputError(f"{mask.path} and {other.path} disagree. Join them into one mask.")
        mask.codes, mask.edges = np.maximum(a, b), mask.edges | other.edges
        mask.values = sorted({*mask.values, *other.values})
    raw = grid.turn(mask.codes)
    if size:
        rows, columns = (
            ((np.arange(new) + 0.5) * old / new).astype(int)
            for new, old in zip(size, raw.shape[1:], strict=True)
        )
        raw = raw[:, rows][:, :, columns]
    if listed:
        named = [value for value in mask.values if value in listed]
        mask.values = named + [REST] * (len(named) < len(mask.values))
        mask.codes = np.full(raw.shape, len(mask.values) - 1, np.uint8)
        for code, value in enumerate(named):
            mask.codes[raw == value] = code
        return mask
    if len(mask.values) > MAX_CLASSES or mask.values[0] < 0:
        raise InputError(
            f"The mask {mask.path} holds {len(mask.values)} values from {mask.values[0]}. None may "
            f"be negative, or past the limit of {MAX_CLASSES} classes. Name those that count with "
            "--classes, background first; `--classes 0 rest` makes one class of all but 0."
        )
    mask.codes = np.zeros(raw.shape, np.uint8)
    for value in mask.values[1:]:
        mask.codes += raw >= value
    return mask


def marks_something(case: Case) -> bool:
    return any(len(_read_file(path, Geometry(()), [0]).values) > 1 for path in case.masks)


def _read_file(path: Path, image: Geometry, listed: list[int] | None) -> Mask:
    """A Mask whose `codes` are still its values, and lie as the image is stored."""
    if extension(path) in PICTURES:
        with formats.picture_at(path) as picture:
            mask = _painted(formats.upright(picture), path, listed)
    else:
        mask = Mask(
            path, formats.measure(path, "label").on(image).turn(formats.voxels(path, "label")), []
        )
    if mask.codes.dtype.kind == "f":
        found = formats.runs(mask.codes)[1]
        if not np.allclose(found, np.rint(found), atol=1e-2, rtol=0):
            raise InputError(f"The mask {path} holds fractions. Save whole class numbers.")
        mask.codes = np.rint(mask.codes).astype(np.int32)
    mask.values = mask.values or _distinct(mask.codes)
    return mask


def _painted(picture: Image.Image, path: Path, listed: list[int] | None) -> Mask:
    shown = picture
    if picture.has_transparency_data and picture.mode in ("P", "PA", "LA", "RGB", "RGBA"):
        # Painted on a clear layer: what is transparent is background.
        layer = picture.convert("RGBA")
        shown, alpha = Image.merge("RGB", layer.convert("RGBa").split()[:3]), layer.getchannel("A")
        if not shown.getbbox() and len(set(alpha.getextrema())) > 1:  # painted in black
            shown = alpha
    pixels = formats.pixels(shown)
    raw = _pack(pixels) if pixels.ndim == 3 else pixels
    if pixels.dtype != np.uint8:
        return Mask(path, raw[None], [])
    if picture.format in ("JPEG", "MPO"):
        return _sharpen(pixels, path)
    mask = Mask(path, raw[None], values := _distinct(raw))
    if picture.mode == "P":
        # Colours, not indices, say what a class is: editors renumber a palette when they save.
        indices = np.asarray(picture)
        used = _distinct(indices)
        named = listed and not set(listed[1:]) & set(values) and set(listed[1:]) & set(used)
        if named or len(values) == 1 < len(used):  # unless only the indices can be meant
            return Mask(path, indices[None], used)
        mask.palette = {int(raw.flat[(indices == index).argmax()]): index for index in used}
    if listed or len(values) <= 2 or values[-1] < MAX_CLASSES:
        return mask
    # A class fills a 3 x 3 square somewhere, or stands out from both sides. Smoothing does neither.
    low, high = ndimage.minimum_filter(raw, 3), ndimage.maximum_filter(raw, 3)
    thin = set(values[1:]) - set(_distinct(np.where(low == high, raw, values[0])))
    if len(thin) > 8:
        return _sharpen(pixels, path)
    between = (low < raw) & (raw < high)
    mask.edges = {value for value in thin if between[raw == value].mean() > 0.5}
    return mask


def _sharpen(pixels: np.ndarray, path: Path) -> Mask:
    """Undo JPEG noise or anti-aliasing. That is only certain for one class on black."""
    pixels = np.atleast_3d(pixels)
    level = pixels.max(axis=2)
    if not level.any():
        return Mask(path, level[None], [0])
    bright = pixels[level > level.max() // 2]
    colours, counts = np.unique(
        _pack(np.broadcast_to(bright, (len(bright), 3))), return_counts=True
    )
    paint = np.array(_unpack(int(colours[counts.argmax()])))
    paint = np.where(paint >= 240, 255, np.where(paint < 16, 0, paint))
    from_paint = np.abs(pixels - paint[: pixels.shape[2]].astype(np.int16)).max(axis=2)
    # Smoothing leaves a narrow slope between black and the paint. A third class is a plateau.
    third = ndimage.binary_erosion((level > 32) & (from_paint > 32))
    slopes = ndimage.morphological_gradient(level, 3)[third] if third.any() else np.zeros(0)
    if level.max() < MAX_CLASSES or (slopes <= 16).sum() > 0.005 * len(bright):
        raise _ambiguous(path)
    raw = np.where(from_paint < level, _pack(paint), 0).astype(np.int32)
    return Mask(path, raw[None], [], blurred=int((slopes <= 40).sum()) >= 3)


def _ambiguous(path: Path) -> InputError:
    return InputError(
        f"The mask {path} has JPEG noise or smoothed edges, which make several classes, or class "
        "numbers, ambiguous. Save it as PNG without anti-aliasing, and name them with --classes."
    )


# A folder's masks --------------------------------------------------------------------------------


@dataclass
class Legend:
    """The value that stands for each class in the user's masks. Class 0 is the background."""

    values: list[int]
    palette: list[int] | None = None  # each class's palette index, if all masks agree on one
    listed: list[int] | None = None  # by --classes; a value that it does not name is ignored
    sparse: bool = False  # a volume's blank slices were not drawn, and are ignored

    @classmethod
    def of(cls, masks: Sequence[Mask], listed: list[int] | None = None) -> "Legend":
        seen = Counter(value for mask in masks for value in set(mask.values) - mask.edges)
        where = f"The masks in {masks[0].path.parent}"
        if listed:
            if absent := [value for value in listed if value not in seen]:
                raise InputError(f"{where} never hold {_names(absent)[0]}, which --classes names.")
            pictures = extension(masks[0].path) in PICTURES and REST != listed[0]
            spare = next(v for v in [255] * pictures + [*range(256)] if v not in listed)
            return cls([spare if value == REST else value for value in listed], listed=listed)
        # Masks saved as 0/1 and as 0/255 mean the same, unless one file holds both.
        if set(seen) == {0, 1, 255} and not any({1, 255} <= set(m.values) for m in masks):
            del seen[1 if seen[1] <= seen[255] else 255]
        values = sorted(seen)
        if len(values) > MAX_CLASSES:
            raise InputError(
                f"{where} hold {len(values)} values between them, past the limit of {MAX_CLASSES} "
                "classes. `--classes 0 rest` makes one class of all but 0."
            )
        if len(values) < 2:
            raise InputError(f"{where} mark nothing: all are blank.")
        if smoothed := [mask.path for mask in masks if mask.edges - set(values)]:
            note(f"thin in-between shades, as in {smoothed[0]}, count as anti-aliasing.")
        index = dict(pair for mask in masks for pair in mask.palette.items())
        agreed = all(mask.palette and mask.palette.items() <= index.items() for mask in masks)
        if agreed and len({index[value] for value in values}) == len(values):
            values.sort(key=lambda value: (value != 0, index[value]))
            return cls(values, [index[value] for value in values])
        if values[0] != 0 and values[-1] >= COLOUR:  # no black, so some colour is the background
            values.sort(key=_commonest_at_the_edges(masks).__ne__)
        return cls(values)

    def names(self) -> list[str]:
        return _names(self.listed or self.values)

    def classes(self, mask: Mask) -> np.ndarray:
        """The mask as class numbers, (D, H, W) uint8."""
        table = [self._class_of(value, mask) for value in mask.values]
        same = table == list(range(len(table)))
        classes = mask.codes if same else np.array(table, np.uint8)[mask.codes]
        if self.sparse and len(classes) > 1:
            return np.where(classes.any(axis=(1, 2), keepdims=True), classes, np.uint8(IGNORE))
        return classes

    def _class_of(self, value: int, mask: Mask) -> int:
        if self.listed:
            return self.listed.index(value) if value in self.listed else IGNORE
        if value in self.values:
            return self.values.index(value)
        if self.values in ([0, 1], [0, 255]) and (value in (1, 255) or value in mask.edges):
            return int(value not in mask.edges or value >= 128)
        if len(self.values) == 2 and value in mask.edges:
            gaps = [math.dist(_unpack(value), _unpack(known)) for known in self.values]
            return int(gaps[1] < gaps[0])
        cause = "along its edges only, as anti-aliasing would" if value in mask.edges else "too"
        raise InputError(
            f"The classes are {', '.join(self.names())}, but the mask {mask.path} holds "
            f"{_names([value])[0]} {cause}. Save it with those values alone."
        )

    def write(self, classes: np.ndarray, source: Path, path: Path) -> bool:
        """Save class numbers in these values, as formats.write_mask does."""
        coloured, palette = max(self.values) >= COLOUR, None
        numbers = self.palette or (list(range(len(self.values))) if coloured else self.values)
        table = np.array(numbers, np.min_scalar_type(max(numbers)))
        if extension(source) in PICTURES and (coloured or self.palette):
            colours = np.array([_unpack(value) for value in self.values]).astype(np.uint8)
            if self.palette:
                palette = np.zeros((256, 3), np.uint8)
                palette[self.palette] = colours
            else:
                table = colours
        return formats.write_mask(table[classes], palette, source, path)


def _commonest_at_the_edges(masks: Sequence[Mask]) -> int:
    area: Counter[int] = Counter()
    for mask in masks:
        rim = np.append(mask.codes[:, [0, -1]], mask.codes[:, :, [0, -1]])
        area.update(dict(zip(mask.values, np.bincount(rim) / rim.size, strict=False)))
    return area.most_common(1)[0][0]


def refuse_doubts(legend: Legend, masks: Sequence[Mask], ask_about_slices: bool) -> None:
    """Stop a new run on masks that have a second likely meaning."""
    for mask in masks:
        if mask.blurred:
            raise _ambiguous(mask.path)
    volumes = [mask for mask in masks if len(mask.codes) > 2] if ask_about_slices else []
    drawn = [np.flatnonzero((m.codes != m.codes[:, :1, :1]).any(axis=(1, 2))) for m in volumes]
    gaps = [gap for slices in drawn for gap in np.diff(slices).tolist()]
    if len(gaps) >= 3 and gaps.count(1) < 0.2 * len(gaps):
        raise InputError(
            f"The masks in {masks[0].path.parent} have blank slices between drawn ones throughout. "
            "Add --blank-slices ignore if those were not drawn, or else --blank-slices background."
        )
    if legend.listed:
        return
    background, *others = values = legend.values
    held = [[value for value in others if value in mask.values] for mask in masks]
    alone = [value for value in others if sum(value in one for one in held) == 1]
    if (outer := _commonest_at_the_edges(masks)) != background:
        doubt = f"{_names([outer])[0]}, not {legend.names()[0]}, is commonest at their edges"
    elif len(others) > 1 and len(masks) >= 5 and alone:
        only = next(mask.path for mask in masks if alone[0] in mask.values)
        doubt = f"{_names(alone)[0]} is in {only} alone"
    elif len(others) > 1 and others[-1] in (255, 65535) and others[-2] < MAX_CLASSES:
        doubt = f"{others[-1]} beside small numbers often marks pixels to ignore"
    elif (
        len(others) > 3
        and len({*map(len, held)} - {0}) > 2
        and all(one == others[: len(one)] for one in held)
    ):
        doubt = "each counts from the first upwards, as numbered objects of one class would"
    else:
        return
    raise InputError(
        f"The masks in {masks[0].path.parent} hold {', '.join(_names(values))}, but {doubt}. Name "
        "the classes with --classes, background first; other values are then ignored. "
        "`--classes 0 rest` makes one class of all but 0."
    )
