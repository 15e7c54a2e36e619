"""From a network to masks at each case's own size, and from masks to scores."""

import itertools
import math
import statistics
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import data
import metrics
from metrics import IGNORE
from support import formats
from support.device import inference_batch
from support.files import Case, in_threads, progress
from support.masks import Legend, read_mask
from support.scans import Encoding, Scans, has_foreground
from support.windows import Windows

Row = dict[str, Any]
COLUMNS = {
    "dice": "Dice %",
    "jaccard": "Jaccard %",
    "hd95": "95HD voxels",
    "asd": "ASD voxels",
    "hd95_mm": "95HD mm",
    "asd_mm": "ASD mm",
    "missed": "classes missed",
}


@torch.no_grad()
def each_case(
    compute: Callable[[Tensor], Tensor | list[Tensor]], scans: Scans, names: Iterable[str]
) -> Iterator[tuple[Any, ...]]:
    """Each case's name, then all that `compute` gives for its slices. Small cases share a batch."""
    size, waiting = inference_batch(scans.images), list(names)[::-1]
    while waiting:
        group: list[str] = []
        depths: list[int] = []
        while waiting and sum(depths) < size:
            group.append(waiting.pop())
            depths.append(len(scans.images[scans.rows[group[-1]]]))
        parts = (compute(part) for part in scans.of(group).split(size))
        outputs = zip(*([x] if isinstance(x, Tensor) else x for x in parts), strict=True)
        yield from zip(group, *(torch.cat(x).split(depths) for x in outputs), strict=True)


def validate(net: nn.Module, scans: Scans, encoding: Encoding) -> Row:
    """Mean Dice at the network's own size, which is quick, and each class's predicted share."""
    if not scans.cases:
        return {"val_dice": None}
    counts, n = [], len(encoding.legend.values)
    for name, mask in each_case(lambda x: net(x).max(dim=1).indices, scans, scans.cases):
        if encoding.one_region and not encoding.crop:
            mask = torch.from_numpy(encoding.tidy(mask.cpu().numpy())).to(mask.device)
        pairs = (mask * n + scans.labels[name]).masked_fill(scans.labels[name] == IGNORE, n * n)
        counts.append(pairs.flatten().bincount(minlength=n * n)[: n * n].view(n, n))
    confusion = torch.stack(counts).cpu().double()  # (cases, predicted, true)
    dice = 2 * confusion.diagonal(dim1=1, dim2=2) / (confusion.sum(dim=1) + confusion.sum(dim=2))
    shares = confusion.sum(dim=(0, 2)) / confusion.sum()
    return {
        "val_dice": 100 * dice[:, 1:].nanmean().item() if confusion[:, :, 1:].any() else None,
        **{f"val_predicted_{c}": share for c, share in enumerate(shares.tolist())},
    }


def enlarge(slices: Iterable[Tensor], shape: Sequence[int]) -> np.ndarray:
    """Class numbers (D, H, W) at the case's own size. It is the probabilities that are resized."""
    result = np.zeros(shape, np.uint8)
    for out, probs in zip(result, slices, strict=True):
        best: Any = 0.0
        for c, lead in enumerate(probs[1:] - probs[0], start=1):  # one plane at a time: 30 MP each
            if lead.max() > 0:
                plane = F.interpolate(lead[None, None], out.shape, mode="bilinear")[0, 0].numpy()
                out[plane > best] = c
                best = np.maximum(plane, best, out=plane)
    return result


def blended(parts: Iterable[Tensor], sigma: float) -> Iterator[Tensor]:
    """A Gaussian sum across a volume's slices, which come a few at a time.

    A 2D network errs in each slice alone, while an organ goes on from one to the next.
    """
    if not (reach := round(2.5 * sigma)):
        yield from parts
        return
    weights = (-((torch.arange(-reach, reach + 1) / sigma) ** 2) / 2).exp()
    near: deque[Tensor] = deque(maxlen=len(weights))

    def padded() -> Iterator[Tensor]:  # the end slices repeat, so each keeps a majority of its own
        for z, probs in enumerate(itertools.chain.from_iterable(parts)):
            yield from [probs] * (1 if z else 1 + reach)
        yield from [near[-1]] * reach

    for probs in padded():
        near.append(probs)
        if len(near) == len(weights):
            yield torch.tensordot(weights, torch.stack([*near]), 1)[None]


