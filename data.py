"""Data sets as tensors: their layouts and splits, a synthetic set, and batch augmentation.

Every scan is decoded once and then lives on the device, as 2D slices of the network's size.
"""

import hashlib
import itertools
import math
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor
from tqdm import tqdm

import files
from files import Case, InputError, Legend, note
from support.compiling import fusable

T = TypeVar("T")
U = TypeVar("U")
Splits = dict[str, list[Case]]
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

# Where the data sets lie -------------------------------------------------------------------------

NAMED = ("synthetic", "acdc", "isic", "isic2017", "isic2018", "rsna")
ISIC_FOLDERS = {
    "isic2017": ("ISIC-2017_Training_Data", "ISIC-2017_Training_Part1_GroundTruth"),
    "isic2018": ("ISIC2018_Task1-2_Training_Input", "ISIC2018_Task1_Training_GroundTruth"),
}
ARCHIVES = {
    name: [(f, f"https://isic-challenge-data.s3.amazonaws.com/{name[4:]}/{f}.zip") for f in folders]
    for name, folders in ISIC_FOLDERS.items()
}
ACDC_HOST = "https://humanheart-project.creatis.insa-lyon.fr"
ARCHIVES["acdc"] = [
    ("ACDC", f"{ACDC_HOST}/database/api/v1/collection/637218c173e9f0047faa00fb/download")
]

# The split of SSL4MIS, BCP and SADT, by patient. A ratio labels the first training patients.
ACDC_PATIENTS = {
    "train": "99 38 50 100 58 21 49 20 72 40 60 89 4 56 98 96 31 18 94 47 48 55 97 74 43 41 63 37 "
    "95 54 26 88 32 69 6 71 12 73 61 17 25 10 57 29 51 5 36 46 62 34 76 92 70 77 67 3 91 16 14 44 "
    "42 90 53 27 35 86 23 9 79 15",
    "val": "28 85 82 87 19 30 78 45 2 39",
    "test": "11 13 84 33 93 22 68 24 83 81 80 1 7 66 8 65 75 64 59 52",
}


def find(source: str, root: Path, seed: int, isic_test_share: float) -> Splits:
    """The cases of "train", "val" and "test". Only ISIC and RSNA come with an empty "val"."""
    if source == "synthetic":
        cases = (Case(f"heart{seed}-{index:03}", None, None, True) for index in range(240))
        sizes = {"train": 100, "val": 40, "test": 100}
        return {split: list(itertools.islice(cases, n)) for split, n in sizes.items()}
    if source == "acdc":
        return _acdc(root)
    if source in ISIC_FOLDERS:
        # Not in a hidden folder, where a download that was killed may have left a part.
        folders = [[*root.glob(name), *root.glob(f"[!.]*/{name}")] for name in ISIC_FOLDERS[source]]
        if not all(folders):
            raise Missing(source, root, " and ".join(ISIC_FOLDERS[source]))
        return _hold_out(_cases(folders[0][0], folders[1][0]), isic_test_share, seed)
    if not (root / "images").is_dir():
        if source == "rsna":
            raise InputError(
                f"No RSNA data in {root}. Its masks are not public: put the hand radiographs in "
                f"{root / 'images'} and your own masks in {root / 'masks'}, or give --root."
            )
        raise InputError(
            f"--data {source} is neither a data set ({', '.join(NAMED)}) nor a folder that holds "
            "images/ and masks/."
        )
    cases_found = _cases(root / "images", root / "masks")
    if source == "rsna" and not any(root.glob("*.list")):
        return _hold_out(cases_found, 50 / 189, seed)
    return _split_folder(cases_found, root, seed)


class Missing(InputError):
    def __init__(self, source: str, root: Path, expected: str) -> None:
        super().__init__(
            f"No complete {source} data in {root}: expected {expected}. Add --download to fetch "
            "it, or give --root DIR if it lies elsewhere."
        )


