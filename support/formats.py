"""Pictures, NIfTI and h5: headers and orientation, voxels in, and model-labelled masks out."""

import gzip
import itertools
import math
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, PngImagePlugin, UnidentifiedImageError

from support.files import NIFTI, PICTURES, Case, InputError, atomic, extension, parts, reading

MAX_PIXELS = 64_000_000  # in a picture or a slice
MAX_VOXELS = 512 * 512 * 2048
Image.MAX_IMAGE_PIXELS = None  # `measure` applies our own, lower limit
OPPOSITE = dict(zip("LRAPSI", "RLPAIS", strict=True))
TAG = "model-labelled"


@contextmanager
def picture_at(path: Path) -> Iterator[Image.Image]:
    # Given a name, Pillow would memory-map a plain TIFF, and garble it if it is tagged as turned.
    with reading(path), path.open("rb") as file:
        try:
            picture = Image.open(file)
        except UnidentifiedImageError:
            raise InputError(
                f"Cannot read {path}. It is damaged, or of a kind that Pillow does not open, such "
                "as a TIFF of 64-bit numbers: save that with 32 bits."
            ) from None
        yield picture


@contextmanager
def _nifti(path: Path) -> Iterator[Any]:
    """By its content, since browsers and unzippers leave a name that no longer fits it."""
    import nibabel

    with reading(path), path.open("rb") as raw:
        file: Any = gzip.open(raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        second = nibabel.Nifti2Header.may_contain_header(file.read(540))
        yield (nibabel.Nifti2Image if second else nibabel.Nifti1Image).from_stream(file)


@contextmanager
def _h5(path: Path) -> Iterator[Any]:
    import h5py

    with reading(path), h5py.File(path) as file:
        yield file


# Headers -----------------------------------------------------------------------------------------


@dataclass(frozen=True)
class Geometry:
    """A case's grid. Once `arranged`, it is the grid that the network sees."""

    shape: tuple[int, ...]  # (D, H, W)
    spacing: tuple[float, ...] | None = None  # millimetres along each axis
    affine: np.ndarray | None = None  # from the stored (column, row, slice) to the scanner's space
    exif: int = 1  # a picture's orientation tag
    order: tuple[int, ...] = (0, 1, 2)  # the stored axis that each of D, H and W is
    flips: tuple[int, ...] = ()  # the stored axes that run the other way

    @property
    def field(self) -> list[float] | None:
        """A slice's height and width in millimetres."""
        return [self.shape[n] * self.spacing[n] for n in (1, 2)] if self.spacing else None

    @property
    def gap(self) -> float:
        """Millimetres from one slice to the next, or 1 if that is not known."""
        return self.spacing[0] if self.spacing else 1.0

    @property
    def axes(self) -> str:
        """Where the columns, rows and slices count towards, such as "LPS"; "" if not known."""
        if self.affine is None:
            return ""
        from nibabel import aff2axcodes

        stored = aff2axcodes(self.affine)[::-1]
        return "".join(OPPOSITE[stored[n]] if n in self.flips else stored[n] for n in self.order)[
            ::-1
        ]

    def arranged(self, axes: str | None, thick_first: bool = True) -> "Geometry":
        """Turned to point along `axes`, but cut across a lone plane or thick slices, if any."""
        if axes is None:
            return self
        order, flips = [0, 1, 2], []
        if axes and (own := self.axes[::-1]):
            order = [own.index(a if a in own else OPPOSITE[a]) for a in axes[::-1]]
            flips = [n for n in range(3) if own[n] not in axes]
        if thick_first:
            steps = self.spacing or (1, 1, 1)
            order.sort(key=lambda n: (self.shape[n] > 1, steps[n] <= 2 * sorted(steps)[1]))
        shape = tuple(self.shape[n] for n in order)
        spacing = self.spacing and tuple(self.spacing[n] for n in order)
        return replace(self, shape=shape, spacing=spacing, order=tuple(order), flips=tuple(flips))

    def on(self, image: "Geometry") -> "Geometry":
        """A mask's grid, turned to lie as its image is stored. `affine` then leads there."""
        if self.affine is None or image.affine is None:
            return replace(self, affine=None)
        relative = replace(self, affine=np.linalg.inv(image.affine) @ self.affine)
        return relative.arranged("RAS", thick_first=False)

    def turn(self, stored: np.ndarray) -> np.ndarray:
        return np.flip(stored, self.flips).transpose(self.order)

    def turn_back(self, arranged: np.ndarray) -> np.ndarray:
        return np.flip(arranged.transpose(np.argsort(self.order).tolist()), self.flips)


def measure(path: Path, dataset: str = "image") -> Geometry:
    """Read the header alone, and refuse what is past the limits."""
    spacing, affine, exif = None, None, 1
    if extension(path) in NIFTI:
        with _nifti(path) as volume:
            header, shape = volume.header, (*volume.shape, 1)[: max(3, volume.ndim)][::-1]
            if header.get_data_dtype().kind not in "iuf":
                raise InputError(f"{path} has colour or complex voxels. Save it as grey.")
            unit = {"meter": 1e3, "micron": 1e-3}.get(header.get_xyzt_units()[0], 1.0)
            spacing = tuple(unit * float(x) for x in header["pixdim"][3:0:-1])
            if (header["sform_code"] or header["qform_code"]) and np.linalg.det(volume.affine):
                affine = volume.affine
    elif extension(path) == ".h5":
        with _h5((slices := parts(path))[0]) as file:
            shape = (len(slices), *file[dataset].shape)
        if shape[-1] <= 4:
            raise InputError(f"{path} seems to be in colour, which h5 may not be. Save it as PNG.")
    else:
        with picture_at(path) as picture:
            # A camera's JPEG may hold a preview as a second frame (MPO).
            if picture.format != "MPO" and getattr(picture, "n_frames", 1) > 1:
                raise InputError(f"{path} has several pages. Save a stack as NIfTI.")
            # Pillow would decode a whole PNG to search for a late tag, and turns a TIFF itself.
            if "exif" in picture.info or picture.format == "TIFF":
                exif = picture.getexif().get(ExifTags.Base.Orientation, 1)
            swapped = exif in (5, 6, 7, 8) and picture.format != "TIFF"
            shape = (1, *(picture.size if swapped else picture.size[::-1]))
    if math.prod(shape[:-3]) > 1:
        raise InputError(f"{path} has four dimensions. Save each frame as a file of its own.")
    if math.prod(shape[-2:]) > MAX_PIXELS or math.prod(shape) > MAX_VOXELS:
        raise InputError(
            f"{path} is {_spell(shape[-3:])}, past the limit of {MAX_PIXELS // 10**6} megapixels "
            f"a picture and {MAX_VOXELS // 10**6} million voxels a volume. Crop or reduce it."
        )
    return Geometry(shape[-3:], spacing, affine, exif)


def _spell(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape[:0:-1] if shape[0] == 1 else shape[::-1]))


