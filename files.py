"""File formats: which files make a case, pixels in, masks out, and downloads.

A case is one picture or one volume. Its arrays are (D, H, W), with D = 1 for a picture.
docs/data.md gives the rules from the user's side.
"""

import csv
import gzip
import hashlib
import math
import os
import shutil
import sys
import unicodedata
import urllib.request
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, PngImagePlugin
from scipy import ndimage
from tqdm import tqdm

MAX_PIXELS = 64_000_000  # in a picture or a slice
MAX_VOXELS = 512 * 512 * 2048
MAX_CLASSES = 64  # with the background
Image.MAX_IMAGE_PIXELS = None  # `measure` applies our own, lower limit

PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff")
NIFTI = (".nii.gz", ".nii")
FORMATS = (*PICTURES, *NIFTI, ".h5")
CLUTTER = ("", ".txt", ".csv", ".md", ".db", ".ini", ".json", ".cfg", ".list")
MASK_ENDINGS = ("_mask", "_segmentation", "_gt")
COLOUR = 1 << 24  # a mask's value is a plain number, or COLOUR + 0xRRGGBB


class InputError(Exception):
    """Something that the user can put right. It is shown without a traceback."""


def note(message: str) -> None:
    tqdm.write(f"Note: {message}", file=sys.stderr)


# Which files make a case -------------------------------------------------------------------------


@dataclass(frozen=True)
class Case:
    name: str
    image: Path | None  # None for a synthetic case
    mask: Path | None
    labelled: bool


def extension(path: Path) -> str:
    return ".nii.gz" if path.name.lower().endswith(".nii.gz") else path.suffix.lower()


def case_name(path: Path) -> str:
    """The name without folder or format. NFC, as macOS spells accents its own way."""
    name = path.name[: -len(extension(path))] if extension(path) in FORMATS else path.name
    return unicodedata.normalize("NFC", name)


def scans_in(folder: Path, quiet: bool = False) -> dict[str, Path]:
    """Every picture and volume below `folder`, by case name."""
    found: dict[str, Path] = {}
    unknown = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        for path in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
            name = case_name(path)
            if extension(path) not in FORMATS:
                unknown += [] if extension(path) in CLUTTER else [path]
            elif not name.endswith("_4d" if extension(path) in NIFTI else "_superpixels"):
                _add(found, name, path)
    if unknown and not quiet:
        note(f"skipped {len(unknown)} file(s) of a format that is not read, such as {unknown[0]}")
    return dict(sorted(found.items()))


def _add(found: dict[str, Path], name: str, path: Path) -> None:
    other = found.setdefault(name, path)
    if other == path:
        return
    # A NIfTI file often lies beside its own unzipped copy.
    if {extension(other), extension(path)} == set(NIFTI):
        with reading(path), reading(other):
            if np.array_equal(_voxels(other), _voxels(path), equal_nan=True):
                return
    raise InputError(f"{other} and {path} both belong to case '{name}'. Remove or rename one.")


def owner(mask_name: str) -> str:
    """The case that a mask belongs to: 'x' for 'x_mask', 'x_segmentation' or 'x_gt'."""
    return mask_name.rpartition("_")[0] if mask_name.lower().endswith(MASK_ENDINGS) else mask_name


def pair(images: Mapping[str, Path], masks: Mapping[str, Path]) -> list[Case]:
    owned: dict[str, Path] = {}
    for name, path in masks.items():
        name = name if name in images else owner(name)
        if name not in images:
            raise InputError(f"The mask {path} has no image named '{name}'. Rename or remove it.")
        _add(owned, name, path)
    return [Case(name, path, owned.get(name), name in owned) for name, path in images.items()]


