"""DSAL's strong labeller and its books: the pool's masks, and rounds.csv."""

import itertools
import statistics
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import metrics
from data import Batches
from support import files
from support.run import Run
from support.scans import has_foreground


class Oracle:
    """It alone holds the masks of the pool, and hands over those that it is asked for."""

    def __init__(self, run: Run) -> None:
        self.run, self.pool = run, run.scans["pool"]
        self._masks, self.pool.labels = self.pool.labels, {}
        self.labels: dict[str, Tensor] = {}  # its answers so far
        self.rounds: list[dict[str, Any]] = []
        self.queries: list[dict[str, Any]] = []
        self.waiting: Path | None = None  # the queue that a person has yet to work on

    def unlabelled(self, among: list[str] | None = None) -> list[str]:
        names = self.pool.cases if among is None else among
        return [name for name in names if name in self.pool.cases and name not in self.labels]

    def exhausted(self, t: int) -> bool:
        """Whether round t could bring no label."""
        return not self.unlabelled()

    def _paid_for(self) -> list[Tensor]:
        start = (self.run.scans[split].labels.values() for split in ("labelled", "val"))
        return [*itertools.chain(*start), *self.labels.values()]

    def slices(self) -> int:
        """The 2D images labelled so far, validation included."""
        start = (self.run.scans[split].slices() for split in ("labelled", "val"))
        return sum(start) + sum(map(self.pool.depth, self.labels))

    def all_have_foreground(self) -> bool:
        return all(map(has_foreground, self._paid_for()))

    def training_set(self, pseudo: dict[str, Tensor], share: float = 0.0) -> Batches:
        """L_0 without its validation cases, the answers so far, and these pseudo-labels.

        With a `share`, that much of a batch is pseudo-labelled, however many those are.
        """
        start = self.run.scans["labelled"]
        extra = {n: y for n, y in (self.labels | pseudo).items() if n in self.pool.cases}
        self.run.ledger.saw(self.pool.cases[name] for name in extra)
        labels = [*start.labels.values(), *(y.to(self.run.device) for y in extra.values())]
        batches = self.run.batches(torch.cat([start.images, self.pool.of(extra)]), labels)
        if share and (weak := sum(len(extra[name]) for name in pseudo if name in extra)):
            batches.favour(weak, share)
        return batches

    def ask(self, t: int, query: dict[str, Any], net: nn.Module) -> bool:
        """Have round t's "strong" cases labelled. False if that is still to be done."""
        self.labels |= {name: self._masks[name] for name in query["strong"]}
        return True

    def _true_dice(self, name: str, mask: np.ndarray) -> float | None:
        return metrics.mean_dice(mask, self._masks[name].cpu().numpy())

    def _score(self, t: int, net: nn.Module) -> dict[str, float]:
        return self.run.dice(net)

    def graded(self, scores: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        """For the figures, once the choice is made: a mask gives way to its area and true Dice."""
        return {
            name: {key: value for key, value in score.items() if key != "mask"}
            | {"area": float((score["mask"] > 0).mean())}
            | {"true_dice": self._true_dice(name, score["mask"])}
            for name, score in scores.items()
        }

    def record(
        self, t: int, net: nn.Module, query: dict[str, Any], masks: dict[str, Tensor]
    ) -> None:
        """Score round t, whose pseudo-labels were `masks`, and add it to rounds.csv."""
        dice = self.run.once(f"scores {t}", self._score, t, net)
        pseudo = self._retire(t, masks)
        row = {"round": t, "labelled": self.slices(), "dice": dice.get("test")}
        row |= {"val_dice": dice.get("val"), "pseudo_labelled": len(pseudo)}
        for name, key in {"train": "round", "query": "query", "label": "weak labels"}.items():
            row[f"{name}_seconds"] = self.run.state["timings"].get(f"{key} {t}", 0.0)
        if pseudo and not any(earlier["pseudo_labelled"] for earlier in self.rounds):
            row["search_seconds"] = self.run.state["timings"].get("CRF search", 0.0)
        if scores := query.get("scores"):
            self.queries.append(query | {"round": t, "weak": list(pseudo)})
            row["no_detection"] = sum(not score["area"] for score in scores.values())
            row |= _worth_of_mean_dsc(scores, query["strong"])
            if pseudo and "pool_dice" in row:
                before = [scores[name]["true_dice"] for name in pseudo]
                row["pseudo_dice_before_crf"] = 100 * statistics.fmean(before)
                row["pseudo_dice_after_crf"] = 100 * statistics.fmean(pseudo.values())
        self.rounds.append(row)
        files.write_csv(self.run.out / "rounds.csv", self.rounds, may_wait=True)

    def _retire(self, t: int, masks: dict[str, Tensor]) -> dict[str, float]:
        """Each pseudo-label's true Dice, which takes its place in the checkpoint."""
        once = self.run.state["once"]
        if masks:
            dice = {name: self._true_dice(name, y.numpy()) or 0.0 for name, y in masks.items()}
            once |= {f"weak labels {t}": {}, f"weak Dice {t}": dice}
        retired: dict[str, float] = once.get(f"weak Dice {t}", {})
        self.run.ledger.saw(case for name, case in self.pool.cases.items() if name in retired)
        return retired

    def finish(self, net: nn.Module, **extra: Any) -> None:
        self.run.finish(net, self.slices(), not self.waiting, rounds=self.rounds, **extra)


def _worth_of_mean_dsc(scores: dict[str, dict[str, Any]], queried: list[str]) -> dict[str, Any]:
    """Does it rank the pool by error, or by size? The first needs every case's true Dice."""
    dsc, area, dice = ([s[k] for s in scores.values()] for k in ("mean_dsc", "area", "true_dice"))
    row = {"correlation_with_area": metrics.rank_correlation(dsc, area)}
    if None not in dice:
        row["correlation_with_dice"] = metrics.rank_correlation(dsc, dice)
        row["pool_dice"] = 100 * statistics.fmean(dice)
        row["queried_dice"] = 100 * statistics.fmean(scores[name]["true_dice"] for name in queried)
    return row
