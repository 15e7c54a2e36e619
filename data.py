"""The named data sets and their splits, a synthetic set, and batches with their augmentation."""

import itertools
import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from support import files, folder, pairing
from support.compiling import fusable
from support.downloads import download
from support.files import Case, InputError, Splits, note

# Where the data sets lie -------------------------------------------------------------------------

NAMED = ("synthetic", "acdc", "isic", "isic2017", "isic2018", "rsna")
ISIC_FOLDERS = {
    "isic2017": ("ISIC-2017_Training_Data", "ISIC-2017_Training_Part1_GroundTruth"),
    "isic2018": ("ISIC2018_Task1-2_Training_Input", "ISIC2018_Task1_Training_GroundTruth"),
}
ARCHIVES = {
    name: {f: f"https://isic-archive.s3.amazonaws.com/challenges/{name[4:]}/{f}.zip" for f in pair}
    for name, pair in ISIC_FOLDERS.items()
}
ACDC_HOST = "https://humanheart-project.creatis.insa-lyon.fr"
ARCHIVES["acdc"] = {
    "ACDC": f"{ACDC_HOST}/database/api/v1/collection/637218c173e9f0047faa00fb/download"
}

# The split of SSL4MIS, BCP and SADT, by patient. A ratio labels the first training patients.
ACDC_PATIENTS = {
    "train": "99 38 50 100 58 21 49 20 72 40 60 89 4 56 98 96 31 18 94 47 48 55 97 74 43 41 63 37 "
    "95 54 26 88 32 69 6 71 12 73 61 17 25 10 57 29 51 5 36 46 62 34 76 92 70 77 67 3 91 16 14 44 "
    "42 90 53 27 35 86 23 9 79 15",
    "val": "28 85 82 87 19 30 78 45 2 39",
    "test": "11 13 84 33 93 22 68 24 83 81 80 1 7 66 8 65 75 64 59 52",
}


def root_of(cfg: Any) -> Path:
    named = cfg.data in NAMED
    if cfg.root and (cfg.data == "synthetic" or not named):
        raise InputError("--root goes with a named data set. For your own, use --data FOLDER.")
    return Path((cfg.root or f"datasets/{cfg.data}") if named else cfg.data).expanduser()


def find(cfg: Any) -> list[Case]:
    """Every case that --data names, downloaded first if --download asks."""
    root = root_of(cfg)
    if cfg.download and cfg.data not in ARCHIVES:
        raise InputError(f"--download works for --data {', '.join(sorted(ARCHIVES))}.")
    if cfg.data == "synthetic":
        return [Case(f"heart{cfg.split_seed}-{n:03}", None, (), True) for n in range(240)]
    if cfg.data in ARCHIVES:
        read = _acdc if cfg.data == "acdc" else _isic
        if cfg.download:
            with suppress(Missing):
                return read(cfg.data, root)
            download(ARCHIVES[cfg.data], root)
        return read(cfg.data, root)
    if cases := pairing.cases_in(root):
        return cases
    if cfg.data == "rsna":
        raise InputError(
            f"No RSNA data in {root}. Its masks are not public: put the hand radiographs in "
            f"{root / 'images'} and your own masks in {root / 'masks'}, or give --root."
        )
    raise InputError(
        f"--data {cfg.data} is neither a data set ({', '.join(NAMED)}) nor a folder that holds "
        f"images/ and masks/. These files are read: {' '.join(files.FORMATS)}."
    )


class Missing(InputError):
    def __init__(self, source: str, root: Path, expected: str) -> None:
        super().__init__(
            f"No complete {source} data in {root}: expected {expected}. Add --download to fetch "
            "it, or give --root DIR if it lies elsewhere."
        )


def _isic(source: str, root: Path) -> list[Case]:
    # Not in a hidden folder, where a download that was killed may have left a part.
    images, masks = ([*root.glob(f), *root.glob(f"[!.]*/{f}")][:1] for f in ISIC_FOLDERS[source])
    cases = pairing.pair(images, masks, root) if images else []
    if not any(case.labelled for case in cases):
        raise Missing(source, root, " and ".join(ISIC_FOLDERS[source]))
    return cases


