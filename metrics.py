"""Segmentation losses, on tensors, and scores, on boolean arrays of any dimension.

On masks that are not empty, the four scores equal MedPy's. Where one mask is empty, the overlap
is 0 and the distance is the image's diagonal. Where both are, they agree: overlap 1, distance 0.
"""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from support.compiling import fusable

IGNORE = 255  # the label of a pixel that no loss may look at
Spacing = Sequence[float] | float | None  # a voxel's length along each axis; None counts voxels


# Losses ------------------------------------------------------------------------------------------


@fusable
def cross_entropy_and_dice(
    logits: Tensor, labels: Tensor, per_image: bool = False
) -> tuple[Tensor, Tensor]:
    """Both losses of logits (B, C, H, W) against labels (B, H, W), leaving out IGNORE pixels.

    As in BCP, the background is one of Dice's classes, and Dice pools the batch unless `per_image`.
    """
    classes = torch.arange(logits.shape[1], device=logits.device, dtype=labels.dtype)
    y = (labels[:, None] == classes[:, None, None]).to(logits.dtype)  # one-hot; all 0 if ignored
    log_p = logits.log_softmax(dim=1)
    p = log_p.exp() * y.sum(dim=1, keepdim=True)
    pixels = (2, 3) if per_image else (0, 2, 3)
    area = y.sum(pixels)
    # CE = -mean_i log p_i(y_i)
    cross_entropy = -(y * log_p).sum() / area.sum().clamp(min=1)
    # Dice_c = 2 sum(p y) / (sum(p^2) + sum(y^2))
    overlap = (2 * (p * y).sum(pixels) + 1e-10) / ((p * p).sum(pixels) + area + 1e-10)
    return cross_entropy, 1 - overlap.mean()


def seg_loss(logits: Tensor, labels: Tensor, mask: Tensor | None = None) -> Tensor:
    """L_seg: the mean of the cross-entropy and the Dice loss, over the pixels in `mask`."""
    if mask is not None:
        labels = labels.masked_fill(~mask, IGNORE)
    cross_entropy, dice_loss = cross_entropy_and_dice(logits, labels)
    return (cross_entropy + dice_loss) / 2


# Scores ------------------------------------------------------------------------------------------


def dice(pred: np.ndarray, truth: np.ndarray) -> float:
    """2 |P and T| / (|P| + |T|), as a fraction."""
    _check_shapes(pred, truth)
    total = np.count_nonzero(pred) + np.count_nonzero(truth)
    return float(2 * np.count_nonzero(np.logical_and(pred, truth)) / total) if total else 1.0


def mean_dice(a: np.ndarray, b: np.ndarray) -> float:
    """Dice of two arrays of class numbers, averaged over the foreground classes in either."""
    a, b = a * (b != IGNORE), b * (b != IGNORE)
    masks = ((a == c, b == c) for c in range(1, int(max(a.max(), b.max())) + 1))
    scores = [dice(*pair) for pair in masks if pair[0].any() or pair[1].any()]
    return float(np.mean(scores)) if scores else 1.0


def jaccard(pred: np.ndarray, truth: np.ndarray) -> float:
    """|P and T| / |P or T|, as a fraction."""
    overlap = dice(pred, truth)
    return overlap / (2 - overlap)


def hd95(pred: np.ndarray, truth: np.ndarray, spacing: Spacing = None) -> float:
    """The 95th percentile of the distances between the surfaces, both directions pooled."""
    return float(np.percentile(np.concatenate(_distances(pred, truth, spacing, both=True)), 95))


def asd(pred: np.ndarray, truth: np.ndarray, spacing: Spacing = None) -> float:
    """The mean distance from the predicted surface to the true one."""
    return float(_distances(pred, truth, spacing, both=False)[0].mean())


def _check_shapes(pred: np.ndarray, truth: np.ndarray) -> None:
    if pred.shape != truth.shape:
        raise ValueError(f"the prediction's shape is {pred.shape}, the truth's {truth.shape}")


def _distances(
    pred: np.ndarray, truth: np.ndarray, spacing: Spacing, both: bool
) -> list[np.ndarray]:
    """From each surface voxel of `pred` to the nearest of `truth` and, if `both`, back.

    A distance transform would visit every voxel; a k-d tree visits only the surfaces.
    """
    _check_shapes(pred, truth)
    step = np.broadcast_to(1.0 if spacing is None else spacing, pred.ndim)
    if not (pred.any() and truth.any()):
        diagonal = np.linalg.norm(step * pred.shape)
        return [np.array([diagonal if pred.any() or truth.any() else 0.0])]
    box = _bounding_box(np.logical_or(pred, truth))
    a, b = _surface(pred[box]), _surface(truth[box])

    def points(mask: np.ndarray) -> np.ndarray:
        return np.column_stack(np.unravel_index(np.flatnonzero(mask), mask.shape)) * step

    def one_way(source: np.ndarray, target: np.ndarray) -> np.ndarray:
        tree = KDTree(points(target), leafsize=32, balanced_tree=False, compact_nodes=False)
        shared = np.zeros(np.count_nonzero(source & target))  # no search is needed for these
        return np.concatenate([shared, tree.query(points(source & ~target))[0]])

    return [one_way(a, b), one_way(b, a)] if both else [one_way(a, b)]


def _bounding_box(mask: np.ndarray) -> tuple[slice, ...]:
    first = np.flatnonzero(mask.reshape(len(mask), -1).any(axis=1))
    rest = _bounding_box(np.asarray(mask.any(axis=0))) if mask.ndim > 1 else ()
    return (slice(first[0], first[-1] + 1), *rest)


def _surface(mask: np.ndarray) -> np.ndarray:
    """The voxels of `mask` that share a face with the outside or with the array's edge."""
    mask = mask.astype(bool, order="C")
    inside = mask.copy()
    for axis in range(mask.ndim):
        inner, whole = inside.swapaxes(0, axis), mask.swapaxes(0, axis)
        inner[1:] &= whole[:-1]
        inner[:-1] &= whole[1:]
        inner[0] = inner[-1] = False
    return mask & ~inside


def rank_correlation(x: list[float], y: list[float]) -> float | None:
    """Spearman's, which a constant series does not have."""
    from scipy.stats import spearmanr  # slow to import, and SADT never needs it

    return float(spearmanr(x, y).statistic) if len(set(x)) > 1 and len(set(y)) > 1 else None