def _cases(images: Path, masks: Path) -> list[Case]:
    cases = files.pair(files.scans_in(images), files.scans_in(masks))
    if not cases:
        raise InputError(f"No images in {images}. These are read: {' '.join(files.FORMATS)}.")
    if (count := sum(case.labelled for case in cases)) < 3:
        raise InputError(
            f"{masks} holds {count or 'no'} mask(s). Label five or more images first: the mask of "
            "images/x.jpg is masks/x.png."
        )
    return cases


def _acdc(root: Path) -> Splits:
    found = files.scans_in(root, quiet=True)
    frames = {
        name: path for name, path in found.items() if re.fullmatch(r"patient\d+_frame\d+", name)
    }
    splits: Splits = {}
    for split, patients in ACDC_PATIENTS.items():
        splits[split] = []
        for name in (f"patient{int(number):03}" for number in patients.split()):
            cases = [
                Case(frame, path, path if path.suffix == ".h5" else found.get(f"{frame}_gt"), True)
                for frame, path in frames.items()
                if frame.startswith(f"{name}_")
            ]
            if len(cases) != 2 or not all(case.mask for case in cases):
                expected = f"two frames of {name} with their masks, as NIfTI or as SSL4MIS's h5"
                raise Missing("acdc", root, expected)
            splits[split] += cases
    return splits


# Splits ------------------------------------------------------------------------------------------


def _lot(case: Case, seed: int) -> float:
    """A number in [0, 1) that depends on the case's name alone, not on which others exist."""
    return int.from_bytes(hashlib.sha256(f"{seed} {case.name}".encode()).digest()[:6]) / 2**48


def _hold_out(cases: list[Case], share: float, seed: int) -> Splits:
    labelled = sorted((case for case in cases if case.labelled), key=lambda case: _lot(case, seed))
    cut = int(round(len(labelled) * (1 - share), 6))
    unlabelled = [case for case in cases if not case.labelled]
    return {"train": labelled[:cut] + unlabelled, "val": [], "test": labelled[cut:]}


def _read_lists(cases: list[Case], root: Path) -> tuple[set[str], dict[str, str]]:
    """The splits that have a list file, and the split of each case that one names."""
    names = {case.name for case in cases}
    lists = [split for split in ("train", "val", "test") if (root / f"{split}.list").exists()]
    listed: dict[str, str] = {}
    for split in lists:
        for entry in files.read_list(root / f"{split}.list"):
            name = entry if entry in names else files.case_name(Path(entry))
            if name not in names:
                raise InputError(f"{root / split}.list names {entry!r}, which is not in images/.")
            if listed.setdefault(name, split) != split:
                raise InputError(f"'{name}' is in both {listed[name]}.list and {split}.list.")
    return set(lists), listed


def _split_folder(cases: list[Case], root: Path, seed: int) -> Splits:
    lists, listed = _read_lists(cases, root)
    test = 0.2 if sum(case.labelled for case in cases) >= 10 else 0.0
    shares = {"val": 0.15, "test": test, "train": 0.85 - test}
    shares = {split: share for split, share in shares.items() if split not in lists}
    limits = np.cumsum(list(shares.values())) / (sum(shares.values()) or 1)
    splits: Splits = {"train": [], "val": [], "test": []}
    for case in sorted(cases, key=lambda case: _lot(case, seed)):
        drawn = [s for s, limit in zip(shares, limits, strict=True) if _lot(case, seed) < limit]
        split = listed.get(case.name) or next(iter(drawn if case.labelled else ["train"]), None)
        if split == "train" and "train" in lists and case.name not in listed:
            continue
        if split == "train" or (split and case.labelled):
            splits[split].append(case)
    if unused := len(cases) - sum(map(len, splits.values())):
        note(
            f"{unused} case(s) are left out: in no list, or in val.list or test.list with no mask."
        )
    if not splits["val"] and "val" not in lists:  # a handful of masks may all draw other splits
        borrowed = [case for case in splits["train"] if case.labelled][:-2][:2]  # 2 stay to train
        if borrowed and "train" in lists:
            note("there is no val.list, so the validation cases are taken from train.list.")
        splits["val"] += borrowed
        splits["train"] = [case for case in splits["train"] if case not in borrowed]
    for split in ("train", "val"):
        if not any(case.labelled for case in splits[split]):
            raise InputError(
                f"No case with a mask is left for '{split}'. Name one in {root / split}.list."
            )
    return splits


