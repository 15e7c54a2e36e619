"""Figures of one run, or of several side by side.

python plots.py RUN... [--out compare.png]
"""

import argparse
import csv
import glob
import json
import math
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from PIL import Image
from scipy import ndimage

from support import files

matplotlib.rcParams.update(
    {
        "text.parse_math": False,  # a $ in the name of a case or a run is just a $
        "font.size": 9,
        "axes.titlesize": 9,
        "axes.spines.top": False,
        "axes.spines.right": False,
    }
)
# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ["#56b4e9", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#0072b2", "#f0e442", "#777777"]
FILTERED = 255
Example = tuple[str, Any, Any, Any]  # name, image, truth, prediction; arrays or tensors


def _grid(rows: int, columns: int, width: float, height: float) -> tuple[Figure, np.ndarray]:
    figure = Figure((columns * width, rows * height + 0.3), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def _save(figure: Figure, path: Path) -> None:
    with files.atomic(path) as partial:
        figure.savefig(partial, dpi=110)


def _array(x: Any) -> np.ndarray:
    return np.asarray(x.cpu() if hasattr(x, "cpu") else x)


def _colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


# Masks over scans --------------------------------------------------------------------------------


def painted(image: Any, labels: Any = None) -> np.ndarray:
    """An image (channels, H, W) as RGB, with each class of `labels` tinted and outlined."""
    image = _array(image).astype(np.float32)
    low, high = np.percentile(image, [0.5, 99.5])
    rgb = ((image - low) / (high - low or 1)).clip(0, 1).transpose(1, 2, 0) * np.ones(3)
    labels = np.zeros(1, int) if labels is None else _array(labels)
    for c in np.unique(labels[labels > 0]).tolist():
        region = labels == c
        colour = np.array(matplotlib.colors.to_rgb("#ff00ff" if c == FILTERED else _colour(c - 1)))
        rgb[region] = 0.7 * rgb[region] + 0.3 * colour
        if c != FILTERED:
            rgb[region & ~ndimage.binary_erosion(region)] = colour
    return np.asarray(255 * rgb, np.uint8)


def key_to(labels: Any, names: Sequence[str] = ()) -> dict[str, str]:
    """The colour that `painted` gives each class of these masks. `names` start at class 1."""
    present = np.unique(np.concatenate([_array(mask).ravel() for mask in labels]))
    found = [c for c in present.tolist() if 0 < c < FILTERED][: len(COLOURS)]
    return {names[c - 1] if names else f"class {c}": _colour(c - 1) for c in found}


def panels(
    path: Path, rows: Sequence[dict[str, np.ndarray]], names: Sequence[str], key: dict[str, str]
) -> None:
    """Rows of pictures, whose keys are the column titles, over a legend of colours."""
    height, width = next(iter(rows[0].values())).shape[:2]
    figure, axes = _grid(len(rows), len(rows[0]), 1.7, 1.7 * min(2, height / width))
    for r, (row, name) in enumerate(zip(rows, names, strict=True)):
        for ax, (title, picture) in zip(axes[r], row.items(), strict=True):
            ax.imshow(
                picture,
                cmap="gray" if picture.dtype == bool else "magma",
                vmin=0,
                interpolation="nearest",
            )
            ax.set(xticks=[], yticks=[], title="" if r else title)
            ax.spines[:].set_visible(True)
        axes[r, 0].set_ylabel(name[-22:], fontsize=7)
    patches = [
        Patch(facecolor=colour, edgecolor="grey", label=name) for name, colour in key.items()
    ]
    if patches:
        figure.legend(handles=patches, loc="outside lower center", ncols=len(key), frameon=False)
    _save(figure, path)


def overlay(path: Path, images: np.ndarray, labels: np.ndarray) -> None:
    """A picture with its mask or, of a volume, up to 25 slices."""
    shown = range(0, len(images), math.ceil(len(images) / 25))
    columns, (height, width) = math.ceil(len(shown) ** 0.5), labels.shape[1:]
    sheet = Image.new("RGB", (columns * width, math.ceil(len(shown) / columns) * height))
    for n, z in enumerate(shown):
        corner = (n % columns * width, n // columns * height)
        sheet.paste(Image.fromarray(painted(images[z], labels[z])), corner)
    with files.atomic(path) as partial:
        sheet.save(partial)


# One run -----------------------------------------------------------------------------------------


def summary(out: Path, examples: Sequence[Example]) -> None:
    """predictions.png and curves.png."""
    rows = [
        {
            name[-16:] + " " * n: painted(image, masks[kind])
            for n, (name, image, *masks) in enumerate(examples)
        }
        for kind in (0, 1)
    ]
    panels(out / "predictions.png", rows, ["truth", "prediction"], key_to([e[2] for e in examples]))
    log = _read_log(out)
    if not log:
        return
    figure, axes = _grid(1, 3, 3.6, 2.7)
    losses, dice, shares = axes[0]

    def line(ax: Axes, column: str, **style: Any) -> None:
        points = [(row["total_steps"], float(row[column] or "nan")) for row in log]
        ax.plot(*zip(*points, strict=True), marker=".", markersize=3, **style)

    for n, column in enumerate(column for column in log[0] if column.startswith("L")):
        line(losses, column, label=column, color=_colour(n))
    line(dice, "val_dice", color="black")
    source = "predicted" if "kept_1" in log[0] else "val_predicted"
    for c in range(1, 9):
        if f"{source}_{c}" in log[0]:
            line(shares, f"{source}_{c}", color=_colour(c - 1), label=f"class {c}")
        if f"kept_{c}" in log[0]:
            line(shares, f"kept_{c}", color=_colour(c - 1), linestyle=":")
    losses.set(title="Weighted losses", ylim=(0, None))
    dice.set(title="Validation Dice %, at the network's size")
    kept = "Share of pixels pseudo-labelled (dotted: kept)"
    shares.set(title=kept if source == "predicted" else "Share of pixels predicted", ylim=(0, None))
    for ax in axes[0]:
        ax.set_xlabel("step")
        for row, following in zip(log, log[1:], strict=False):
            if row["stage"] != following["stage"]:
                ax.axvline(row["total_steps"], color="#dddddd", zorder=0)
    losses.legend()
    shares.legend()
    _save(figure, out / "curves.png")


def _read_log(out: Path) -> list[dict[str, Any]]:
    with (out / "log.csv").open(encoding="utf-8") as file:
        log: list[dict[str, Any]] = list(csv.DictReader(file))
    reached: dict[str, int] = {}
    for row in log:
        reached[row["stage"]] = int(row["step"])
        row["total_steps"] = sum(reached.values())
    return log


def sadt_step(
    out: Path, X_u: Any, H: Any, X: Any, Y: Any, M_cut: Any, Y_hat: Any, Y_kept: Any,
    names: Sequence[str] = (),
) -> None:  # fmt: skip
    """step.png: how one X_in and one X_out come about."""
    half = len(X) // 2
    area = (_array(Y_hat) > 0).sum(axis=(1, 2))
    rows = [
        {
            "unlabelled X_u": painted(X_u[n]),
            "Teacher 1's Y_hat": painted(X_u[n], Y_hat[n]),
            "entropy (bright: high)": _array(H[n]),
            "M_filter (white: kept)": _array(Y_kept[n] != FILTERED),
            "M_cut (black: the box)": _array(M_cut),
            "pasted image, Eq. 1": painted(X[n]),
            "pasted labels, Eq. 2": painted(X[n], Y[n]),
        }
        for n in (int(area[:half].argmax()), half + int(area[half:].argmax()))
    ]
    key = key_to(Y, names) | {"filtered out": "#ff00ff"}
    panels(out / "step.png", rows, ["X_in", "X_out"], key)


def dsal_heads(out: Path, examples: Sequence[Example], masks: Sequence[Sequence[Any]]) -> None:
    """heads.png: the image, each head's mask, the CRF ensemble's if there is one, and the truth."""
    titles = ["lower head", "middle head", "final head", "CRF ensemble"]
    rows = [
        {"image": painted(image)}
        | {title: painted(image, mask) for title, mask in zip(titles, found, strict=False)}
        | {"truth": painted(image, truth)}
        for (_, image, truth, _), found in zip(examples[:4], masks, strict=False)
    ]
    panels(out / "heads.png", rows, [e[0] for e in examples[:4]], key_to([e[2] for e in examples]))


def dsal_rounds(
    out: Path, rounds: Sequence[dict[str, Any]], queries: Sequence[dict[str, Any]], bins: int
) -> None:
    """labels.png, and for the last query criterion.png (Fig. 2) and confidence.png (Fig. 3)."""
    label_curves(out / "labels.png", {"": [rounds]})
    if not queries:
        return
    query = queries[-1]
    scores = query["scores"]
    groups = {
        "pool": (list(scores), "#bbbbbb"),
        "to the oracle": (query["strong"], _colour(3)),
        "pseudo-labelled": (query["weak"], _colour(5)),
    }

    def scatter(ax: Axes, x: str, y: str) -> None:
        for label, (names, colour) in groups.items():
            xs, ys = ([scores[name][key] for name in names] for key in (x, y))
            ax.scatter(xs, ys, s=9, color=colour, label=label)

    if all(score["true_dice"] is not None for score in scores.values()):
        figure, axes = _grid(1, 1, 4.6, 3.4)
        scatter(axes[0, 0], "mean_dsc", "true_dice")
        title = f"Round {query['round']}"
        if (correlation := rounds[query["round"]]["correlation_with_dice"]) is not None:
            title += f": rank correlation {correlation:.2f}"
        axes[0, 0].set(xlabel="Mean-DSC", ylabel="true Dice", title=title)
        axes[0, 0].legend()
        _save(figure, out / "criterion.png")
    figure, axes = _grid(2, 1, 5.2, 2.1)
    detected = [score["confidence"] for score in scores.values() if score["area"]]
    axes[0, 0].hist(detected, bins, color="#bbbbbb", edgecolor="white")
    axes[0, 0].set(
        ylabel="cases with a detection", title=f"Round {query['round']} (dashed: t_conf)"
    )
    axes[1, 0].sharex(axes[0, 0])
    scatter(axes[1, 0], "confidence", "mean_dsc")
    axes[1, 0].set(xlabel="confidence C(x)", ylabel="Mean-DSC")
    axes[1, 0].legend()
    for ax in axes[:, 0]:
        ax.axvline(query["t_conf"], color="black", linestyle="--", linewidth=1)
    _save(figure, out / "confidence.png")


# Several runs ------------------------------------------------------------------------------------


def _band(ax: Axes, curves: Sequence[Sequence[tuple[float, Any]]], label: str, colour: str) -> None:
    """The mean of several runs' (x, y) points, and the range between the runs."""
    length = min(map(len, curves))
    if length:
        x, y = np.array([curve[:length] for curve in curves], float).transpose(2, 0, 1)
        ax.plot(x.mean(axis=0), y.mean(axis=0), marker=".", color=colour, label=label)
        ax.fill_between(x.mean(axis=0), y.min(axis=0), y.max(axis=0), color=colour, alpha=0.2)


def _label_curve(
    ax: Axes, runs: Sequence[Sequence[dict[str, Any]]], label: str, colour: str
) -> None:
    key = "val_dice" if any(rounds[0]["dice"] is None for rounds in runs) else "dice"
    if all(len(rounds) > 1 and rounds[0]["labelled"] == rounds[-1]["labelled"] for rounds in runs):
        level = np.mean([rounds[-1][key] or 0 for rounds in runs])  # `full` spends all at once
        ax.axhline(level, color=colour, linestyle="--", label=label)
    else:
        _band(ax, [[(r["labelled"], r[key]) for r in rounds] for rounds in runs], label, colour)
    ax.set(
        xlabel="labelled 2D images", ylabel=f"{'test' if key == 'dice' else 'validation'} Dice %"
    )


def label_curves(path: Path, groups: dict[str, list[Sequence[dict[str, Any]]]]) -> None:
    """Dice against labels spent, for each named group of runs' rounds."""
    figure, axes = _grid(1, 1, 5.6, 3.6)
    for n, (name, runs) in enumerate(groups.items()):
        _label_curve(axes[0, 0], runs, name, _colour(n))
    if any(groups):
        axes[0, 0].legend(ncols=2)
    _save(figure, path)


def boxes(path: Path, rows: dict[str, dict[str, np.ndarray]], titles: Sequence[str]) -> None:
    """As SADT's Fig. 4. Each row has several methods' scores, (cases, len(titles))."""
    figure, axes = _grid(len(rows), len(titles), 2.1, 2.3)
    for row, (name, methods) in zip(axes, rows.items(), strict=True):
        for column, (ax, title) in enumerate(zip(row, titles, strict=True)):
            values = [scores[:, column] for scores in methods.values()]
            ax.plot(range(1, len(values) + 1), values, color="#dddddd", linewidth=0.7, zorder=0)
            ax.boxplot(values, widths=0.5)
            ax.set(title=title, xticklabels=list(methods))
        row[0].set_ylabel(name)
    _save(figure, path)


def compare(folders: Sequence[Path], path: Path) -> None:
    """Runs that differ only in their seeds form a group, drawn as its mean and range."""
    groups: dict[str, list[dict[str, Any]]] = {}
    data: dict[Path, dict[str, str]] = {}
    for folder in folders:
        if not (folder / "results.json").is_file():
            raise files.InputError(f"{folder} is not a finished run: it has no results.json.")
        with files.reading(folder):
            config = json.loads((folder / "config.json").read_bytes())
            results = json.loads((folder / "results.json").read_bytes())
        if not results["val"]:
            raise files.InputError(f"{folder} has no scores: its validation masks mark nothing.")
        settings = {k: v for k, v in config["settings"].items() if not k.endswith("seed")}
        if settings["data"] == "folder":
            sums = dict(
                one.split(" ") for split in config["cases"].values() for one in split.values()
            )
            data[folder] = sums
            settings["data"] = next(f"that of {one}" for one in data if _same_data(data[one], sums))
        groups.setdefault(json.dumps(settings), []).append(results | {"log": _read_log(folder)})
    split = "test" if all(run["test"] for runs in groups.values() for run in runs) else "val"
    kinds = sorted({"rounds" in runs[0] for runs in groups.values()})
    figure, axes = _grid(1, len(kinds) + 1, 4.6, max(3.4, 0.35 * len(groups)))
    names = _distinguish([json.loads(key) for key in groups])
    for n, (name, runs) in enumerate(zip(names, groups.values(), strict=True)):
        ax = axes[0, kinds.index("rounds" in runs[0])]
        if "rounds" in runs[0]:
            _label_curve(ax, [run["rounds"] for run in runs], name, _colour(n))
        else:
            curves = [
                [(r["total_steps"], r["val_dice"] or "nan") for r in run["log"]] for run in runs
            ]
            _band(ax, curves, name, _colour(n))
            ax.set(xlabel="step", ylabel="validation Dice %")
        ax.legend()
        dice = [run[split]["dice"] for run in runs]
        axes[0, -1].plot(dice, [n] * len(dice), "o-", color=_colour(n))
        spread = f" +- {statistics.stdev(dice):.2f} (s.d.)" if len(dice) > 1 else ""
        print(f"{name}: {split} Dice {statistics.fmean(dice):.2f}{spread} %, {len(dice)} run(s)")
    axes[0, -1].set(yticks=range(len(names)), yticklabels=names, ylim=(len(names) - 0.5, -0.5))
    axes[0, -1].set_xlabel(f"final {split} Dice %, a dot for each run")
    _save(figure, path)
    print(f"Wrote {path}")


def _same_data(a: dict[str, str], b: dict[str, str]) -> bool:
    """By the checksums of images and their masks. Another --split-seed leaves out other cases."""
    shared = a.keys() & b.keys()
    agree = all(a[image] == b[image] for image in shared if a[image] and b[image])
    return agree and len(shared) > 0.8 * len(a | b)


def _distinguish(settings: Sequence[dict[str, Any]]) -> list[str]:
    """A name for each group: its method, its data if these differ, and what else tells it apart."""

    def method(one: dict[str, Any]) -> str:
        return str(one.get("method") or one["strategy"])

    names = []
    for one in settings:
        words = [method(one)]
        for key, value in one.items():
            general = key in ("data", "ratio", "preset")
            rivals = [
                o
                for o in settings
                if general or (method(o), o["preset"]) == (method(one), one["preset"])
            ]
            if any(other.get(key, value) != value for other in rivals):
                words.append(f"{key}={value}")
        names.append(" ".join(words))
    return names


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Put finished runs of either method side by side.")
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run folder")
    parser.add_argument(
        "--out", type=Path, default=Path("runs/compare.png"), help="the figure [%(default)s]"
    )
    arguments = parser.parse_args(argv)
    try:
        # A Windows shell leaves runs/*/ to the program.
        runs = [
            [run] if run.exists() else sorted(glob.glob(f"{run}/")) or [run]
            for run in arguments.runs
        ]
        compare([Path(run) for found in runs for run in found], arguments.out)
    except (files.InputError, OSError, ValueError) as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