def _acdc(source: str, root: Path) -> list[Case]:
    found: dict[str, Path] = {}
    sliced = {}  # some copies have their training patients only as a file to each slice
    for path in files.scans_in(root, quiet=True):
        # Others have a folder in the place of each volume, with one file in it.
        name = files.stem(path.parent if files.extension(path.parent) in files.NIFTI else path)
        if re.fullmatch(r"patient\d+_frame\d+(_gt)?", name):
            pairing.add(found, name, path)
        elif match := re.fullmatch(r"(patient\d+_frame\d+)_slice_\d+\.h5", path.name):
            sliced[match[1]] = path.with_name(match[1] + files.SLICES)
    cases = []
    for number in " ".join(ACDC_PATIENTS.values()).split():
        patient = f"patient{int(number):03}"
        frames = [
            Case(name, path, (mask,), True)
            for name, path in sorted((sliced | found).items())
            if name.startswith(f"{patient}_")
            if (mask := path if path.suffix == ".h5" else found.get(f"{name}_gt"))
        ]
        if len(frames) != 2:
            expected = f"two frames of {patient} with their masks, as NIfTI or as SSL4MIS's h5"
            raise Missing(source, root, expected)
        cases += frames
    return cases


# Splits ------------------------------------------------------------------------------------------


def split(cfg: Any, cases: list[Case], isic_test_share: float) -> Splits:
    """The cases of "train", "val" and "test". Only ISIC and RSNA come with an empty "val"."""
    if cfg.data in ("synthetic", "acdc"):
        sizes, rest = (140, 20, 40) if cfg.data == "acdc" else (100, 40, 100), iter(cases)
        return {s: [*itertools.islice(rest, n)] for s, n in zip(ACDC_PATIENTS, sizes, strict=True)}
    if cfg.data not in NAMED or (cfg.data == "rsna" and folder.own_split(cases, root_of(cfg))[0]):
        return folder.split(cases, root_of(cfg), cfg.split_seed, cfg.groups)
    if cfg.data == "rsna":
        cases = folder.labelled_enough(cases, root_of(cfg))
    labelled = sorted((c for c in cases if c.labelled), key=lambda c: c.lot(cfg.split_seed))
    share = 50 / 189 if cfg.data == "rsna" else isic_test_share
    cut = int(round(len(labelled) * (1 - share), 6))
    unlabelled = [case for case in cases if not case.labelled]
    return {"train": labelled[:cut] + unlabelled, "val": [], "test": labelled[cut:]}


def semi_supervised(cfg: Any, cases: list[Case]) -> Splits:
    """SADT's splits: "labelled", "unlabelled", "val" and "test". A hidden mask is cut off."""
    splits, ratio = split(cfg, cases, isic_test_share=0.3), cfg.ratio
    known = [case for case in splits["train"] if case.labelled]
    frames = 2 if cfg.data == "acdc" else 1  # ACDC counts patients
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
    unlabelled = [*map(Case.hidden, known[kept:]), *(c for c in splits["train"] if not c.labelled)]
    return {"labelled": known[:kept], "unlabelled": unlabelled, "val": val, "test": splits["test"]}


def active(cfg: Any, cases: list[Case]) -> Splits:
    """DSAL's splits: "labelled" and "val", which together are L_0, then "pool" and "test"."""
    splits, initial, human = split(cfg, cases, 0.2), cfg.initial, cfg.oracle == "human"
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


@dataclass
class Batches:
    """Slices on the device, to draw from at random. N is their number."""

    images: Tensor  # (N, channels, H, W) float16
    labels: Tensor | None  # (N, H, W) uint8
    flips: str = "none"
    degrees: float = 0.0
    zoom: float = 0.0
    odds: Tensor | None = None  # (N,): how likely each is to be drawn, if not all alike

    def sample(self, B: int) -> tuple[Tensor, Tensor]:
        """B augmented images and their labels, all different unless there are fewer than B."""
        N = len(self.images)
        rows = torch.randperm(N, device=self.images.device).repeat(math.ceil(B / N))[:B]
        rows = rows if self.odds is None else self.odds.multinomial(B, replacement=True)
        return self.augment(self.images[rows], None if self.labels is None else self.labels[rows])

    def favour(self, last: int, share: float) -> None:
        """From now on, this share of the slices that are drawn are of the `last` ones."""
        ones = torch.ones(len(self.images), device=self.images.device)
        rest, these = (ones if self.odds is None else self.odds).tensor_split([-last])
        self.odds = torch.cat([(1 - share) * rest / rest.sum(), share * these / these.sum()])

    def augment(self, images: Tensor, labels: Tensor | None) -> tuple[Tensor, Tensor]:
        return augment(images, labels, self.flips, self.degrees, self.zoom)


def scaled(size: tuple[int, int], scale: float) -> tuple[int, int]:
    """The nearest size that the networks take."""
    height, width = (max(32, 16 * round(side * scale / 16)) for side in size)
    return height, width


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


# Connected regions -------------------------------------------------------------------------------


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