def read_list(path: Path) -> list[str]:
    """The entries of a list file, one to a line, without their folders."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    lines = (line.strip().strip('"') for line in unicodedata.normalize("NFC", text).splitlines())
    return [line.replace("\\", "/").rpartition("/")[2] for line in lines if line]


def checksum(path: Path | None) -> str:
    if path is None:
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha1").hexdigest()[:16]


# Reading -----------------------------------------------------------------------------------------


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Each decoder has its own exceptions for a damaged file, and few of them name it."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"Cannot read {path}; is it truncated or damaged? ({error})") from error


@contextmanager
def _picture(path: Path) -> Iterator[Image.Image]:
    # Given a name, Pillow would memory-map a plain TIFF, and garble it if it is tagged as turned.
    with path.open("rb") as file, Image.open(file) as picture:
        yield picture


def _nifti(path: Path) -> Any:
    import nibabel

    return nibabel.load(path)


def _voxels(path: Path, dataset: str = "image") -> np.ndarray:
    if extension(path) == ".h5":
        import h5py

        with h5py.File(path) as file:
            voxels = file[dataset][()]
    else:
        voxels = np.asarray(_nifti(path).dataobj).T  # NIfTI's axes run column, row, slice
    return voxels.reshape(-1, *voxels.shape[-2:])


@dataclass(frozen=True)
class Geometry:
    shape: tuple[int, ...]  # (D, H, W)
    spacing: tuple[float, ...] | None = None  # millimetres along each axis
    directions: str | None = None  # where the axes point, such as "LPS"


def measure(path: Path) -> Geometry:
    """Read the header alone, and refuse what is past the limits."""
    spacing = directions = None
    with reading(path):
        if extension(path) in NIFTI:
            import nibabel

            volume = _nifti(path)
            shape = (*volume.shape, 1)[: max(3, volume.ndim)][::-1]
            unit = {"meter": 1e3, "micron": 1e-3}.get(volume.header.get_xyzt_units()[0], 1.0)
            spacing = tuple(unit * float(x) for x in volume.header["pixdim"][3:0:-1])
            if volume.header["sform_code"] or volume.header["qform_code"]:
                directions = "".join(map(str, nibabel.aff2axcodes(volume.affine)))
        elif extension(path) == ".h5":
            import h5py

            with h5py.File(path) as file:
                shape = (1, *file["image" if "image" in file else "label"].shape)
        else:
            with _picture(path) as picture:
                # A camera's JPEG may hold a preview as a second frame (MPO).
                if picture.format != "MPO" and getattr(picture, "n_frames", 1) > 1:
                    raise InputError(f"{path} has several pages. Save a stack as NIfTI.")
                shape = (1, picture.height, picture.width)
                if _turned(picture):
                    shape = (1, picture.width, picture.height)
    if math.prod(shape[:-3]) > 1:
        raise InputError(f"{path} has four dimensions. Save each frame as a file of its own.")
    if math.prod(shape[-2:]) > MAX_PIXELS or math.prod(shape) > MAX_VOXELS:
        raise InputError(
            f"{path} is {_spell(shape[-3:])}, past the limit of {MAX_PIXELS // 10**6} megapixels "
            f"a picture and {MAX_VOXELS // 10**6} million voxels a volume. Crop or reduce it."
        )
    return Geometry(shape[-3:], spacing, directions)


def _turned(picture: Image.Image) -> bool:
    """Whether an EXIF tag swaps the width and the height that Pillow reports."""
    # Pillow applies a TIFF's tag itself, and would decode a whole PNG to search for a late one.
    if picture.format == "TIFF" or "exif" not in picture.info:
        return False
    return picture.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)


def _upright(picture: Image.Image) -> Image.Image:
    if "exif" in picture.info:
        ImageOps.exif_transpose(picture, in_place=True)
    return picture


def _spell(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape[:0:-1] if shape[0] == 1 else shape[::-1]))


def check_headers(case: Case) -> None:
    if case.image is None:
        return
    image = measure(case.image)
    mask = measure(case.mask) if case.mask else image
    if mask.shape != image.shape:
        raise InputError(
            f"The mask {case.mask} is {_spell(mask.shape)}, but its image {case.image} is "
            f"{_spell(image.shape)} (as displayed, after any EXIF rotation)."
        )
    if image.directions and mask.directions and image.directions != mask.directions:
        raise InputError(
            f"The axes of the mask {case.mask} point {mask.directions}, but those of its image "
            f"point {image.directions}. Save both in one orientation."
        )


def read_image(path: Path, size: Sequence[int]) -> np.ndarray:
    """(D, channels, *size), scaled to 0-1 over the whole case. Grey has 1 channel, colour 3."""
    with reading(path):
        if extension(path) not in PICTURES:
            planes = _voxels(path)[:, None]
        else:
            with _picture(path) as file:
                file.draft(None, (2 * max(size),) * 2)  # a JPEG decodes at down to 1/8 size
                pixels = _pixels(_upright(file), is_mask=False)
            planes = np.moveaxis(np.atleast_3d(pixels), 2, 0)[None]
        low, high = float(np.nanmin(planes)), float(np.nanmax(planes))
        if not math.isfinite(high - low):
            raise InputError(f"{path} holds infinite values, or no numbers at all.")

        def shrink(plane: np.ndarray) -> np.ndarray:
            plane = np.nan_to_num((plane.astype(np.float32) - low) / (high - low or 1), copy=False)
            return np.asarray(
                Image.fromarray(plane).resize((size[1], size[0]), Image.Resampling.BILINEAR)
            )

        return np.array([[shrink(plane) for plane in channels] for channels in planes])


def _pixels(picture: Image.Image, is_mask: bool) -> np.ndarray:
    """(H, W) if the picture is grey, however it was saved, else (H, W, 3)."""
    if picture.mode in ("L", "F") or picture.mode.startswith("I"):
        return np.asarray(picture)
    if picture.mode == "1":
        return np.asarray(picture.convert("L"))
    if is_mask and picture.has_transparency_data:
        # A mask painted on a clear layer: what is transparent is background.
        layer = picture.convert("RGBA")
        pixels = np.asarray(layer.convert("RGBa"))[..., :3]
        alpha = np.asarray(layer.getchannel("A"))
        if not pixels.any() and alpha.min() < alpha.max():  # painted in black
            return alpha
    else:
        pixels = np.asarray(picture.convert("RGB"))
    grey = np.array_equal(pixels[..., 0], pixels[..., 1])
    return pixels[..., 0] if grey and np.array_equal(pixels[..., 0], pixels[..., 2]) else pixels


@dataclass
class Mask:
    """A mask as saved. Only the whole folder can tell which class each value is: see Legend."""

    path: Path
    codes: np.ndarray  # (D, H, W) uint8: positions in `values`
    values: list[int]
    edges: set[int]  # values that look like the smoothing of an edge
    palette: dict[int, int]  # value -> palette index, if the file has a palette


def read_mask(path: Path, size: Sequence[int] | None = None) -> Mask:
    """Read a mask at its own size, or else reduce it to `size`."""
    edges: set[int] = set()
    palette: dict[int, int] = {}
    with reading(path):
        if extension(path) in PICTURES:
            with _picture(path) as picture:
                plane, edges, palette = _painted_values(_upright(picture), path)
            raw = plane[None]
        else:
            raw = _voxels(path, "label")
    if raw.dtype.kind == "f":
        if not np.allclose(raw, np.rint(raw), atol=1e-2, rtol=0):
            raise InputError(f"The mask {path} holds fractions. Save whole class numbers.")
        raw = np.rint(raw).astype(np.int32)
    values = _distinct(raw)
    if len(values) > MAX_CLASSES:
        raise InputError(
            f"The mask {path} holds {len(values)} values, past the limit of {MAX_CLASSES} classes."
        )
    if values[0] < 0:
        raise InputError(f"The mask {path} holds {values[0]}. Class numbers cannot be negative.")
    if size:
        rows, columns = (
            ((np.arange(new) + 0.5) * old / new).astype(int)
            for new, old in zip(size, raw.shape[1:], strict=True)
        )
        raw = raw[:, rows][:, :, columns]
    codes = np.zeros(raw.shape, np.uint8)
    for value in values[1:]:
        codes += raw >= value
    return Mask(path, codes, values, edges, palette)


def _distinct(array: np.ndarray) -> list[int]:
    """np.unique, but sorting only the places where the value changes: a mask has few."""
    flat = array.ravel()
    return np.unique(np.append(flat[:1], flat[1:][flat[1:] != flat[:-1]])).astype(int).tolist()


def _pack(pixels: np.ndarray) -> np.ndarray:
    """One number for each (r, g, b): its level if it is grey, else COLOUR + 0xRRGGBB."""
    r, g, b = np.moveaxis(pixels, -1, 0).astype(np.int32)
    return np.where((r == g) & (g == b), r, COLOUR | r << 16 | g << 8 | b)


def _unpack(value: int) -> tuple[int, ...]:
    return tuple((value - COLOUR).to_bytes(3)) if value >= COLOUR else (value,) * 3


def _painted_values(
    picture: Image.Image, path: Path
) -> tuple[np.ndarray, set[int], dict[int, int]]:
    """A picture's values (H, W), those that may be smoothed edges, and its palette."""
    pixels = _pixels(picture, is_mask=True)
    raw = _pack(pixels) if pixels.ndim == 3 else pixels
    if pixels.dtype != np.uint8:
        return raw, set(), {}
    if picture.format in ("JPEG", "MPO"):
        return _sharpen(pixels, path), set(), {}
    values, palette = _distinct(raw), {}
    if picture.mode == "P":
        # Colours, not indices, say what a class is: editors renumber a palette when they save.
        indices = np.asarray(picture)
        used = _distinct(indices)
        palette = {int(raw.flat[(indices == index).argmax()]): index for index in used}
        if len(values) == 1 < len(used):  # unless it is all one colour
            return indices, set(), {}
    if len(values) <= 2 or values[-1] < MAX_CLASSES:
        return raw, set(), palette
    # A class fills a 3 x 3 square somewhere, or stands out from both sides. Smoothing does neither.
    low, high = ndimage.minimum_filter(raw, 3), ndimage.maximum_filter(raw, 3)
    thin = set(values[1:]) - set(_distinct(raw[low == high]))
    if len(thin) > 8:
        return _sharpen(pixels, path), set(), {}
    between = (low < raw) & (raw < high)
    return raw, {value for value in thin if between[raw == value].mean() > 0.5}, palette