def hide(case: Case) -> Case:
    return replace(case, mask=None, labelled=False)


def semi_supervised(source: str, splits: Splits, ratio: float) -> Splits:
    """SADT's splits: "labelled", "unlabelled", "val" and "test". Hidden masks are never read."""
    known = [case for case in splits["train"] if case.labelled]
    frames = 2 if source == "acdc" else 1  # ACDC counts patients
    total = len(known) // frames
    kept = frames * math.ceil(round(ratio * total, 6) - 0.5)  # halves round down
    if kept < 1:
        raise InputError(
            f"--ratio {ratio} of {total} training cases labels none. Use {1 / total:.3g} or more."
        )
    val = splits["val"]
    if not val:
        cut = len(known) - min(50, math.ceil(len(known) / 10))
        known, val = known[:cut], known[cut:]
    unlabelled = [*map(hide, known[kept:]), *(c for c in splits["train"] if not c.labelled)]
    return {"labelled": known[:kept], "unlabelled": unlabelled, "val": val, "test": splits["test"]}


def active(splits: Splits, initial: int | None, human: bool) -> Splits:
    """DSAL's splits: "labelled" and "val", which together are L_0, then "pool" and "test"."""
    known = [case for case in splits["train"] if case.labelled]
    unknown = [case for case in splits["train"] if not case.labelled]
    val, test = splits["val"], splits["test"]
    if human and val:
        return {"labelled": known, "pool": unknown, "val": val, "test": test}
    if unknown and not human:
        note(f"{len(unknown)} case(s) with no mask are left out. --oracle human can query them.")
    available = len(known) + len(val)
    initial = available if human else initial or min(max(5, len(known) * 3 // 8), available)
    held = min(max(2, initial // 5), 60, len(val) or initial - 1)
    if not val:
        known, val = known[held:], known[:held]
    if not 0 < initial - held <= len(known):
        raise InputError(
            f"--initial {initial} must be from 3 to {len(known) + held} for this data."
        )
    pool = known[initial - held :] + (unknown if human else [])
    return {"labelled": known[: initial - held], "pool": pool, "val": val[:held], "test": test}


# Files to tensors --------------------------------------------------------------------------------


def in_threads(work: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """`map` on every core, only a few items ahead, so that full-size scans do not pile up."""
    with ThreadPoolExecutor(CORES) as pool:
        pending: deque[Future[U]] = deque()
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 2 * CORES:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def progress(items: Iterable[T], title: str, total: int) -> Iterable[T]:
    return tqdm(items, title, total, leave=False, unit="case", delay=1)


@dataclass
class Encoding:
    """How a run turns scans into tensors and classes into masks. It is saved with the model."""

    size: tuple[int, int]
    norm: str
    channels: int
    legend: Legend
    views: str = "none"  # the kind of flips that a prediction averages over
    one_region: bool = False

    def tensor(self, image: np.ndarray) -> Tensor:
        """From files.read_image to the network's input, (D, channels, H, W) float16."""
        image = image.astype(np.float16).astype(np.float32)  # as precise as `load` holds it
        if image.shape[1] > self.channels:
            image = np.einsum("dchw,c->dhw", image, np.array([0.299, 0.587, 0.114], "f"))[:, None]
        if self.norm == "z-score":
            image = (image - image.mean()) / max(image.std(), 1e-3)
        return torch.from_numpy(image.astype(np.float16)).expand(-1, self.channels, -1, -1)

    def tidy(self, mask: np.ndarray) -> np.ndarray:
        """A case's predicted classes (D, H, W) or, with `one_region`, their largest region."""
        return mask * largest_region(mask > 0) if self.one_region and mask.any() else mask


@dataclass
class Scans:
    """The slices of several cases, stacked. N is the number of slices."""

    cases: dict[str, Case]
    rows: dict[str, slice]  # where each case lies along N
    images: Tensor  # (N, channels, H, W) float16
    labels: dict[str, Tensor]  # (D, H, W) uint8, for the cases that have a mask

    def of(self, names: Iterable[str]) -> Tensor:
        return torch.cat([self.images[:0], *(self.images[self.rows[name]] for name in names)])

    def resized(self, size: tuple[int, int]) -> "Scans":
        images = self.images.new_empty(*self.images.shape[:2], *size)
        for small, large in zip(images.split(64), self.images.split(64), strict=True):
            small[:] = F.interpolate(large.float(), size, mode="bilinear")
        labels = {
            name: F.interpolate(planes[None].float(), size, mode="nearest-exact")[0].byte()
            for name, planes in self.labels.items()
        }
        return Scans(self.cases, self.rows, images, labels)


def scaled(size: tuple[int, int], scale: float) -> tuple[int, int]:
    """The nearest size that the networks take."""
    height, width = (max(32, 16 * round(side * scale / 16)) for side in size)
    return height, width


def load(
    splits: Splits, size: tuple[int, int], norm: str, grey: bool, device: torch.device,
    encoding: Encoding | None = None,
) -> tuple[dict[str, Scans], Encoding]:  # fmt: skip
    """Decode every case. The channels and classes are found, unless an `encoding` fixes them."""
    cases = [case for split in splits.values() for case in split]
    for case in progress(cases, "checking", len(cases)):
        files.check_headers(case)

    def read(case: Case) -> tuple[np.ndarray, files.Mask | None]:
        if case.image is None:
            image, labels = synthetic_heart(case.name, size)
            mask = files.Mask(Path(case.name), labels[None], [0, 1, 2, 3], set(), {})
            return image[None, None].astype(np.float16), mask if case.labelled else None
        image = files.read_image(case.image, size).astype(np.float16)
        return image, files.read_mask(case.mask, size) if case.mask else None

    decoded = deque(progress(in_threads(read, cases), "loading", len(cases)))
    if encoding is None:
        channels = 1 if grey else max(image.shape[1] for image, _ in decoded)
        encoding = Encoding(size, norm, channels, Legend.of([m for _, m in decoded if m]))
    loaded = {}
    for split, members in splits.items():
        depth = sum(len(image) for image, _ in itertools.islice(decoded, len(members)))
        images = torch.empty(depth, encoding.channels, *size, dtype=torch.float16, device=device)
        scans = loaded[split] = Scans({case.name: case for case in members}, {}, images, {})
        start = 0
        for case in members:
            image, mask = decoded.popleft()
            scans.rows[case.name] = slice(start, start := start + len(image))
            images[scans.rows[case.name]] = encoding.tensor(image)
            if mask:
                scans.labels[case.name] = torch.from_numpy(encoding.legend.classes(mask)).to(device)
    return loaded, encoding


# Synthetic data ----------------------------------------------------------------------------------


def synthetic_heart(name: str, size: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """A short-axis slice and its labels: 1 right ventricle, 2 myocardium, 3 left ventricle.

    Every "patient" has their own anatomy, contrast, shading, noise and look-alike organs, so a
    few labelled ones do not cover the rest.
    """
    rng = np.random.default_rng(list(name.encode()))
    uniform = rng.uniform

    def field(cells: int) -> np.ndarray:
        """Smooth noise with about `cells` bumps across."""
        coarse = rng.standard_normal((cells, cells))
        return ndimage.zoom(coarse, (size[0] / cells, size[1] / cells), order=2, mode="nearest")

    y, x = np.meshgrid(*(np.linspace(-1, 1, n) for n in size), indexing="ij")
    z = x + 1j * y + 0.04 * (field(5) + 1j * field(5))  # each pixel's position, a little warped

    def ellipse(centre: complex, radius: float, turn: complex, stretch: float) -> np.ndarray:
        local = (z - centre) / turn
        return np.hypot(local.real, local.imag / stretch) < radius

    def direction() -> complex:
        return np.exp(1j * uniform(0, 2 * np.pi))

    image = uniform(0.15, 0.45) + 0.1 * field(6)
    for _ in range(rng.integers(2, 6)):
        place = uniform(0.5, 1) * direction()
        image[ellipse(place, uniform(0.08, 0.25), direction(), uniform(1, 2))] = uniform(0.05, 1)
    # Small look-alikes, all of one kind in a patient. A few patients do not show every kind.
    rim, core, radius, hole = uniform(0, 1), uniform(0, 1), uniform(0.07, 0.16), uniform(0.4, 0.7)
    for _ in range(rng.integers(3, 8)):
        place, turn = uniform(0.6, 1.1) * direction(), direction()
        image[ellipse(place, radius, turn, 1.3)] = rim
        image[ellipse(place, hole * radius, turn, 1.3)] = core
    centre, turn, stretch = uniform(0, 0.25) * direction(), direction(), uniform(0.85, 1.2)
    cavity = uniform(0.13, 0.3)
    wall = cavity + uniform(0.08, 0.16)
    labels = np.zeros(size, np.uint8)
    labels[ellipse(centre + wall * turn, wall * uniform(0.65, 0.95), turn, uniform(1.1, 1.5))] = 1
    labels[ellipse(centre, wall, turn, stretch)] = 2
    labels[ellipse(centre, cavity, turn, stretch)] = 3
    blood = uniform(0.5, 1)
    shades = np.array([0, blood * uniform(0.75, 1.1), blood * uniform(0.1, 0.55), blood])
    image = np.where(labels > 0, shades[labels], image) + 0.04 * field(16)
    for _ in range(rng.integers(4)):  # papillary muscles: dark, yet labelled as cavity
        image[ellipse(centre + 0.6 * cavity * direction(), 0.25 * cavity, 1, 1)] = shades[2]
    image = ndimage.gaussian_filter(image, size[0] / 128) * np.exp(0.3 * field(3))
    image += uniform(0.01, 0.08) * rng.standard_normal(size)
    return ((image - image.min()) / np.ptp(image)) ** np.exp(uniform(-0.7, 0.7)), labels


# Batches -----------------------------------------------------------------------------------------


def draw(count: int, batch: int, device: torch.device) -> Tensor:
    """Random rows, all different unless there are fewer rows than the batch needs."""
    return torch.randperm(count, device=device).repeat(math.ceil(batch / count))[:batch]


@fusable
def augment(
    images: Tensor, labels: Tensor | None, flips: str, degrees: float, zoom: float
) -> tuple[Tensor, Tensor]:
    """Turn, flip, rotate and zoom a whole batch, with one resampling.

    As in BCP, half the images get a quarter turn and a flip, and half of the rest a rotation.
    """
    n, _, height, width = images.shape
    device = images.device
    flip, rotate, turns, angle, scale, dx, dy = torch.rand(7, n, device=device)
    flip, rotate = flip < 0.5, (flip >= 0.5) & (rotate < 0.5)
    angle = rotate * (2 * angle - 1) * math.radians(degrees)
    aspect = torch.where(rotate, height / width, 1.0)  # keeps a rotation rigid if H != W
    if flips == "all":
        angle = angle + flip * (4 * turns).floor() * math.pi / 2
    mirror = 1 - 2 * (flip & (flips != "none"))
    scale = (1 + zoom) ** (2 * scale - 1)
    cos, sin = scale * angle.cos(), scale * angle.sin()
    # Where each output pixel looks in the input, both spanning -1 to 1.
    x = (torch.arange(width, device=device) * 2 + 1) / width - 1
    y = (torch.arange(height, device=device) * 2 + 1) / height - 1
    along_x = torch.stack([mirror * cos, mirror * sin / aspect], dim=1)[:, None, :] * x[:, None]
    along_y = torch.stack([-sin * aspect, cos], dim=1)[:, None, :] * y[:, None]
    shift = zoom * (torch.stack([dx, dy], dim=1)[:, None, :] - 0.5)
    grid = (along_x.view(n, 1, -1) + (along_y + shift).repeat(1, 1, width)).view(
        n, height, width, 2
    )
    images = F.grid_sample(images.float(), grid, align_corners=False)
    if labels is None:
        return images, torch.empty(0)
    moved = F.grid_sample(labels[:, None].float(), grid, "nearest", align_corners=False)
    return images, moved[:, 0].to(torch.uint8)


def over_views(compute: Callable[[Tensor], Tensor], images: Tensor, flips: str) -> Tensor:
    """The mean of `compute` over the exact flips and turns that `augment` makes, each undone."""
    total, turns = compute(images), {"none": 0, "horizontal": 1, "all": 4}[flips]
    for k in range(turns):
        total += compute(images.rot90(k, (2, 3)).flip(3)).flip(3).rot90(-k, (2, 3))
    return total / (1 + turns)


def jitter(images: Tensor, strength: float) -> Tensor:
    """Give each image a random gamma, contrast, brightness and noise."""
    if strength == 0:
        return images
    shape = (4, len(images), 1, 1, 1)
    gamma, contrast, brightness, noise = strength * (
        2 * torch.rand(shape, device=images.device) - 1
    )
    low = images.amin(dim=(1, 2, 3), keepdim=True)
    span = images.amax(dim=(1, 2, 3), keepdim=True) - low + 1e-6
    unit = ((images - low) / span + 1e-6) ** gamma.exp()
    grain = torch.randn_like(images[:1])  # one field serves the batch
    return (unit * contrast.exp() + 0.2 * brightness + 0.1 * noise * grain) * span + low


def largest_region(mask: np.ndarray) -> np.ndarray:
    """Of a boolean array that is not empty. Voxels that touch at a corner are connected."""
    regions = ndimage.label(mask, np.ones((3,) * mask.ndim))[0]
    return np.asarray(regions == np.bincount(regions[mask]).argmax())


def largest_components(labels: Tensor, classes: int) -> Tensor:
    """Keep the largest 8-connected region of each foreground class in each image (B, H, W)."""
    if labels.device.type not in ("cpu", "mps"):
        return largest_components_on_device(labels, classes)
    kept = np.zeros(labels.shape, np.uint8)
    for image, out in zip(labels.cpu().numpy(), kept, strict=True):
        for c, box in enumerate(ndimage.find_objects(image), start=1):
            if box:
                out[box][largest_region(image[box] == c)] = c
    return torch.from_numpy(kept).to(labels.device)


def largest_components_on_device(labels: Tensor, classes: int) -> Tensor:
    """The same by union-find, in a fixed number of rounds, so that a GPU never waits for SciPy."""
    b, h, w = labels.shape
    root = torch.arange(h * w, device=labels.device).repeat(b, 1)  # each pixel's region, so far
    for _ in range((h * w).bit_length() // 2 + 2):
        root = _join_regions(labels, root)
    area = torch.zeros_like(root).scatter_add(1, root, torch.ones_like(root))  # at each root
    foreground = torch.arange(1, classes, device=labels.device, dtype=labels.dtype)
    member = (labels[:, None] == foreground[:, None, None]).flatten(2)  # (B, classes - 1, H W)
    largest = (area[:, None] * member).argmax(dim=2, keepdim=True)
    return labels * (member & (root[:, None] == largest)).any(dim=1).view(b, h, w)


@fusable
def _join_regions(labels: Tensor, root: Tensor) -> Tensor:
    """Join each region to the lowest-numbered one that it touches, then shorten the chains."""

    def around(x: Tensor) -> Tensor:  # each pixel's 3 x 3 neighbours: (B, H, W, 3, 3)
        return F.pad(x, (1, 1, 1, 1)).unfold(1, 3, 1).unfold(2, 3, 1)

    own, kind = root.int().view(labels.shape), labels[..., None, None]
    touching = (around(labels) == kind) & (kind > 0)
    lowest = torch.where(touching, around(own), own[..., None, None]).amin(dim=(3, 4))
    root = root.scatter_reduce(1, root, lowest.flatten(1).long(), "amin")
    for _ in range(4):
        root = root.gather(1, root)
    return root
