"""A run: its data on the device, its folder, and loops that validate, log and resume."""

import copy
import functools
import statistics
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

import filelock
import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

import data
from data import Batches
from metrics import IGNORE
from support import files, fit, folder, identity, report, scans, stored
from support.compiling import compiling
from support.device import choose_device, has_bfloat16, keep_freed_memory, place, restore
from support.files import InputError, note
from support.flags import Finished, Settings
from support.ledger import Ledger
from support.scoring import average, evaluate, segment, validate
from support.weights import Start

HELD = ("val", "test")


@contextmanager
def start(script: str, cfg: Settings, divide: identity.Divide) -> Iterator["Run"]:
    """Begin the run that `cfg` describes, or reopen it. `script` is the method's file."""
    with ExitStack() as locks:
        yield Run(Path(script), cfg, divide, locks)


class Run:
    """A method is a plain script of `steps` loops and `once` calls.

    To resume, it simply runs again: finished loops take no steps, and `once` returns what it
    returned before.
    """

    def __init__(
        self, script: Path, cfg: Settings, divide: identity.Divide, locks: ExitStack
    ) -> None:
        self.cfg, self.started, self.growing = cfg, time.monotonic(), identity.is_campaign(cfg)
        self.device = choose_device(cfg.device)  # a wrong one is refused before any file is read
        cases, asked = data.find(cfg), cfg.device
        self.out, config, splits = identity.locate(script, cfg, cases, divide)
        if cfg.device != asked:  # a stored run has its own
            self.device = choose_device(cfg.device)
        automatic = cfg.precision == "auto" and has_bfloat16(self.device)
        self.bfloat16 = automatic or cfg.precision == "bfloat16"
        self.state: dict[str, Any] = {
            "seconds": 0.0,
            "done": [],  # the finished stages
            "weights": None,  # what the last of them ended with
            "stage": None,  # the stage under way
            "once": {},
            "timings": {},  # of each stage and each `once`, in seconds
            "log": [],
            "step_seconds": [],
            "taken": 0,  # the steps of the finished stages
            "inherited": [],  # checksums of the images that the model of --init was trained on
            "released": None,  # the last weights that had seen no mask of "val" or "test"
        }
        if begun := (self.out / "config.json").exists():
            self._reopen(locks)
        if self.growing:
            splits = identity.with_pool(splits, cases, cfg, config, self.state["once"])
        if config.get("format", 3) < 3 and splits.get("unlabelled") == []:  # the others stood in
            splits["unlabelled"] = [case.hidden() for case in splits["labelled"]]
        self.start = None if self.state["weights"] or self.state["stage"] else Start(cfg)
        if self.start:
            self.state["inherited"] = sorted(self.start.seen)
        # Both scripts find their classes in all of a folder's masks, whichever of them they use.
        used = {case.name for members in splits.values() for case in members if case.labelled}
        own = cfg.data not in data.NAMED and "encoding" not in self.state
        unused = [case for case in cases if own and case.labelled and case.name not in used]
        encoding = stored.encoding_of(self.state["encoding"]) if "encoding" in self.state else None
        self.loaded, self.encoding = scans.load(cfg, splits, self.device, encoding, unused)
        unlabelled = splits.get("unlabelled") if vars(cfg).get("method") != "supervised" else None
        self.semi_supervised = bool(unlabelled)
        if "steps" in cfg.unsettled:
            vars(cfg)["steps"] = fit.steps(cfg, self.semi_supervised)
        if not begun:
            self._lock(locks)
            if (self.out / "config.json").exists():
                raise InputError(f"another process has just begun a run in {self.out}.")
            stored.save(config | {"settings": identity.settings_of(cfg)}, self.out / "config.json")
        self.channels, self.classes = self.encoding.channels, len(self.encoding.legend.values)
        # In a user's folder, two classes may be the left and the right of one organ.
        sided = cfg.data not in data.NAMED and self.classes > 2
        self.flips = cfg.flips if cfg.flips != "auto" else "none" if sided else "all"
        self.encoding.views = self.flips if cfg.views else "none"
        self.encoding.one_region = cfg.one_region
        self.state["encoding"] = asdict(self.encoding)
        self.earlier_seconds, self.saved_at = self.state["seconds"], time.monotonic()
        self.planned, self.unsaved, self.warned = 0, 0, False
        self.scans, self.size = self.loaded, cfg.crop or cfg.size  # as `steps` has them now
        spare = set()
        if vars(cfg).get("hold_out", 1) < 1:
            spare = folder.set_aside_by_us(cases, data.root_of(cfg), splits)
        self.config, self.ledger = config, Ledger(self.state, config, spare)
        self.ledger.saw([*splits["labelled"], *(unlabelled or ())])
        report.describe(self)
        keep_freed_memory()
        self._seed("start")

    def _lock(self, locks: ExitStack) -> None:
        self.out.mkdir(parents=True, exist_ok=True)
        try:
            locks.enter_context(filelock.FileLock(self.out / ".lock", timeout=0))
        except filelock.Timeout:
            raise InputError(
                f"another process is running in {self.out}. Give a new --out."
            ) from None

    def _reopen(self, locks: ExitStack) -> None:
        results, checkpoint = self.out / "results.json", self.out / "checkpoint.pt"
        lost = checkpoint.exists() and not (self.out / "model.pt").exists()
        if results.exists() and not lost and not (self.growing and checkpoint.exists()):
            if (scores := stored.load(results))["finished"]:
                print("This run is finished. To train again, give a new --out or --seed.")
                report.scores(scores, self.out)
                raise Finished
        self._lock(locks)
        if checkpoint.exists():
            self.state |= stored.load_checkpoint(checkpoint, vars(self.cfg))
            print(f"Resuming {self.out}")

    # What a method calls ---------------------------------------------------------------------

    def place[Net: nn.Module](self, net: Net) -> Net:
        """Make a network ready to train on this run's device."""
        return place(net, self.device, self.bfloat16)

    def initialise(self, net: nn.Module) -> None:
        """Give it the weights of --init or --encoder, unless training has begun."""
        if self.start:
            self.start.apply(net)

    @functools.cached_property
    def labelled(self) -> Batches:
        scans = self.trained_on()
        return self.batches(scans.images, scans.labels.values())

    @functools.cached_property
    def unlabelled(self) -> Batches:
        images = self.scans["unlabelled"].images
        if vars(self.cfg).get("second_view"):  # the teacher's view is then only flipped
            return Batches(images, None, self.flips)
        return self.batches(images, None)

    def trained_on(self) -> scans.Scans:
        """The split "labelled" and, after --hold-out, the spare cases."""
        joining = (self.ledger.released(self.scans[split]) for split in HELD)
        first = self.scans["labelled"]
        return scans.joined([first, *joining]) if self.state["released"] else first

    def batches(self, images: Tensor, labels: Iterable[Tensor] | None) -> Batches:
        """These slices, with this run's augmentation."""
        joined = None if labels is None else torch.cat([*labels])
        odds = None
        if joined is not None and (least := self.cfg.foreground):
            marked = ((joined > 0) & (joined != IGNORE)).flatten(1).any(dim=1)
            if 0 < (share := float(marked.float().mean())) < least:
                odds = torch.where(marked, least / share, (1 - least) / (1 - share))
        return Batches(images, joined, self.flips, self.cfg.rotate, self.cfg.zoom, odds)

    def once[T](self, key: str, compute: Callable[..., T], *arguments: Any) -> T:
        """`compute(*arguments)`, or what that gave before the run was interrupted."""
        if key not in self.state["once"]:
            self._seed(key)
            began = time.perf_counter()
            self.state["once"][key] = compute(*arguments)
            self.state["timings"][key] = time.perf_counter() - began
            self.save()
        return self.state["once"][key]  # type: ignore[no-any-return]

    def recall(self, key: str) -> Any:
        """What `once` stored under this key, if anything."""
        return self.state["once"].get(key)

    def steps(
        self,
        stage: str,
        count: int,
        net: nn.Module,
        save: Sequence[nn.Module | torch.optim.Optimizer],
        every: int = 0,
        merit: Callable[[], float] | Literal["dice"] | None = "dice",
        patience: int = 0,
        scale: Callable[[int], float] = lambda t: 1,
    ) -> Iterator[int]:
        """Yield 0 ... count - 1, with a progress bar, validation, log and checkpoints.

        `save` is all that the loop changes. `net` is validated after `every` steps, and ends with
        the weights of highest `merit` or, with None, the last. The loop ends early after `patience`
        validations with no gain. At step t, the images' sides are `scale(t)` of --size.
        """
        self._scale(scale(count))
        if stage in self.state["done"]:
            net.load_state_dict(self.state["weights"])
            return
        every = every or min(200, max(10, count // 10))  # BCP validates every 200 steps
        if self.cfg.crop:  # a large volume has thousands of windows
            every = max(every, len(self.scans["val"].images) // 2)
        if self.state["stage"]:
            for part, state in zip(save, self.state["stage"]["parts"], strict=True):
                restore(part, state)
            self._restore_random(self.state["stage"]["random"])
        else:
            self._seed(stage)
            fresh = {"step": 0, "sums": {}, "summed": 0, "merits": [], "best": None, "seconds": []}
            self.state["stage"] = fresh
        now = self.state["stage"]
        now["sums"] = {name: total.to(self.device) for name, total in now["sums"].items()}
        with tqdm(None, stage, count, initial=now["step"], unit="step", mininterval=0.5) as bar:
            while now["step"] < count and not 0 < patience <= since_best(now["merits"]):
                self._scale(scale(now["step"]))
                self._release_when_due(stage, net)
                began = time.perf_counter()
                with compiling(self.cfg.compile):
                    yield now["step"]
                now["seconds"].append(time.perf_counter() - began)
                now["step"], now["summed"] = now["step"] + 1, now["summed"] + 1
                self.unsaved += 1
                bar.update()
                self._warn_if_long(now["seconds"])
                check = now["step"] % every == 0 or now["step"] == count
                due = self.unsaved >= self.planned // 10 or time.monotonic() - self.saved_at > 60
                if check or due or self.device.type == "cpu":  # a GPU would have to wait for it
                    self._stop_unless_finite(now["sums"].values(), stage)
                if check or due:
                    self._stop_unless_finite(net.state_dict().values(), stage)
                if check:
                    dice = self._validate(stage, net, merit)
                    bar.set_postfix_str("" if dice is None else f"val Dice {dice:.1f}", False)
                if due:
                    now["parts"] = [part.state_dict() for part in save]
                    now["random"] = self._random_state()
                    self.save()
        if now["best"]:
            net.load_state_dict(now["best"])
        if now["step"]:
            step = self.state["log"][-1 - since_best(now["merits"])]["step"]
            self.state["scored"] = {"stage": stage, "step": step}
        self.state |= {"stage": None, "weights": stored.weights_of(net)}
        self.state["step_seconds"] = now["seconds"] or self.state["step_seconds"]
        self.state["timings"][stage] = sum(now["seconds"])
        self.state["taken"] += now["step"]
        self.state["done"].append(stage)
        self.save()

    @property
    def merits(self) -> list[float]:
        """The current stage's validation results so far."""
        return list(self.state["stage"]["merits"])

    def log(self, **values: Tensor) -> None:
        """Add to the next row of log.csv, which has their means. The sums stay on the device."""
        sums = self.state["stage"]["sums"]
        for name, value in values.items():
            sums[name] = sums.get(name, 0) + value.detach()

    def shares(self, labels: Tensor) -> Tensor:
        """The share of the pixels that each class has, counting every fourth pixel."""
        each = torch.arange(self.classes, device=self.device, dtype=torch.uint8)[:, None]
        return (labels[:, ::2, ::2].flatten() == each).float().mean(dim=1)

    def dice(self, net: nn.Module) -> dict[str, float]:
        """The mean Dice of "val" and "test" at their own resolution, for the report alone."""
        net, unseen = self.for_scoring(net), self.ledger.unseen
        rows = {s: evaluate(net, unseen(self.scans[s]), self.encoding, False) for s in HELD}
        return {split: average(rows[split])["dice"] for split in rows if rows[split]}

    def for_scoring[Net: nn.Module](self, net: Net) -> Net:
        """A float32 copy, so that --predict gives the very masks that were scored."""
        return place(copy.deepcopy(net), self.device, bfloat16=False).eval()

    def examples(self, net: nn.Module) -> list[tuple[str, Tensor, Tensor, np.ndarray]]:
        """For a figure: name, image, truth and prediction of some cases' middle slices."""
        split = "test" if self.loaded["test"].cases else "val"
        shown, found = self.loaded[split], []
        net = self._judged(net, split)
        for name in list(shown.cases)[:: max(1, len(shown.cases) // 6)][:6]:
            images, labels = shown.whole(name)
            case = name, shown.of([name]), shown.windows[name], labels.shape
            ((_, mask),), z = segment(net, self.encoding, [case]), len(labels) // 2
            found.append((name, images[z], labels[z], self.encoding.tidy(mask)[z]))
        return found

    def finish(self, net: nn.Module, labelled: int, finished: bool = True, **extra: Any) -> None:
        """Score the model, and write model.pt, cases.csv and, last of all, results.json."""
        results: dict[str, Any] = {"finished": finished, "labelled": labelled, **extra}
        results["scored"], table = self.state.get("scored"), []
        if early := [split for split in HELD if self.ledger.released(self.loaded[split]).cases]:
            before = self._judged(net, early[0])
            stored.save_model(before, self.encoding, self.out / "scored.pt", self.ledger.seen)
            results["model"], results["by_scored_pt"] = results["scored"], early
            results["scored"] = {key: self.state["released"][key] for key in ("stage", "step")}
            self.ledger.saw(self.trained_on().cases.values())
        stored.save_model(net, self.encoding, self.out / "model.pt", self.ledger.seen)
        for split in HELD:
            cases = self.ledger.new(self.loaded[split])
            rows = evaluate(self._judged(net, split), cases, self.encoding, True)
            results[split] = average(rows) or None
            table += [{"split": split, **row} for row in rows]
        files.write_csv(self.out / "cases.csv", table)
        results["seconds"] = self._seconds()
        results["seconds_per_step"] = statistics.median(self.state["step_seconds"] or [0.0])
        cuda = self.device.type == "cuda"
        results["device"] = torch.cuda.get_device_name() if cuda else self.device.type
        results["threads"], results["torch"] = torch.get_num_threads(), str(torch.__version__)
        results["precision"] = "bfloat16" if self.bfloat16 else "float32"
        stored.save(results, self.out / "results.json")
        report.scores(results, self.out)

    def save(self) -> None:
        self.state["seconds"] = self._seconds()
        stored.save(self.state, self.out / "checkpoint.pt")
        files.write_csv(self.out / "log.csv", self.state["log"], may_wait=True)
        self.saved_at, self.unsaved = time.monotonic(), 0

    def _judged[Net: nn.Module](self, net: Net, split: str) -> Net:
        """The network as it was before it saw that split."""
        net = self.for_scoring(net)
        if self.ledger.released(self.loaded[split]).cases:
            net.load_state_dict(self.state["released"]["weights"])
        return net

    # Inside `steps` --------------------------------------------------------------------------

    def _release_when_due(self, stage: str, net: nn.Module) -> None:
        now, share = self.state["stage"], vars(self.cfg).get("hold_out", 1)
        due = self.state["taken"] + now["step"] >= share * self.planned
        if due and self.ledger.spare and not self.state["released"]:
            self.ledger.release(net, stage, now["step"])
            now |= {"merits": [], "best": None}
            vars(self).pop("labelled", None)

    def _scale(self, scale: float) -> None:
        """Train and score on images whose sides are this share of --size."""
        full = self.cfg.crop or self.cfg.size
        if (size := data.scaled(full, scale)) != self.size:
            self.size, self.scans = size, self.loaded
            if size != full:
                self.scans = {split: one.resized(size) for split, one in self.loaded.items()}
            for batches in "labelled", "unlabelled":
                vars(self).pop(batches, None)

    def _seconds(self) -> float:
        return float(self.earlier_seconds + time.monotonic() - self.started)

    def _seed(self, key: str) -> None:
        """Each stage has its own stream, so skipping a finished one changes nothing."""
        torch.manual_seed(zlib.crc32(f"{self.cfg.seed} {key}".encode()))

    def _random_state(self) -> dict[str, Tensor]:
        kinds = {"cpu", self.device.type}
        return {k: (torch if k == "cpu" else getattr(torch, k)).get_rng_state() for k in kinds}

    def _restore_random(self, states: dict[str, Tensor]) -> None:
        for kind in states.keys() & {"cpu", self.device.type}:
            (torch if kind == "cpu" else getattr(torch, kind)).set_rng_state(states[kind])

    def _stop_unless_finite(self, tensors: Iterable[Tensor], stage: str) -> None:
        if not torch.stack([tensor.sum() for tensor in tensors]).isfinite().all():
            raise InputError(
                f"the loss or the weights are not finite at step {self.state['stage']['step']} of "
                f"{stage}. The last good checkpoint is kept. Try a lower --lr, with a new --out."
            )

    def _validate(
        self, stage: str, net: nn.Module, merit: Callable[[], float] | str | None
    ) -> float | None:
        now = self.state["stage"]
        row = {"stage": stage, "step": now["step"], "seconds": self._seconds()}
        for name, total in now["sums"].items():
            mean = (total / now["summed"]).tolist()
            row |= {f"{name}_{c}": x for c, x in enumerate(mean)} if total.ndim else {name: mean}
        val = self.ledger.unseen(self.scans["val"])
        scores = validate(net.eval(), val, self.encoding)
        self.state["log"].append(row | scores)
        now["sums"], now["summed"] = {}, 0
        if now.get("size") != self.size:  # the best weights at another size would not suit this one
            now |= {"size": self.size, "merits": []}
        if merit and any(map(scans.has_foreground, val.labels.values())):
            now["merits"].append(merit() if callable(merit) else scores["val_dice"])
            if since_best(now["merits"]) == 0:
                now["best"] = stored.weights_of(net)
        net.train()
        return scores["val_dice"]  # type: ignore[no-any-return]

    def _warn_if_long(self, seconds: list[float]) -> None:
        if not self.warned and len(seconds) >= 3 and self.device.type != "cuda":
            hours, self.warned = min(seconds) * self.planned / 3600, True
            if hours > 1 and not self.state["done"]:
                advice = "" if self.cfg.preset == "fast" else " --preset fast is made for a laptop."
                note(f"this run will take {hours:.1f} hours or more on this machine.{advice}")


def since_best(merits: Sequence[float]) -> int:
    """How many validations have passed since the best one."""
    return len(merits) - 1 - int(np.argmax(merits)) if merits else 0