def segment[T](
    net: Callable[[Tensor], Tensor],
    encoding: Encoding,
    cases: Iterable[tuple[T, Tensor, Windows, Sequence[int]]],
) -> Iterator[tuple[T, np.ndarray]]:
    """The mask of each (key, windows, how they were cut, own shape), but for `tidy`.

    Only this thread uses the device, and only a few batches of probabilities exist at once.
    """

    def probabilities(x: Tensor) -> Tensor:
        return data.over_views(lambda view: net(view).softmax(dim=1), x, encoding.views)

    @torch.no_grad()
    def batches() -> Iterator[tuple[int, T, Tensor, Sequence[int]]]:
        for n, (key, images, windows, shape) in enumerate(cases):
            most = inference_batch(images)
            parts = (
                windows.join(torch.cat([*map(probabilities, part.split(most))])).cpu()
                for part in images.split(len(windows) * max(1, most // len(windows)))
            )
            for probs in blended(parts, windows.blend):
                yield n, key, probs, (len(probs), *shape[1:])

    enlarged = in_threads(lambda batch: (*batch[:2], enlarge(*batch[2:])), batches())
    for _, group in itertools.groupby(enlarged, lambda batch: batch[0]):
        _, keys, masks = zip(*group, strict=True)
        yield keys[0], np.concatenate(masks)


def score_case(
    name: str, pred: np.ndarray, truth: np.ndarray, spacing: Sequence[float] | None, classes: int,
    full: bool,
) -> Iterator[Row]:  # fmt: skip
    """One row for each foreground class that is in the truth or in the prediction."""
    if (ignored := truth == IGNORE).any():
        pred, truth = pred * ~ignored, truth * ~ignored
    if len(truth) == 1:  # in 3D, every pixel of a single slice would be surface
        pred, truth, spacing = pred[0], truth[0], spacing and spacing[1:]
    for c in range(1, classes):
        p, t = pred == c, truth == c
        if p.any() or t.any():
            row: Row = {"case": name, "class": c, "dice": 100 * metrics.dice(p, t)}
            if full:
                row |= {"jaccard": 100 * metrics.jaccard(p, t)}
                row |= {"hd95": metrics.hd95(p, t), "asd": metrics.asd(p, t)}
                if spacing:
                    row["hd95_mm"] = metrics.hd95(p, t, spacing)
                    row["asd_mm"] = metrics.asd(p, t, spacing)
                row["missed"] = int(not p.any())
            yield row


def score_file(
    pred: np.ndarray, case: Case, grid: formats.Geometry, legend: Legend, full: bool
) -> list[Row]:
    truth = legend.classes(read_mask(case, grid, legend.listed))
    return [*score_case(case.name, pred, truth, grid.spacing, len(legend.values), full)]


def evaluate(net: nn.Module, scans: Scans, encoding: Encoding, full: bool) -> list[Row]:
    """Scores per case and class at each case's own size. No rows if no mask marks anything."""
    if not any(map(has_foreground, scans.labels.values())):
        return []
    made = {n: scans.whole(n)[1].cpu().numpy() for n in scans.labels if not scans.cases[n].image}
    grids = {
        name: formats.measure(case.image).arranged(encoding.axes)
        if case.image
        else formats.Geometry(made[name].shape)
        for name, case in scans.cases.items()
    }

    def score(item: tuple[Case, np.ndarray]) -> list[Row]:
        case, mask, legend = item[0], encoding.tidy(item[1]), encoding.legend
        if case.image:
            return score_file(mask, case, grids[case.name], legend, full)
        return [*score_case(case.name, mask, made[case.name], None, len(legend.values), full)]

    cases = (
        (case, scans.of([name]), scans.windows[name], grids[name].shape)
        for name, case in scans.cases.items()
    )
    voxels = max(math.prod(grid.shape) for grid in grids.values())
    scored = in_threads(score, segment(net, encoding, cases), voxels)
    return [row for rows in progress(scored, "scoring", len(grids)) for row in rows]


def average(rows: Sequence[Row]) -> Row:
    """The mean of each score over cases and classes, and the count of misses."""
    return {
        key: (sum if key == "missed" else statistics.fmean)([row[key] for row in rows])
        for key in COLUMNS
        if rows and all(key in row for row in rows)
    }


def print_table(rows: dict[str, Row]) -> None:
    keys = [key for key in COLUMNS if all(key in row for row in rows.values())]
    print("\nsplit" + "".join(f"   {COLUMNS[key]}" for key in keys))
    for split, row in rows.items():
        cells = (f"{row[k]:{len(COLUMNS[k]) + 3}.{0 if k == 'missed' else 2}f}" for k in keys)
        print(f"{split:5}" + "".join(cells))