def _sharpen(pixels: np.ndarray, path: Path) -> np.ndarray:
    """Undo JPEG noise or anti-aliasing. That is only certain for one class on black."""
    pixels = np.atleast_3d(pixels)
    level = pixels.max(axis=2)
    if not level.any():
        return level
    bright = pixels[level > level.max() // 2]
    colours, counts = np.unique(
        _pack(np.broadcast_to(bright, (len(bright), 3))), return_counts=True
    )
    paint = np.array(_unpack(int(colours[counts.argmax()])))
    paint = np.where(paint >= 240, 255, np.where(paint < 16, 0, paint))
    from_paint = np.abs(pixels - paint[: pixels.shape[2]].astype(np.int16)).max(axis=2)
    # Smoothing leaves a narrow slope between black and the paint. A third class is a plateau.
    third = ndimage.binary_erosion((level > 32) & (from_paint > 32))
    third &= ndimage.morphological_gradient(level, 3) <= 16
    if level.max() < MAX_CLASSES or third.sum() > 0.005 * len(bright):
        raise InputError(
            f"The mask {path} has JPEG noise or smoothed edges, which make several classes, or "
            "class numbers, ambiguous. Save it as PNG without anti-aliasing, with at most "
            f"{MAX_CLASSES} classes."
        )
    return np.where(from_paint < level, _pack(paint), 0).astype(np.int32)


@dataclass
class Legend:
    """The value that stands for each class in the user's masks. Class 0 is the background."""

    values: list[int]
    palette: list[int] | None = None  # each class's palette index, if all masks agree on one

    @classmethod
    def of(cls, masks: Sequence[Mask]) -> "Legend":
        seen = Counter(value for mask in masks for value in set(mask.values) - mask.edges)
        # Masks saved as 0/1 and as 0/255 mean the same, unless one file holds both.
        if set(seen) == {0, 1, 255} and not any({1, 255} <= set(m.values) for m in masks):
            del seen[1 if seen[1] <= seen[255] else 255]
        values = sorted(seen)
        if len(values) > MAX_CLASSES:
            raise InputError(
                f"The masks in {masks[0].path.parent} hold {len(values)} values between them, "
                f"past the limit of {MAX_CLASSES} classes."
            )
        if len(values) < 2:
            raise InputError(f"The masks in {masks[0].path.parent} mark nothing: all are blank.")
        if smoothed := [mask.path for mask in masks if mask.edges - set(values)]:
            note(
                f"thin in-between shades, as in {smoothed[0]}, count as anti-aliasing, not a class."
            )
        index = dict(pair for mask in masks for pair in mask.palette.items())
        agreed = all(mask.palette and mask.palette.items() <= index.items() for mask in masks)
        if agreed and len({index[value] for value in values}) == len(values):
            values.sort(key=lambda value: (value != 0, index[value]))
            return cls(values, [index[value] for value in values])
        if values[0] != 0 and values[-1] >= COLOUR:  # no black: the commonest colour is background
            area: Counter[int] = Counter()
            for mask in masks:
                area.update(dict(zip(mask.values, np.bincount(mask.codes.ravel()), strict=False)))
            values.sort(key=lambda value: value != area.most_common(1)[0][0])
        return cls(values)

    def names(self) -> list[str]:
        return [f"#{v - COLOUR:06x}" if v >= COLOUR else str(v) for v in self.values]

    def classes(self, mask: Mask) -> np.ndarray:
        """The mask as class numbers, (D, H, W) uint8."""
        table = [self._class_of(value, mask) for value in mask.values]
        if table == list(range(len(table))):
            return mask.codes
        return np.array(table, np.uint8)[mask.codes]

    def _class_of(self, value: int, mask: Mask) -> int:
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
            f"{Legend([value]).names()[0]} {cause}. Save it with those values alone."
        )


