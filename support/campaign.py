"""--oracle human: a person's queue, their new and corrected masks, and when they may stop."""

import hashlib
import math
import shutil
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.special import stdtrit
from torch import Tensor, nn

import data
import plots
import unet
from support import files, folder, formats, identity, scans, stored, weights
from support.files import Case, InputError
from support.masks import Legend
from support.oracle import Oracle
from support.run import Run
from support.scoring import Row, average, evaluate, segment

FIRST = 20  # masks to start with, unless --initial says otherwise
WORTH = 2  # points of Dice that the last third of the masks must be able to have gained


def first_queue(cfg: Any, spread: Callable[[Tensor, int], list[int]]) -> bool:
    """If there are too few masks to train on, say which images to draw first."""
    root = data.root_of(cfg)
    if cfg.out and (Path(cfg.out).expanduser() / "config.json").exists():
        return False
    cases = folder.without_drafts(data.find(cfg), root, quiet=True)
    if sum(case.labelled for case in cases) >= 3:
        return False
    out = identity.outside(cfg, cfg.out or f"runs/start-{_digest(root)}") / "queue/round-0"
    count = cfg.initial or FIRST
    val, rest = folder.lots(cases, root, cfg.split_seed, cfg.groups)
    val = val[: max(2, count // 5)]
    torch.manual_seed(cfg.seed)
    if cfg.encoder == "imagenet" and len(rest) > count:
        rest = [rest[n] for n in spread(_features(rest), count - len(val))]
    chosen = _mixed(rest[: count - len(val)], val)
    rows = [_row(out, case, case in val) for case in chosen if not case.labelled]
    _write(out, rows, cases)
    print(
        f"Your turn. {out / 'queue.csv'} lists the {len(rows)} images to draw first.\n"
        f"  1. Open each from {out / 'images'}, and draw its mask, on 0 or black.\n"
        f"  2. Save it, under the same name, in {root / 'masks'}: a picture's as PNG.\n"
        "Then run the same command again."
    )
    return True


def _digest(root: Path) -> str:
    return hashlib.sha256(bytes(root.resolve())).hexdigest()[:8]


@torch.no_grad()
def _features(cases: list[Case]) -> Tensor:
    """What the pretrained encoder makes of each case, from up to 8 of its slices."""
    encoder = unet.ConvNeXt()
    encoder.load_state_dict(weights.imagenet())
    encoding = scans.Encoding((128, 128), "min-max", 3, Legend([]), axes="RAS", robust=True)

    def read(case: Case) -> Tensor:
        assert case.image
        grid = formats.measure(case.image).arranged(encoding.axes)
        slices = encoding.tensor(encoding.read(case.image, grid, encoding.size))
        return slices[:: math.ceil(len(slices) / 8)].float()

    images = files.progress(files.in_threads(read, cases), "looking", len(cases))
    return torch.stack([encoder(x)[-1].mean(dim=(0, 2, 3)) for x in images])


def _mixed(queries: list[Case], val: list[Case]) -> list[Case]:
    """Both in their order, so that a person who stops half-way has done half of each."""
    place = {case: (n + 0.5) / len(kind) for kind in (queries, val) for n, case in enumerate(kind)}
    return sorted(place, key=place.__getitem__)


def _copy_of(case: Case, queue: Path) -> Path:
    assert case.image, "a person labels files, not synthetic cases"
    return queue / "images" / (case.name + case.image.name[-len(files.extension(case.image)) :])


def _row(queue: Path, case: Case, validation: bool) -> dict[str, Any]:
    """With a copy, so that an editor that saves over what it opened cannot harm the scan."""
    if case.image and not (copy := _copy_of(case, queue)).exists():
        with files.atomic(copy) as partial:
            shutil.copyfile(case.image, partial)
    purpose = "validation" if validation else "training"
    return {"case": case.name, "for": purpose, "image": str(case.image), "copy": str(copy)}


def _write(queue: Path, rows: list[dict[str, Any]], cases: Iterable[Case]) -> None:
    """What remains to do. Of what does not, only files that nobody has worked on are removed."""
    ranked = [{"rank": rank, **row} for rank, row in enumerate(rows, start=1)]
    files.write_csv(queue / "queue.csv", ranked, may_wait=True)
    current = {row.get(kind) for row in rows for kind in ("copy", "draft", "overlay")}
    originals = {_copy_of(case, queue): case.image for case in cases}
    for path in files.scans_in(queue, quiet=True):
        if str(path) not in current and (
            path.is_relative_to(queue / "overlays")
            or formats.is_draft(path)
            or files.checksum(path) == files.checksum(originals.get(path))
        ):
            path.unlink()


class Person(Oracle):
    """The answer to a queue is whatever new masks the folder holds at the next call.

    Queried cases are the hard ones, and would understate the model. So a fifth of the labels
    are spent on the `reserve`, which was drawn at random, and serve as validation alone.
    """

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.reserve = [name for name in run.config.get("reserve", ()) if name in self.pool.cases]
        self.scored: dict[int, list[Row]] = {}  # each round's model, on today's validation
        self.sums = {
            name: zlib.crc32(labels.cpu().contiguous().numpy().data)
            for name, labels in (run.scans["labelled"].labels | self._masks).items()
        }
        once = run.state["once"]
        done = sum(key.startswith("answers") for key in once)
        answered = {name for t in range(1, done + 1) for name in once[f"answers {t}"]}
        known = [*run.scans["labelled"].cases, *answered]
        trained = run.once(f"masks {done}", self._sums_of, known)
        self.new = [name for name in self._masks if name not in answered]
        self.corrected = [
            name
            for name, then in trained.items()
            if self.sums.get(name, then) != then and name not in self.reserve
        ]
        if self.corrected:
            print(
                f"Noticed: {len(self.corrected)} corrected mask(s), such as '{self.corrected[0]}'"
            )
        # --rounds limits the queues. Work that has been done is always used.
        self.last = done + bool(self.new or self.corrected)
        vars(run.cfg)["rounds"] = max(vars(run.cfg)["rounds"], self.last)
        if self.last == done:  # the open round is asked afresh, as the pool may have changed
            once.pop(f"query {done + 1}", None)

    def _sums_of(self, names: list[str]) -> dict[str, int]:
        return {name: self.sums[name] for name in names if name in self.sums}

    def unlabelled(self, among: list[str] | None = None) -> list[str]:
        return [name for name in super().unlabelled(among) if name not in self.reserve]

    def exhausted(self, t: int) -> bool:
        return t > self.last and super().exhausted(t)

    def ask(self, t: int, query: dict[str, Any], net: nn.Module) -> bool:
        if t > self.last:
            self.waiting = self.run.out / "queue" / f"round-{t}"
            self._queue(self.waiting, query, self.run.for_scoring(net))
            return False
        self.run.once(f"masks {t}", lambda: self.sums)
        names = self.run.once(f"answers {t}", lambda: self.new)
        if gone := [name for name in names if name not in self._masks]:
            raise InputError(
                f"The mask of '{gone[0]}', from round {t}, is gone or held out. Put it back."
            )
        held = self.pool.only(name for name in names if name in self.reserve)
        held.labels = {name: self._masks[name] for name in held.cases}
        self.run.scans["val"] = scans.joined([self.run.scans["val"], held])
        return super().ask(t, {"strong": [n for n in names if n not in self.reserve]}, net)

    def _queue(self, queue: Path, query: dict[str, Any], net: nn.Module) -> None:
        """A draft that has been worked on stays as it is."""
        encoding, k, val = self.run.encoding, len(query["strong"]), self.run.scans["val"].cases
        total = len(self.run.scans["labelled"].cases) + len(val) + len(self.labels) + k
        wanted = min(max(0, total // 5 - len(val)), k // 2)
        drawn = [self.pool.cases[name] for name in self.reserve if name not in val][:wanted]
        queries = [self.pool.cases[name] for name in query["strong"][: k - len(drawn)]]
        rows = []
        for case in _mixed(queries, drawn):
            assert case.image
            grid = formats.measure(case.image).arranged(encoding.axes)
            depth, *sides = grid.shape
            size = [max(1, side * (768 if depth == 1 else 256) // max(sides)) for side in sides]
            seen = 0, self.pool.of([case.name]), self.pool.windows[case.name]
            shapes = ((*seen, shape) for shape in (grid.shape, (depth, *size)))
            mask, small = (encoding.tidy(mask) for _, mask in segment(net, encoding, shapes))
            draft = queue / "drafts" / formats.mask_name(case.name, case.image)
            overlay = queue / "overlays" / f"{case.name}.png"
            encoding.legend.write(grid.turn_back(mask), case.image, draft)
            plots.overlay(overlay, encoding.read(case.image, grid, size), small)
            score = query.get("scores", {}).get(case.name, {}).get("mean_dsc")
            paths = {"draft": str(draft), "overlay": str(overlay), "mean_dsc": score}
            rows.append(_row(queue, case, case in drawn) | paths)
        _write(queue, rows, self.pool.cases.values())

    def _true_dice(self, name: str, mask: np.ndarray) -> None:
        return None

    def _score(self, t: int, net: nn.Module) -> dict[str, float]:
        """Each round's model is kept, to be scored again when validation has grown."""
        stored.save_model(net, self.run.encoding, self._model_of(t), self.run.ledger.seen)
        return super()._score(t, net)

    def _model_of(self, t: int) -> Path:
        return self.run.out / "rounds" / f"{t}.pt"

    def record(
        self, t: int, net: nn.Module, query: dict[str, Any], masks: dict[str, Tensor]
    ) -> None:
        """Dice by round would mislead if each round had other cases, so all get today's."""
        super().record(t, net, query, masks)
        if t == self.last:
            val = self.run.ledger.new(self.run.scans["val"])
            for row in (row for row in self.rounds if self._model_of(row["round"]).exists()):
                model = stored.load_model(self._model_of(row["round"]), self.run.device)[0]
                self.scored[row["round"]] = evaluate(model, val, self.run.encoding, full=False)
                row["val_dice"] = average(self.scored[row["round"]]).get("dice")
            files.write_csv(self.run.out / "rounds.csv", self.rounds, may_wait=True)

    def gain(self) -> dict[str, Any] | None:
        """What the last third or more of the masks gained, case by case on today's validation."""
        now = self.rounds[-1]
        earlier = [row for row in self.rounds if 3 * row["labelled"] <= 2 * now["labelled"]]
        if not (earlier and earlier[-1]["round"] in self.scored):
            return None
        dice: list[dict[str, list[float]]] = [defaultdict(list), defaultdict(list)]
        for by_case, one in zip(dice, (earlier[-1], now), strict=True):
            for row in self.scored[one["round"]]:
                by_case[row["case"]].append(row["dice"])
        names = {*dice[0], *dice[1]}  # an empty mask that is predicted so has no row
        gains = [np.mean(dice[1][n] or 100) - np.mean(dice[0][n] or 100) for n in sorted(names)]
        if len(gains) < 2:
            return None
        n, mean = len(gains), np.mean(gains)
        margin = stdtrit(n - 1, 0.95) * np.std(gains, ddof=1) / math.sqrt(n)  # Student's t
        found = {"dice": float(mean), "low": float(mean - margin), "high": float(mean + margin)}
        return found | {"cases": len(gains), "since": earlier[-1]["labelled"]}

    def finish(self, net: nn.Module, **extra: Any) -> None:
        super().finish(net, gain=(gain := self.gain()), **extra)
        if gain:
            print(
                f"\nFrom {gain['since']} labels to {self.slices()}, Dice changed by "
                f"{gain['dice']:+.1f} on {gain['cases']} validation cases (90% interval "
                f"{gain['low']:+.1f} to {gain['high']:+.1f}).\n{verdict(gain)}"
            )
        masks = Path(self.run.cfg.data) / "masks"
        if self.waiting:
            print(
                f"\nYour turn. {self.waiting / 'queue.csv'} ranks the cases that need a mask.\n"
                f"  1. Look at each in {self.waiting / 'overlays'}.\n"
                f"  2. Correct its model-labelled draft from {self.waiting / 'drafts'}.\n"
                f"  3. Save it, under the same name, in {masks}. If it needed no change, also name "
                f"it in {masks.with_name('accepted.list')}.\n"
                "Then run the same command again. You need not do them all."
            )
        elif self.unlabelled():
            print(f"\nThat was the last round. For another queue, add --rounds {len(self.rounds)}.")


def verdict(gain: dict[str, Any]) -> str:
    if gain["high"] < WORTH and gain["cases"] >= 10:
        return f"More labels have stopped paying: these gained less than {WORTH} points."
    if gain["low"] > 0:
        return "Labels still pay."
    return "That is too uncertain to say whether labels still pay."
