"""DSAL's strong labeller and its books: the pool's masks, a person's queue, and rounds.csv."""

import itertools
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import metrics
import plots
from data import Batches
from support import files, formats
from support.files import InputError, note
from support.run import Run
from support.scans import has_foreground
from support.scoring import segment


class Oracle:
    """It alone holds the masks of the pool.

    Simulated, it hands over the masks that it is asked for. For a person, it writes a queue; the
    answer is whatever new masks the folder holds at the next call.
    """

    def __init__(self, run: Run) -> None:
        self.run, self.human, self.pool = run, run.growing, run.scans["pool"]
        self._masks, self.pool.labels = self.pool.labels, {}
        self.labels: dict[str, Tensor] = {}  # its answers so far
        self.rounds: list[dict[str, Any]] = []
        self.queries: list[dict[str, Any]] = []
        self.waiting: Path | None = None  # the queue that a person has yet to work on
        answers = [names for key, names in run.state["once"].items() if key.startswith("answers")]
        if self.human and not self._masks.keys() - set().union(*answers):
            # The open round is asked afresh, as the pool may have changed.
            run.state["once"].pop(f"query {len(answers) + 1}", None)

    def unlabelled(self, among: Iterable[str] | None = None) -> list[str]:
        names = self.pool.cases if among is None else among
        return [name for name in names if name in self.pool.cases and name not in self.labels]

    def _paid_for(self) -> list[Tensor]:
        start = (self.run.scans[split].labels.values() for split in ("labelled", "val"))
        return [*itertools.chain(*start), *self.labels.values()]

    def slices(self) -> int:
        """The 2D images labelled so far, validation included."""
        start = (self.run.scans[split].slices() for split in ("labelled", "val"))
        return sum(start) + sum(map(self.pool.depth, self.labels))

    def all_have_foreground(self) -> bool:
        return all(map(has_foreground, self._paid_for()))

    def training_set(self, pseudo: dict[str, Tensor]) -> Batches:
        """L_0 without its validation cases, the answers so far, and these pseudo-labels."""
        start = self.run.scans["labelled"]
        extra = {n: y for n, y in (self.labels | pseudo).items() if n in self.pool.cases}
        self.run.ledger.saw(self.pool.cases[name] for name in extra)
        labels = [*start.labels.values(), *(y.to(self.run.device) for y in extra.values())]
        return self.run.batches(torch.cat([start.images, self.pool.of(extra)]), labels)

    def ask(self, t: int, names: list[str], net: nn.Module) -> bool:
        """Have round t's cases labelled. False if that is still to be done."""
        if self.human:
            new = self.unlabelled(among=self._masks)
            if not (new or self.run.recall(f"answers {t}")):
                self.waiting = self.run.out / "queue" / f"round-{t}"
                self._write_queue(self.waiting, names, self.run.for_scoring(net))
                return False
            names = self.run.once(f"answers {t}", lambda: new)
            if gone := [name for name in names if name not in self._masks]:
                raise InputError(
                    f"The mask of '{gone[0]}', from round {t}, is gone or held out. Put it back."
                )
        self.labels |= {name: self._masks[name] for name in names}
        return True

    def _write_queue(self, folder: Path, names: list[str], net: nn.Module) -> None:
        """What remains to do. A draft that has been worked on stays as it is."""
        rows, encoding = [], self.run.encoding
        for rank, name in enumerate(names, start=1):
            source = self.pool.cases[name].image
            assert source, "a person labels files, not synthetic cases"
            grid = formats.measure(source).arranged(encoding.axes)
            depth, *sides = grid.shape
            size = [max(1, side * (768 if depth == 1 else 256) // max(sides)) for side in sides]
            case = 0, self.pool.of([name]), self.pool.windows[name]
            shapes = ((*case, shape) for shape in (grid.shape, (depth, *size)))
            mask, small = (encoding.tidy(mask) for _, mask in segment(net, encoding, shapes))
            draft = folder / "drafts" / formats.mask_name(name, source)
            overlay = folder / "overlays" / f"{name}.png"
            encoding.legend.write(grid.turn_back(mask), source, draft)
            plots.overlay(overlay, encoding.read(source, grid, size), small)
            paths = dict(image=str(source), draft=str(draft), overlay=str(overlay))
            rows.append({"rank": rank, "case": name, **paths})
        files.write_csv(folder / "queue.csv", rows, may_wait=True)
        current = {row[kind] for row in rows for kind in ("draft", "overlay")}
        for path in files.scans_in(folder, quiet=True):
            if str(path) not in current:
                if path.is_relative_to(folder / "overlays") or formats.is_draft(path):
                    path.unlink()

    def instruct(self) -> None:
        root = Path(self.run.cfg.data)
        if self.waiting:
            print(
                f"\nYour turn. {self.waiting / 'queue.csv'} ranks the cases that need a mask.\n"
                f"  1. Look at each in {self.waiting / 'overlays'}.\n"
                f"  2. Correct its model-labelled draft from {self.waiting / 'drafts'}.\n"
                f"  3. Save it, under the same name, in {root / 'masks'}. If it needed no change, "
                f"also name it in {root / 'accepted.list'}.\n"
                "Then run the same command again. You need not do them all."
            )
        elif self.human and (new := self.unlabelled(among=self._masks)):
            note(f"{len(new)} new mask(s) came after the last round. Raise --rounds to use them.")

    def _true_dice(self, name: str, mask: np.ndarray) -> float | None:
        if self.human or name not in self._masks:
            return None
        return metrics.mean_dice(mask, self._masks[name].cpu().numpy())

    def graded(self, scores: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        """For the figures, once the choice is made: a mask gives way to its area and true Dice."""
        return {
            name: {key: value for key, value in score.items() if key != "mask"}
            | {"area": float((score["mask"] > 0).mean())}
            | {"true_dice": self._true_dice(name, score["mask"])}
            for name, score in scores.items()
        }

    def record(
        self, t: int, net: nn.Module, query: dict[str, Any], pseudo: dict[str, Tensor]
    ) -> None:
        """Score round t, and add it to rounds.csv."""
        dice = self.run.once(f"scores {t}", self.run.dice, net)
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
            if pseudo and not self.human:
                before = [scores[name]["true_dice"] for name in pseudo]
                after = [
                    self._true_dice(name, mask.numpy()) or 0.0 for name, mask in pseudo.items()
                ]
                row["pseudo_dice_before_crf"] = 100 * statistics.fmean(before)
                row["pseudo_dice_after_crf"] = 100 * statistics.fmean(after)
        self.rounds.append(row)
        files.write_csv(self.run.out / "rounds.csv", self.rounds, may_wait=True)


def _worth_of_mean_dsc(scores: dict[str, dict[str, Any]], queried: list[str]) -> dict[str, Any]:
    """Does it rank the pool by error, or by size? The first needs every case's true Dice."""
    dsc, area, dice = ([s[k] for s in scores.values()] for k in ("mean_dsc", "area", "true_dice"))
    row = {"correlation_with_area": metrics.rank_correlation(dsc, area)}
    if None not in dice:
        row["correlation_with_dice"] = metrics.rank_correlation(dsc, dice)
        row["pool_dice"] = 100 * statistics.fmean(dice)
        row["queried_dice"] = 100 * statistics.fmean(scores[name]["true_dice"] for name in queried)
    return row