# Writing -----------------------------------------------------------------------------------------


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Write to the path yielded; `path` then changes all at once, or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{path.name}")
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_mask(classes: np.ndarray, legend: Legend, source: Path, folder: Path) -> Path:
    """Save class numbers (D, H, W) in the legend's values, to match the image `source`."""
    coloured = max(legend.values) >= COLOUR
    numbers = legend.palette or (list(range(len(legend.values))) if coloured else legend.values)
    plain = np.array(numbers, np.min_scalar_type(max(numbers)))[classes]
    is_picture = extension(source) in PICTURES
    path = folder / (f"{source.stem}.png" if is_picture else source.name)
    with atomic(path) as partial:
        if is_picture:
            colours = np.array([_unpack(v) for v in legend.values]).astype(np.uint8)
            by_colour = coloured and not legend.palette
            picture = Image.fromarray(colours[classes[0]] if by_colour else plain[0])
            if legend.palette:
                table = np.zeros((256, 3), np.uint8)
                table[legend.palette] = colours
                picture.putpalette(table.tobytes())
            credit = PngImagePlugin.PngInfo()
            credit.add_text("Source", "model-labelled")
            picture.save(partial, pnginfo=credit)
        elif extension(source) in NIFTI:
            original = _nifti(source)
            volume = type(original)(plain.T.reshape(original.shape), None, original.header)
            volume.set_data_dtype(plain.dtype)
            volume.header["cal_min"] = volume.header["cal_max"] = 0  # the scan's display window
            content = volume.to_bytes()
            zipped = extension(source) == ".nii.gz"
            partial.write_bytes(gzip.compress(content, 3, mtime=0) if zipped else content)
        else:
            import h5py

            with h5py.File(partial, "w") as file:
                file.create_dataset("label", data=plain, compression="gzip")
    return path


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    def cell(value: Any) -> Any:
        if isinstance(value, str) and value.lstrip().startswith(tuple("=+-@")):
            return f"'{value}"  # or a spreadsheet would run a file's name as a formula
        return float(f"{value:.7g}") if isinstance(value, float) else value

    columns = list(dict.fromkeys(column for row in rows for column in row))
    with atomic(path) as partial, partial.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        writer.writerows({column: cell(value) for column, value in row.items()} for row in rows)


# Downloads ---------------------------------------------------------------------------------------


def download(archives: Iterable[tuple[str, str]], root: Path) -> None:
    """Fetch each (folder, address) ZIP. ROOT/folder appears only once it is whole."""
    for name, address in archives:
        if (root / name).exists():
            continue
        scratch = root / f".partial-{name}"
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(parents=True)
        try:
            with urllib.request.urlopen(address, timeout=60) as reply:
                bar = tqdm.wrapattr(reply, "read", total=reply.length, desc=name)
                with bar as stream, (scratch / "archive.zip").open("wb") as file:
                    shutil.copyfileobj(stream, file)
            # A ZIP's index is its last part and each entry has a CRC, so a cut file fails here.
            with zipfile.ZipFile(scratch / "archive.zip") as archive:
                for entry in tqdm(archive.infolist(), "unpacking", unit="file", leave=False):
                    archive.extract(entry, scratch / "content")
            inner = scratch / "content" / name
            (inner if inner.is_dir() else inner.parent).rename(root / name)
        except (OSError, HTTPException, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(
                f"The download of {address} failed or was cut short ({error}). Run the command "
                f"again, or fetch that file yourself and unpack it into {root}."
            ) from error
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
