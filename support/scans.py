"""From files to tensors. Every scan is decoded once, and then lives on the device as 2D slices."""

import functools
import math
import zlib
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

import data
from metrics import IGNORE
from support import fit, formats
from support.files import PICTURES, Case, InputError, Splits, extension, in_threads, note, progress
from support.formats import Geometry
from support.masks import Legend, Mask, parse_classes, read_mask, refuse_doubts
from support.windows import Windows

AIR = -1024  # in Hounsfield units


@dataclass
class Encoding:
    """How a run turns scans into tensors and classes into masks. It is saved with the model."""

    size: tuple[int, int]
    norm: str
    channels: int
    legend: Legend
    views: str = "none"  # the kind of flips that a prediction averages over
    one_region: bool = False
    # A model of format 1 has the defaults from here on.
    axes: str | None = None  # where a volume's axes are made to point; None: as it is stored
    fields: list[list[float]] | None = None  # the least, median and most (height, width), in mm
    robust: bool = False  # intensities go by percentiles, not by the least and the most
    window: list[float] | None = None  # or, for CT, by this range
    # And one of format 2 from here on.
    crop: tuple[int, int] | None = None  # the network's input, if that is not a whole slice
    blend: float = 0.0

    def windows(self, grid: Geometry) -> Windows:
        """A slice takes `size` or, if its field is known, the scale that gives a typical one so.

        With no `crop`, every field within the range of those in training counts as typical.
        """
        size = self.size
        if self.fields and grid.field:
            least, median, most = np.array(self.fields)
            if self.crop or np.any((grid.field < least / 1.1) | (grid.field > most * 1.1)):
                height, width = np.rint(np.multiply(size, grid.field) / median / 2).clip(1, 1024)
                size = 2 * int(height), 2 * int(width)
        return Windows(size, self.crop or self.size, min(self.blend / grid.gap, fit.BLEND))

    def read(self, path: Path, grid: Geometry, size: Sequence[int]) -> np.ndarray:
        """An image's slices (D, channels, *size) in float16. Grey has 1 channel, colour 3."""
        planes = formats.planes(path, size, grid, careful=self.robust)
        floor, ceiling, centre, spread = self._levels(planes, path)
        slices = np.empty((*planes.shape[:2], *size), np.float16)
        for at in np.ndindex(planes.shape[:2]):
            plane = planes[at].astype(np.float32, order="C")
            if planes.dtype.kind == "f":
                np.nan_to_num(plane, copy=False, nan=floor)
            if self.robust:
                plane.clip(floor, ceiling, out=plane)
            plane -= centre
            plane /= spread
            small = Image.fromarray(plane).resize((size[1], size[0]), Image.Resampling.BILINEAR)
            slices[at] = np.asarray(small)
        return slices

    def _levels(self, planes: np.ndarray, path: Path) -> tuple[float, float, float, float]:
        """The values are clipped to the first two, then less the third and over the fourth."""
        values = _sample(planes) if self.robust and not self.window else np.zeros(0)
        low, high = self.window or _range(values)
        if high > low:
            # Nothing is darker than air, so anything less is padding.
            air = AIR if self.window else 0 if low >= 0 else -math.inf
            floor, ceiling = max(2 * low - high, min(air, low)), 2 * high - low
            if self.norm == "min-max":
                return floor, ceiling, low, high - low
            values = np.array([low, high]) if self.window else values.clip(low, high)
            return floor, ceiling, float(values.mean()), float(values.std())
        low, high = float(np.nanmin(planes)), float(np.nanmax(planes))
        if not math.isfinite(high - low):
            raise InputError(f"{path} holds infinite values, or no numbers at all.")
        return low, high, low, high - low or 1

    def tensor(self, image: np.ndarray) -> Tensor:
        """From `read` to the network's input, (D, channels, H, W) float16."""
        if image.shape[1] > self.channels:
            image = np.einsum("dchw,c->dhw", image, np.array([0.299, 0.587, 0.114], "f"))[:, None]
        if self.norm == "z-score" and not self.robust:
            image = image.astype(np.float32)
            image = (image - image.mean()) / max(image.std(), 1e-3)
        return torch.from_numpy(image.astype(np.float16, copy=False)).expand(
            -1, self.channels, -1, -1
        )

    def tidy(self, mask: np.ndarray) -> np.ndarray:
        """A case's predicted classes (D, H, W) or, with `one_region`, their largest region."""
        return mask * data.largest_region(mask > 0) if self.one_region and mask.any() else mask