def check_headers(case: Case, places: bool, tags: bool) -> Geometry:
    """The image's grid, if its masks lie on it: in shape and, if asked, in place and EXIF tag."""
    assert case.image
    image = measure(case.image)
    for path in case.masks:
        stored = measure(path, "label")
        mask, pair = stored.on(image), f"The mask {path} and its image {case.image}"
        if mask.shape != image.shape:
            raise InputError(
                f"The mask {path} is {_spell(mask.shape)}, but its image {case.image} is "
                f"{_spell(image.shape)} (as displayed, after any EXIF rotation)."
            )
        if mask.affine is not None and (places or stored.axes != image.axes):
            corners = np.array([*itertools.product(*((0, n - 1) for n in stored.shape[::-1]), [1])])
            found = np.sort(corners @ mask.affine[:3].T, axis=0)  # each axis: 4 near, then 4 far
            if (
                np.abs(found - np.outer(np.arange(8) > 3, np.array(image.shape[::-1]) - 1)).max()
                > 0.5
            ):
                raise InputError(
                    f"{pair} lie on different grids, by their headers. Resample the mask onto the "
                    "image or, if their voxels do match, give it the image's header."
                )
        shape_tells = image.exif in (5, 6, 7, 8) and image.shape[1] != image.shape[2]
        if tags and 1 < image.exif <= 8 and mask.exif != image.exif and not shape_tells:
            raise InputError(
                f"{pair} may disagree: only the image has an EXIF tag that turns it. Save the "
                "image without the tag, the way round that the mask was drawn."
            )
    return image


# Voxels ------------------------------------------------------------------------------------------


def voxels(path: Path, dataset: str = "image") -> np.ndarray:
    """A volume as it is stored, (D, H, W)."""
    if extension(path) in NIFTI:
        with _nifti(path) as volume:
            array = np.asarray(volume.dataobj).T  # NIfTI's axes run column, row, slice
    else:
        slices = []
        for part in parts(path):
            with _h5(part) as file:
                slices.append(file[dataset][()])
        array = np.stack(slices) if len(slices) > 1 else slices[0]
    return array.reshape(-1, *array.shape[-2:])


def upright(picture: Image.Image) -> Image.Image:
    if "exif" in picture.info:
        ImageOps.exif_transpose(picture, in_place=True)
    return picture


def pixels(picture: Image.Image) -> np.ndarray:
    """(H, W) if the picture is grey, however it was saved, else (H, W, 3)."""
    if picture.mode in ("L", "F") or picture.mode.startswith("I"):
        return np.asarray(picture)
    if picture.mode == "1":
        return np.asarray(picture.convert("L"))
    rgb = np.asarray(picture.convert("RGB"))
    grey = all(np.array_equal(rgb[..., 0], rgb[..., c]) for c in (1, 2))
    return rgb[..., 0] if grey else rgb


def planes(path: Path, size: Sequence[int], grid: Geometry, careful: bool) -> np.ndarray:
    """An image's values on `grid`, (D, channels, H, W). A JPEG may come nearer to `size`."""
    if extension(path) not in PICTURES:
        return grid.turn(voxels(path))[:, None]
    with picture_at(path) as picture:
        cut = any(";16" in str(tile[3]) for tile in picture.tile) and "RGB" in picture.mode  # type: ignore[attr-defined]
        picture.draft(None, (2 * max(size),) * 2)  # it decodes at down to 1/8 size
        values = pixels(upright(picture))
        if careful and cut and values.max() < 64:
            raise InputError(
                f"{path} is 16-bit RGB, of which only the top 8 bits can be read, and those are "
                "nearly empty. Save it as 16-bit grey, or as 8-bit RGB."
            )
        if careful and picture.mode == "P" and values.ndim == 3:
            # A table that runs smoothly only shows a grey picture in colour: a photo's is jumbled.
            table = np.reshape(picture.getpalette() or [], (-1, 3))
            if len(table) == 256 and np.abs(np.diff(table, axis=0)).max() <= 32:
                values = np.asarray(picture)
    return np.moveaxis(np.atleast_3d(values), 2, 0)[None]


# Model-labelled masks ----------------------------------------------------------------------------


def runs(array: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each run of equal values starts, and its value. A mask has few."""
    flat = array.ravel()
    starts = np.append(0, np.flatnonzero(flat[1:] != flat[:-1]) + 1)
    return starts, flat[starts]


def _tag(mask: np.ndarray) -> str:
    """Editors keep a header when they save, so it also says what the model drew."""
    return f"{TAG} {zlib.crc32(np.array(runs(mask), '<i8').data):08x}"


def _stored(path: Path) -> np.ndarray:
    if extension(path) not in PICTURES:
        return voxels(path, "label")
    with picture_at(path) as picture:
        return np.asarray(picture)


def is_draft(path: Path) -> bool:
    """Whether a model drew this mask, and nobody has changed it."""
    if extension(path) in PICTURES:
        with picture_at(path) as picture:
            tag = picture.info.get("Comment", "")
            if picture.info.get("Source") == TAG and not tag:  # from format 1
                return True
    elif extension(path) in NIFTI:
        with _nifti(path) as volume:
            tag = volume.header["descrip"].item().decode("latin-1")
    else:
        with _h5(path) as file:
            tag = file.attrs.get("source", "")
    return str(tag).startswith(TAG) and tag == _tag(_stored(path))


def mask_name(name: str, source: Path) -> str:
    return name + (
        ".png" if extension(source) in PICTURES else source.name[-len(extension(source)) :]
    )


def write_mask(mask: np.ndarray, palette: np.ndarray | None, source: Path, path: Path) -> bool:
    """Save values that lie as those of the image `source` do. False if another mask is there."""
    if path.exists():
        return np.array_equal(_stored(path).squeeze(), mask.squeeze())
    with atomic(path) as partial:
        if extension(source) in PICTURES:
            picture, text = Image.fromarray(mask[0]), PngImagePlugin.PngInfo()
            if palette is not None:
                picture.putpalette(palette.tobytes())
            text.add_text("Source", TAG)
            text.add_text("Comment", _tag(mask))
            picture.save(partial, pnginfo=text)
        elif extension(source) in NIFTI:
            with _nifti(source) as original:
                volume = type(original)(mask.T.reshape(original.shape), None, original.header)
            volume.set_data_dtype(mask.dtype)
            volume.header["cal_min"] = volume.header["cal_max"] = 0  # the scan's display window
            volume.header["descrip"] = _tag(mask)
            content = volume.to_bytes()
            zipped = extension(source) == ".nii.gz"
            partial.write_bytes(gzip.compress(content, 3, mtime=0) if zipped else content)
        else:
            import h5py

            with h5py.File(partial, "w") as file:
                file.create_dataset("label", data=mask, compression="gzip")
                file.attrs["source"] = _tag(mask)
    return True