@functools.lru_cache(8)
def _spread_over(shape: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    """Steps of the golden ratio fall evenly over an array, and in step with none of its sides."""
    places = np.arange(2**12 if shape[0] == 1 else 2**15) * (5**0.5 - 1) / 2 % 1 * math.prod(shape)
    return np.unravel_index(np.sort(places.astype(int)), shape)


def _sample(planes: np.ndarray) -> np.ndarray:
    """Some values in order, bar the least and the most: those are often padding, or saturated."""
    values = planes[_spread_over(planes.shape)].astype(np.float32)
    values = np.sort(values[np.isfinite(values)])
    return values[(values > values[0]) & (values < values[-1])] if len(values) else values


def _range(ordered: np.ndarray) -> tuple[float, float]:
    """The percentiles 0.5 and 99.5, as in nnU-Net."""
    edge = len(ordered) // 200
    return (float(ordered[edge]), float(ordered[-1 - edge])) if len(ordered) > 200 else (0, 0)


@dataclass
class Scans:
    """The slices of several cases, stacked. With --crop, N and D count their windows."""

    cases: dict[str, Case]
    rows: dict[str, slice]  # where each case lies along N
    images: Tensor  # (N, channels, H, W) float16
    labels: dict[str, Tensor]  # (D, H, W) uint8, for the cases that have a mask
    windows: dict[str, Windows] = field(default_factory=dict)

    def slices(self) -> int:
        return sum(self.depth(name) for name in self.cases)

    def depth(self, name: str) -> int:
        return (self.rows[name].stop - self.rows[name].start) // len(self.windows[name])

    def only(self, names: Iterable[str]) -> "Scans":
        """Some of the cases. They share `images` with the rest."""
        cases = {name: self.cases[name] for name in names}
        labels = {name: self.labels[name] for name in cases if name in self.labels}
        return replace(self, cases=cases, labels=labels)

    def of(self, names: Iterable[str]) -> Tensor:
        return torch.cat([self.images[:0], *(self.images[self.rows[name]] for name in names)])

    def whole(self, name: str) -> tuple[Tensor, Tensor]:
        """A labelled case's slices and classes, put together again."""
        join = self.windows[name].join
        labels = join(self.labels[name][:, None].float())[:, 0].round().byte()
        return join(self.of([name]).float()), labels

    def resized(self, size: tuple[int, int]) -> "Scans":
        images = self.images.new_empty(*self.images.shape[:2], *size)
        for small, large in zip(images.split(64), self.images.split(64), strict=True):
            small[:] = F.interpolate(large.float(), size, mode="bilinear")
        labels = {
            name: F.interpolate(planes[None].float(), size, mode="nearest-exact")[0].byte()
            for name, planes in self.labels.items()
        }
        return replace(self, images=images, labels=labels)


def joined(parts: Sequence[Scans]) -> Scans:
    """Labelled cases from several splits, as one."""
    whole = Scans({}, {}, torch.cat([part.of(part.cases) for part in parts]), {})
    start = 0
    for part in parts:
        for name, case in part.cases.items():
            whole.cases[name], whole.labels[name] = case, part.labels[name]
            whole.rows[name] = slice(start, start := start + len(part.labels[name]))
            whole.windows[name] = part.windows[name]
    return whole


def has_foreground(labels: Any) -> bool:
    return bool(((labels > 0) & (labels != IGNORE)).any())


def load(
    cfg: Any, splits: Splits, device: torch.device, stored: Encoding | None = None,
    unused: Sequence[Case] = (),
) -> tuple[dict[str, Scans], Encoding]:  # fmt: skip
    """Decode every case. Unless one is `stored`, fit an Encoding, to the `unused` masks too."""
    cases, own = [case for split in splits.values() for case in split], cfg.data not in data.NAMED
    encoding = stored or Encoding(cfg.size, cfg.norm, 0, Legend([]), axes="", robust=own)
    grids = {
        case.name: formats.check_headers(case, encoding.axes is not None, tags=not stored)
        for case in progress([*unused, *cases], "checking", len(cases))
        if case.image
    }
    if not stored and (
        axes := [g.arranged("").axes for g in grids.values() if g.affine is not None]
    ):
        encoding.axes = Counter(axes).most_common(1)[0][0]
    grids = {name: grid.arranged(encoding.axes) for name, grid in grids.items()}
    voxels = max((math.prod(grid.shape) for grid in grids.values()), default=1)
    listed = stored.legend.listed if stored else parse_classes(cfg.classes)
    training = [case for case in next(iter(splits.values())) if case.labelled]
    if not stored:
        _fit_scale(cfg, encoding, training, grids, [case.name for case in cases], voxels)
    windows = {c.name: encoding.windows(grids.get(c.name, Geometry(()))) for c in (*unused, *cases)}
    heart = functools.cache(lambda name: data.synthetic_heart(name, cfg.size))

    def mask_of(case: Case) -> tuple[str, Mask]:
        if case.image is None:
            return case.name, Mask(Path(case.name), heart(case.name)[1][None], [0, 1, 2, 3])
        return case.name, read_mask(case, grids[case.name], listed, windows[case.name].size)

    def image_of(case: Case) -> np.ndarray:
        if case.image is None:
            return heart(case.name)[0][None, None].astype(np.float16)
        return encoding.read(case.image, grids[case.name], windows[case.name].size)

    labelled = [case for case in (*unused, *cases) if case.labelled]
    masks = dict(progress(in_threads(mask_of, labelled, voxels), "masks", len(labelled)))
    if not stored:
        encoding.legend = Legend.of([*masks.values()], listed)
        encoding.legend.sparse = cfg.blank_slices == "ignore"
        if own:
            refuse_doubts(encoding.legend, [*masks.values()], cfg.blank_slices is None)
            _count_lost([*masks.values()], cfg.size)
            encoding.window = _ct_window(training, grids, encoding.legend, voxels)
    decoded = deque(progress(in_threads(image_of, cases, voxels), "images", len(cases)))
    if not stored:
        encoding.channels = 1 if cfg.grey else max(image.shape[1] for image in decoded)
        if own and cfg.groups != "none":
            _refuse_twins(splits, decoded)
    loaded = {}
    for split, members in splits.items():
        cuts = {case.name: windows[case.name] for case in members}
        depth = sum(
            len(cut) * len(image) for cut, image in zip(cuts.values(), decoded, strict=False)
        )
        shape = (depth, encoding.channels, *(encoding.crop or encoding.size))
        images = torch.empty(shape, dtype=torch.float16, device=device)
        scans = loaded[split] = Scans({case.name: case for case in members}, {}, images, {}, cuts)
        start = 0
        for case in members:
            image = cuts[case.name].cut(encoding.tensor(decoded.popleft()))
            scans.rows[case.name] = slice(start, start := start + len(image))
            images[scans.rows[case.name]] = image
            if case.labelled:
                labels = torch.from_numpy(encoding.legend.classes(masks.pop(case.name)))
                scans.labels[case.name] = cuts[case.name].cut(labels).to(device)
    return loaded, encoding


def _fit_scale(
    cfg: Any, encoding: Encoding, training: Sequence[Case], grids: dict[str, Geometry],
    used: Sequence[str], voxels: int,
) -> None:  # fmt: skip
    """Settle `fields`, `size`, `crop` and `blend`."""
    if fields := {name: grid.field for name, grid in grids.items() if grid.field}:
        encoding.fields = np.percentile([*fields.values()], [0, 50, 100], axis=0).tolist()
    listed = parse_classes(cfg.classes)

    def measure(case: Case) -> tuple[float, float]:
        mask = read_mask(case, grid := grids[case.name], listed)
        return fit.thickness(mask, listed), fit.blend(mask, grid, listed)

    measured = [*in_threads(measure, training[:24] if cfg.unsettled else [], voxels)]
    if "size" in cfg.unsettled:
        cfg.size = fit.size([grids[n] for n in used], [one for one, _ in measured], cfg.size[0])
    if "blend" in cfg.unsettled:
        cfg.blend = round(min((one for _, one in measured if one), default=0.0), 2)
    if "crop" in cfg.unsettled:
        cfg.crop = fit.crop(cfg.size, encoding.fields)
    encoding.size, encoding.crop, encoding.blend = cfg.size, cfg.crop, cfg.blend
    typical = encoding.fields[1] if encoding.fields else []
    for name, sides in fields.items() if cfg.crop else ():
        if np.abs(np.log10(np.divide(sides, typical))).max() > 1:
            raise InputError(
                f"By its header, '{name}' is {sides[0]:.3g} x {sides[1]:.3g} mm, a factor of ten "
                "from a typical scan here. Mend its spacing or, to ignore spacing, give --size."
            )


def _count_lost(masks: Sequence[Mask], size: Sequence[int]) -> None:
    drawn = [mask for mask in masks if len(mask.values) > 1]
    if lost := [mask.path for mask in drawn if mask.codes.min() == mask.codes.max()]:
        problem = (
            f"{len(lost)} of {len(drawn)} masks, such as {lost[0]}, lose all their foreground at "
            f"{size[0]} x {size[1]} pixels. Raise --size."
        )
        if 2 * len(lost) > len(drawn):
            raise InputError(problem)
        note(problem)


def _ct_window(
    training: Sequence[Case], grids: dict[str, Geometry], legend: Legend, voxels: int
) -> list[float] | None:
    """As in nnU-Net, the range of the labelled tissue. Only CT has values far below 0."""

    def tissue(case: Case) -> np.ndarray | None:
        assert case.image
        planes = formats.planes(case.image, (), grids[case.name], careful=True)
        if _range(_sample(planes))[0] > -500:
            return None
        labels = legend.classes(read_mask(case, grids[case.name], legend.listed))
        values = planes[:, 0][(labels > 0) & (labels != IGNORE)]
        return values[:: 1 + len(values) // 10_000]

    volumes = [case for case in training if case.image and extension(case.image) not in PICTURES]
    found = []
    for values in in_threads(tissue, volumes[:3], voxels):
        if values is None:
            return None
        found += values[np.isfinite(values)].tolist()
    if not found:
        return None
    low, high = np.percentile(found, [0.5, 99.5]).tolist()
    margin = max(0, 200 - (high - low)) / 2  # a narrower window would hide what lies around it
    return [low - margin, high + margin]


def _refuse_twins(splits: Splits, images: Iterable[np.ndarray]) -> None:
    """Equal files share a split already, but only decoding shows one picture in two formats."""
    seen: dict[int, tuple[str, Case, np.ndarray]] = {}
    members = ((split, case) for split, cases in splits.items() for case in cases)
    for (split, case), image in zip(members, images, strict=True):
        kind = split if split in ("val", "test") else "training"
        other = seen.setdefault(zlib.crc32(image[len(image) // 2, 0]), (kind, case, image))
        if other[0] != kind and np.array_equal(other[2], image) and np.ptp(image):
            raise InputError(
                f"{other[1].image} ({other[0]}) and {case.image} ({kind}) are the same image. "
                "Remove one."
            )
