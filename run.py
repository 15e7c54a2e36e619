"""What any run needs and no paper describes: flags, run folder, evaluation, prediction."""

import argparse
import copy
import dataclasses
import functools
import hashlib
import inspect
import itertools
import json
import math
import multiprocessing
import os
import re
import signal
import statistics
import sys
import threading
import time
import types
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn, TypeVar, Union, get_args, get_origin

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

import data
import files
import metrics
import unet
from data import Encoding, Scans, Splits
from files import Case, InputError, Legend, note
from support.compiling import compiling
from support.device import (
    choose_device,
    has_bfloat16,
    inference_batch,
    keep_freed_memory,
    place,
    restore,
)

FORMAT = 1  # of the run folder: config.json, checkpoint.pt and model.pt each carry it
T = TypeVar("T")
Net = TypeVar("Net", bound=nn.Module)
Model = unet.UNet | unet.Committee

# Flags -------------------------------------------------------------------------------------------

Count = Annotated[int, 0, math.inf]  # a type, then the least and the most that its flag accepts
Positive = Annotated[int, 1, math.inf]
Weight = Annotated[float, 0, math.inf]
Share = Annotated[float, 0, 1]


@dataclass
class Settings:
    """The flags that both methods share. A field's comment is its line in --help."""

    data: str = "synthetic"  # synthetic, acdc, isic, isic2017, isic2018, rsna, or your own folder
    root: str | None = None  # where a named data set lies (unset: datasets/NAME)
    download: bool = False  # fetch a named data set from its official address into --root
    preset: Literal["demo", "fast", "paper"] = "paper"  # demo: a minute; fast: for a laptop
    out: str | None = None  # the run folder (unset: under runs/, named after settings and data)
    predict: str | None = None  # segment this file or folder with the model in --out
    seed: Count = 0  # of the weights, batches and augmentation
    split_seed: Count = 0  # of the splits, where the data set has no standard ones
    device: str = "auto"  # cpu, cuda, cuda:N or mps
    precision: Literal["auto", "float32", "bfloat16"] = "auto"  # of training; scoring is float32
    compile: bool = False  # fuse the training step with torch.compile: for a long run on a GPU
    size: tuple[int, int] = (256, 256)  # the network's input: N, or H W; multiples of 16
    grey: bool = False  # turn colour images grey
    norm: Literal["min-max", "z-score"] = "min-max"  # of each case's intensities
    flips: Literal["auto", "all", "horizontal", "none"] = "auto"  # all: quarter turns too (BCP)
    rotate: Weight = 20.0  # the largest random rotation, in degrees (BCP)
    zoom: Share = 0.0  # strength of random scaling and shifts (ours)
    jitter: Share = 0.0  # strength of random gamma, contrast and noise (ours)
    views: bool = False  # a final prediction is the mean over the flips seen in training (ours)
    one_region: bool = False  # a case's mask keeps only its largest connected region (ours)


Config = TypeVar("Config", bound=Settings)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def _argument(kind: Any) -> dict[str, Any]:
    """How argparse should read a field of this type."""
    if get_origin(kind) in (Union, types.UnionType):
        kind = get_args(kind)[0]
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if get_origin(kind) is Literal:
        return {"choices": get_args(kind)}
    if get_origin(kind) is tuple:
        return {"nargs": "+", "metavar": "N"}
    if get_origin(kind) is not Annotated:
        return {"metavar": "TEXT"}
    base, least, most = get_args(kind)

    def number(text: str) -> Any:
        try:
            if least <= base(text) <= min(most, 2**62):
                return base(text)
        except ValueError:
            pass
        limits = f"from {least} to {most}" if most < math.inf else f"of {least} or more"
        raise argparse.ArgumentTypeError(
            f"expected a {'whole ' * (base is int)}number {limits}, not '{text}'"
        )

    return {"type": number, "metavar": "N" if base is int else "X"}


def _size(words: Sequence[str]) -> tuple[int, int]:
    sides = [int(s) if s.isdecimal() else 0 for s in re.split("[x, ]+", " ".join(words))]
    if len(sides) > 2 or not all(32 <= side <= 2048 and side % 16 == 0 for side in sides):
        raise InputError("--size takes one or two multiples of 16 from 32 to 2048, as in 192 240.")
    return sides[0], sides[-1]


def parse(
    kind: type[Config],
    preset: Callable[[Config], dict[str, Any]],
    isic: str,
    argv: Sequence[str] | None,
    usual_data: str = "isic",
) -> Config:
    """The dataclass's defaults, then the preset's values, then the flags.

    `isic` is what --data isic stands for, and --help shows the defaults on `usual_data`.
    """
    source = inspect.getsource(Settings) + inspect.getsource(kind)
    comments = dict(re.findall(r"^    (\w+): .*?  # (.*)$", source, re.MULTILINE))

    def build(given: dict[str, Any]) -> Config:
        name = given.get("data", "synthetic")
        usual = "demo" if name == "synthetic" else "paper" if name in data.NAMED else "fast"
        given = {"preset": usual, **given, "data": isic if name == "isic" else name}
        return kind(**preset(kind(**given)) | given)

    epilog = f"In square brackets: the defaults, with --data {usual_data}."
    parser = _Parser(description=kind.__doc__, epilog=epilog, argument_default=argparse.SUPPRESS)
    examples = {p: build({"preset": p, "data": usual_data}) for p in ("paper", "fast", "demo")}
    for field in dataclasses.fields(kind):
        values = {name: getattr(cfg, field.name) for name, cfg in examples.items()}
        shown = ", ".join(f"{name} {value}" for name, value in values.items())
        if field.name == "preset":
            shown = "demo for synthetic data, paper for a named set, fast for a folder"
        elif field.name == "data" or len(set(values.values())) == 1:
            shown = str(field.default if field.name == "data" else values["paper"])
        text = f"{comments.get(field.name, '')} [{shown.replace('None', 'unset')}]"
        parser.add_argument(flag(field.name), help=text.replace("%", "%%"), **_argument(field.type))
    given = vars(parser.parse_args(argv))
    if "size" in given:
        given["size"] = _size(given["size"])
    return build(given)


class _Finished(Exception):
    """The run was complete already, and has been reported."""


@contextmanager
def short_errors() -> Iterator[None]:
    """Around a script's `main`: what the user can mend ends in one message, not a traceback."""
    try:
        yield
    except _Finished:
        return
    except (InputError, OSError) as error:
        sys.exit(f"Error: {error}")
    except (MemoryError, torch.OutOfMemoryError):
        sys.exit("Error: out of memory. Lower --size or --batch.")
    except KeyboardInterrupt:
        print("\nInterrupted. The same command resumes from the last checkpoint.", file=sys.stderr)
        sys.exit(130)


def find(cfg: Settings, isic_test_share: float) -> Splits:
    """The cases that --data names, downloaded first if --download asks."""
    named = cfg.data in data.NAMED
    root = Path((cfg.root or f"datasets/{cfg.data}") if named else cfg.data).expanduser()
    if cfg.root and (cfg.data == "synthetic" or not named):
        raise InputError("--root goes with a named data set. For your own, use --data FOLDER.")
    if cfg.download and cfg.data not in data.ARCHIVES:
        raise InputError(f"--download works for --data {', '.join(sorted(data.ARCHIVES))}.")
    if cfg.download:
        with suppress(data.Missing):
            return data.find(cfg.data, root, cfg.split_seed, isic_test_share)
        files.download(data.ARCHIVES[cfg.data], root)
    return data.find(cfg.data, root, cfg.split_seed, isic_test_share)


# Processes ---------------------------------------------------------------------------------------


@functools.cache
def _workers() -> ProcessPoolExecutor:
    context = multiprocessing.get_context("spawn")  # forking a process that has threads is unsafe
    return ProcessPoolExecutor(min(data.CORES, 61), context, _start_worker)  # Windows allows 61


def _start_worker() -> None:
    """Leave Ctrl-C to the parent, and end when it ends, even if it is killed."""

    def follow_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(0)

    keep_freed_memory()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=follow_parent, daemon=True).start()


def in_processes(work: Callable[..., T], jobs: Sequence[tuple[Any, ...]]) -> list[T]:
    """`work(*job)` for each job, on every core. Threads would not do: pydensecrf holds the GIL."""
    chunk = max(1, min(8, len(jobs) // (4 * data.CORES)))
    return list(_workers().map(work, *zip(*jobs, strict=True), chunksize=chunk))


# The optimizer of the short recipes --------------------------------------------------------------


class Muon(torch.optim.AdamW):
    """Muon (Jordan et al., 2024) for a network's inner convolutions, and AdamW for the rest.

    Muon steps along the momentum with all its singular values set to about 1, so weak directions
    are learnt as fast as strong ones. PyTorch's own takes no convolutions, and always works in
    bfloat16, which many CPUs only emulate.
    """

    RATE = 6.5  # Muon's learning rate, over AdamW's

    def __init__(self, net: nn.Module, weight_decay: float) -> None:
        super().__init__(net.parameters(), weight_decay=weight_decay, fused=True)
        self.kernels = [
            (weight, torch.bfloat16 if trunk.use_bfloat16 else torch.float32)
            for trunk in net.modules()
            if isinstance(trunk, unet.Trunk)
            for weight in list(trunk.parameters())[1:]  # the first layer's inputs are raw pixels
            if weight.ndim == 4
        ]

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        lr, decay = self.RATE * self.param_groups[0]["lr"], self.defaults["weight_decay"]
        for weight, precision in self.kernels:
            grad, weight.grad = weight.grad, None  # so AdamW passes it over
            assert grad is not None
            if not self.state[weight]:
                self.state[weight] = {"momentum": torch.zeros_like(weight), "step": torch.zeros(())}
            nesterov = grad.lerp_(self.state[weight]["momentum"].lerp_(grad, 0.1), 0.9)
            rows = weight.permute(0, 2, 3, 1)  # channels last, as it lies in memory
            X = nesterov.permute(0, 2, 3, 1).flatten(1).to(precision)
            X = X / (X.norm() + 1e-7)
            for _ in range(4):  # Newton-Schulz: X = a X + (b A + c A^2) X
                A = X @ X.T
                X = X.addmm(A.addmm(A, A, beta=-4.775, alpha=2.0315), X, beta=3.4445)
            rows.mul_(1 - lr * decay).sub_(X.view(rows.shape), alpha=lr)
        super().step()


# Stored files ------------------------------------------------------------------------------------


def _save(content: dict[str, Any], path: Path) -> None:
    with files.atomic(path) as partial, partial.open("wb") as file:
        torch.save({"format": FORMAT, **content}, file)


def _write_json(content: dict[str, Any], path: Path) -> None:
    with files.atomic(path) as partial:
        partial.write_text(json.dumps({"format": FORMAT, **content}, indent=1), encoding="utf-8")


def _load(path: Path) -> dict[str, Any]:
    with files.reading(path):
        if path.suffix == ".json":
            content = json.loads(path.read_bytes())
        else:
            content = torch.load(path, map_location="cpu", weights_only=True)
        if content.get("format") != FORMAT:
            raise InputError(
                f"{path} has format {content.get('format')}, but this version reads {FORMAT}."
            )
    return dict(content)


def _encoding(stored: dict[str, Any]) -> Encoding:
    stored = stored | {"legend": Legend(**stored["legend"])}
    return Encoding(**stored)


def _weights(net: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.to("cpu", copy=True) for name, tensor in net.state_dict().items()}


# Evaluation and prediction -----------------------------------------------------------------------


def each_case(
    compute: Callable[[Tensor], Tensor], scans: Scans, names: Iterable[str]
) -> Iterator[tuple[str, Tensor]]:
    """Each case's name and `compute` of its slices. Small cases share a batch."""
    size, waiting = inference_batch(scans.images), list(names)[::-1]
    while waiting:
        group: list[str] = []
        depths: list[int] = []
        while waiting and sum(depths) < size:
            group.append(waiting.pop())
            depths.append(len(scans.images[scans.rows[group[-1]]]))
        with torch.no_grad():
            output = torch.cat([compute(part) for part in scans.of(group).split(size)])
        yield from zip(group, output.split(depths), strict=True)


def validate(net: nn.Module, scans: Scans, encoding: Encoding) -> dict[str, float]:
    """Mean Dice at the network's own size, which is quick, and each class's predicted share."""
    counts = []
    for name, logits in each_case(net, scans, scans.cases):
        classes = logits.shape[1]
        mask = logits.max(dim=1).indices
        if encoding.one_region:
            mask = torch.from_numpy(encoding.tidy(mask.cpu().numpy())).to(mask.device)
        pairs = mask * classes + scans.labels[name]
        counts.append(pairs.flatten().bincount(minlength=classes**2).view(classes, classes))
    confusion = torch.stack(counts).cpu().double()  # (cases, predicted, true)
    dice = 2 * confusion.diagonal(dim1=1, dim2=2) / (confusion.sum(dim=1) + confusion.sum(dim=2))
    shares = confusion.sum(dim=(0, 2)) / confusion.sum()
    return {
        "val_dice": 100 * dice[:, 1:].nanmean().nan_to_num(1).item(),
        **{f"val_predicted_{c}": share for c, share in enumerate(shares.tolist())},
    }


@torch.no_grad()
def probabilities(net: nn.Module, images: Tensor, encoding: Encoding) -> list[Tensor]:
    """One case's slices, each (C, H, W). Scoring and --predict both come through here."""
    return [
        one
        for part in images.split(inference_batch(images))
        for one in data.over_views(lambda x: net(x).softmax(dim=1), part, encoding.views).cpu()
    ]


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


def to_mask(slices: Iterable[Tensor], shape: Sequence[int], encoding: Encoding) -> np.ndarray:
    """A case's final mask, from its `probabilities`."""
    return encoding.tidy(enlarge(slices, shape))


def score_case(
    pred: np.ndarray, truth: np.ndarray, spacing: Sequence[float] | None, classes: int, full: bool
) -> Iterator[dict[str, Any]]:
    """One row for each foreground class that is in the truth or in the prediction."""
    if len(truth) == 1:  # in 3D, every pixel of a single slice would be surface
        pred, truth, spacing = pred[0], truth[0], spacing and spacing[1:]
    for c in range(1, classes):
        p, t = pred == c, truth == c
        if p.any() or t.any():
            row = {"class": c, "dice": 100 * metrics.dice(p, t)}
            if full:
                row |= {"jaccard": 100 * metrics.jaccard(p, t)}
                row |= {"hd95": metrics.hd95(p, t), "asd": metrics.asd(p, t)}
                if spacing:
                    row["hd95_mm"] = metrics.hd95(p, t, spacing)
                    row["asd_mm"] = metrics.asd(p, t, spacing)
                row["missed"] = int(not p.any())
            yield row


def evaluate(net: nn.Module, scans: Scans, encoding: Encoding, full: bool) -> list[dict[str, Any]]:
    """Scores per case and class at each case's own size, with few full-size masks in memory."""

    def infer(case: Case) -> tuple[Case, list[Tensor], Tensor]:  # only this thread uses the device
        slices = probabilities(net, scans.of([case.name]), encoding)
        return case, slices, scans.labels[case.name].cpu()

    def score(item: tuple[Case, list[Tensor], Tensor]) -> list[dict[str, Any]]:
        case, slices, labels = item
        if case.image and case.mask:
            truth = encoding.legend.classes(files.read_mask(case.mask))
            spacing = files.measure(case.image).spacing
        else:
            truth, spacing = labels.numpy(), None
        mask = to_mask(slices, truth.shape, encoding)
        rows = score_case(mask, truth, spacing, len(encoding.legend.values), full)
        return [{"case": case.name, **row} for row in rows]

    cases = scans.cases.values()
    scored = data.progress(data.in_threads(score, map(infer, cases)), "scoring", len(cases))
    return [row for rows in scored for row in rows]


def average(rows: Sequence[dict[str, Any]]) -> dict[str, float]:
    """The mean of each score over cases and classes, and the count of misses."""
    rows = rows or [{"dice": 100.0, "jaccard": 100.0, "hd95": 0.0, "asd": 0.0, "missed": 0}]
    shared = [key for key in COLUMNS if all(key in row for row in rows)]
    return {
        key: (sum if key == "missed" else statistics.fmean)([row[key] for row in rows])
        for key in shared
    }


COLUMNS = {
    "dice": "Dice %",
    "jaccard": "Jaccard %",
    "hd95": "95HD voxels",
    "asd": "ASD voxels",
    "hd95_mm": "95HD mm",
    "asd_mm": "ASD mm",
    "missed": "classes missed",
}


def report(results: dict[str, Any], out: Path) -> None:
    rows = {split: results[split] for split in ("val", "test") if results[split]}
    if "pretrain" in results:
        scores = (f"{split} {dice:.2f}" for split, dice in results["pretrain"].items())
        print(f"\nDice % after pre-training alone: {', '.join(scores)}")
    if "rounds" in results:
        split, key = ("test", "dice") if "test" in rows else ("val", "val_dice")
        print(f"\nround   labelled images   {split:>4} Dice %")
        for row in results["rounds"]:
            print(f"{row['round']:5}{row['labelled']:18}{row[key]:14.2f}")
    keys = [key for key in COLUMNS if all(key in row for row in rows.values())]
    print("\nsplit" + "".join(f"   {COLUMNS[key]}" for key in keys))
    for split, row in rows.items():
        cells = (f"{row[k]:{len(COLUMNS[k]) + 3}.{0 if k == 'missed' else 2}f}" for k in keys)
        print(f"{split:5}" + "".join(cells))
    if "test" not in rows:
        print("There is no test set, and the validation scores are optimistic.")
    print(f"\n{results['labelled']} labelled 2D images, {results['seconds']:.0f} s. Files: {out}")


def predict(cfg: Settings) -> None:
    """--predict: segment a file or a folder, from model.pt alone."""
    source = Path(cfg.predict or "").expanduser()
    if not cfg.out or not (Path(cfg.out) / "model.pt").is_file():
        raise InputError("--predict needs --out RUN, the folder of a run that holds model.pt.")
    if source.is_dir():
        found = files.scans_in(source / "images" if (source / "images").is_dir() else source)
        masks = {name for name in found if files.owner(name) in found and files.owner(name) != name}
        paths = [path for name, path in found.items() if name not in masks]
    else:
        paths = [source] if source.is_file() and files.extension(source) in files.FORMATS else []
    if not paths:
        raise InputError(f"No scans at {source}. These are read: {' '.join(files.FORMATS)}.")
    folder = Path(cfg.out) / "predictions"
    if any(folder.resolve() in path.resolve().parents for path in paths):
        raise InputError(f"The masks go to {folder}, so the scans must lie elsewhere.")
    shapes = {path: files.measure(path).shape for path in paths}
    device = choose_device(cfg.device)
    net, encoding = load_model(Path(cfg.out) / "model.pt", device)

    def read(path: Path) -> tuple[Path, Tensor]:
        return path, encoding.tensor(files.read_image(path, encoding.size))

    def write(item: tuple[Path, list[Tensor]]) -> Path:
        path, slices = item
        mask = to_mask(slices, shapes[path], encoding)
        return files.write_mask(mask, encoding.legend, path, folder)

    scans = data.in_threads(read, paths)
    predicted = ((path, probabilities(net, images.to(device), encoding)) for path, images in scans)
    written = list(data.progress(data.in_threads(write, predicted), "predicting", len(paths)))
    print(f"Wrote {len(written)} mask(s) to {folder}")


def save_model(net: Model, encoding: Encoding, path: Path) -> None:
    network = {"network": type(net).__name__, "arguments": net.arguments}
    _save(network | {"weights": _weights(net), "encoding": asdict(encoding)}, path)


def load_model(path: Path, device: torch.device) -> tuple[Model, Encoding]:
    stored = _load(path)
    kinds: dict[str, Callable[..., Model]] = {"UNet": unet.UNet, "Committee": unet.Committee}
    net = kinds[stored["network"]](**stored["arguments"])
    net.load_state_dict(stored["weights"])
    return place(net, device, bfloat16=False).eval(), _encoding(stored["encoding"])


# The run folder ----------------------------------------------------------------------------------


class Run:
    """A run's data, device and folder.

    A method is a plain script of `steps` loops and `once` calls. To resume, it simply runs again:
    finished loops take no steps, and `once` returns what it returned before.
    """

    def __init__(self, name: str, cfg: Settings, splits: Splits, growing: bool = False) -> None:
        """`growing`: a person adds masks between calls, so the first call's splits stay fixed."""
        self.cfg, self.started = cfg, time.monotonic()
        self.device = choose_device(cfg.device)
        automatic = cfg.precision == "auto" and has_bfloat16(self.device)
        self.bfloat16 = automatic or cfg.precision == "bfloat16"
        config = self._choose_folder(name, splits, growing)
        self.state: dict[str, Any] = {
            "seconds": 0.0,
            "done": [],  # the finished stages
            "weights": None,  # what the last of them ended with
            "stage": None,  # the stage under way
            "once": {},
            "timings": {},  # of each stage and each `once`, in seconds
            "log": [],
            "step_seconds": [],
        }
        if (self.out / "config.json").exists():
            splits = self._reopen(config, splits, growing)
        stored = _encoding(self.state["encoding"]) if "encoding" in self.state else None
        self.scans, self.encoding = data.load(
            splits, cfg.size, cfg.norm, cfg.grey, self.device, stored
        )
        self.channels, self.classes = self.encoding.channels, len(self.encoding.legend.values)
        # In a user's folder, two classes may be the left and the right of one organ.
        sided = cfg.data not in data.NAMED and self.classes > 2
        self.flips = cfg.flips if cfg.flips != "auto" else "none" if sided else "all"
        self.encoding.views = self.flips if cfg.views else "none"
        self.encoding.one_region = cfg.one_region
        self.state["encoding"] = asdict(self.encoding)
        if not (self.out / "config.json").exists():
            _write_json(config, self.out / "config.json")
        self.earlier_seconds, self.saved_at = self.state["seconds"], time.monotonic()
        self.planned, self.cost, self.unsaved = 0, 0.0, 0
        self._describe()
        if "unlabelled" in self.scans and not self.scans["unlabelled"].cases:
            note("every training case has a label, so they serve as the unlabelled ones too.")
        self.loaded, self.size = self.scans, cfg.size
        self.train_on({})
        keep_freed_memory()
        self._seed("start")

    def _choose_folder(self, name: str, splits: Splits, growing: bool) -> dict[str, Any]:
        """Set `out`, and return all that makes this run what it is."""
        cfg = self.cfg
        places = ("root", "download", "out", "predict")
        settings = {k: v for k, v in asdict(cfg).items() if k not in places}
        folder = None if cfg.data in data.NAMED else Path(cfg.data).expanduser().resolve()
        settings["data"] = "folder" if folder else cfg.data

        def checksums(case: Case) -> str:
            return f"{files.checksum(case.image)} {'' if growing else files.checksum(case.mask)}"

        cases = {}
        for split, members in splits.items():
            sums = data.progress(data.in_threads(checksums, members), "checking", len(members))
            cases[split] = dict(zip((case.name for case in members), sums, strict=True))
        config = {"script": name, "settings": settings, "cases": cases}
        identity = json.dumps([settings, os.path.relpath(folder or ".") if growing else cases])
        variant = settings.get("method") or settings.get("strategy")
        words = [name, variant, re.sub(r"\W", "_", folder.name) if folder else cfg.data, cfg.preset]
        label = "-".join(dict.fromkeys(map(str, words)))
        digest = hashlib.sha256(identity.encode()).hexdigest()[:8]
        self.out = Path(cfg.out or f"runs/{label}-{digest}").expanduser()
        if folder and self.out.resolve().is_relative_to(folder):
            raise InputError(f"Nothing is written into {folder}. Give an --out outside it.")
        ours = (".pt", ".csv", ".json", ".png")
        at_risk = [path for path in self.out.glob("[!.]*") if path.suffix in ours]
        if at_risk and not (self.out / "config.json").exists():
            raise InputError(f"{self.out} holds other files. Give a new or empty folder as --out.")
        return dict(json.loads(json.dumps(config)))

    def _reopen(self, config: dict[str, Any], splits: Splits, growing: bool) -> Splits:
        old = _load(self.out / "config.json")
        changes = [
            f"{flag(key)} was {old['settings'].get(key)} and is now {value}"
            for key, value in config["settings"].items()
            if old["settings"].get(key) != value
        ]
        if old["script"] != config["script"]:
            changes = [f"it was made by {old['script']}"]
        before, now = (
            {
                name: (None if growing else split, sums)
                for split, cases in source["cases"].items()
                for name, sums in cases.items()
            }
            for source in (old, config)
        )
        # While a person labels, the pool may gain and lose images.
        names = sorted(before.keys() - old["cases"]["pool"].keys() if growing else before | now)
        if not changes and (moved := [n for n in names if before.get(n) != now.get(n)]):
            changes = [f"{len(moved)} case(s) were added, removed or changed, such as '{moved[0]}'"]
        if changes:
            raise InputError(
                f"{self.out} holds another run: {'; '.join(changes)}. Give a new --out."
            )
        if (self.out / "results.json").exists():
            if (results := _load(self.out / "results.json"))["finished"]:
                print("This run is finished. To train again, give a new --out or --seed.")
                report(results, self.out)
                raise _Finished
        if (self.out / "checkpoint.pt").exists():
            self.state = _load(self.out / "checkpoint.pt")
            print(f"Resuming {self.out}")
        return self._frozen_splits(old["cases"], splits) if growing else splits

    def _frozen_splits(self, first: dict[str, dict[str, str]], splits: Splits) -> Splits:
        """The first call's splits. Every later mask is in the pool, unless it is our own draft."""
        cases = {case.name: case for members in splits.values() for case in members}
        frozen = {s: [cases.pop(name) for name in first[s]] for s in ("labelled", "val", "test")}
        for case in (case for members in frozen.values() for case in members):
            if not case.labelled:
                raise InputError(f"The mask of '{case.name}' is gone. Put it back.")
        # A case that a list holds out stays out, even if it gets its mask only now.
        for split in ("val", "test"):
            if Path(self.cfg.data, f"{split}.list").expanduser().exists():
                for case in splits[split]:
                    cases.pop(case.name, None)
        queues = [value for key, value in self.state["once"].items() if key.startswith("queue")]
        drafts = {draft for queue in queues for draft in queue}
        copied = [c for c in cases.values() if f"{c.name} {files.checksum(c.mask)}" in drafts]
        if copied:
            note(
                f"{len(copied)} mask(s), such as {copied[0].mask}, are plain copies of drafts and "
                "do not count. To accept a draft, open it in an editor and save it."
            )
        pool = [data.hide(case) if case in copied else case for _, case in sorted(cases.items())]
        return frozen | {"pool": pool}

    def _describe(self) -> None:
        sizes = (
            f"{split} {len(scans.cases)}"
            + (f" ({len(scans.images)} slices)" if len(scans.images) > len(scans.cases) else "")
            for split, scans in self.scans.items()
        )
        print(f"Cases:   {', '.join(sizes)}")
        print(f"Classes: {self.classes}, saved as {', '.join(self.encoding.legend.names())}")
        print(
            f"Setup:   preset {self.cfg.preset}, {self.channels} x {self.cfg.size[0]} x "
            f"{self.cfg.size[1]}, flips {self.flips}, {self.device}, "
            f"{'bfloat16' if self.bfloat16 else 'float32'}\nFolder:  {self.out}",
            flush=True,
        )
        if not self.scans["test"].cases:
            note("too few labelled cases to hold out a test set; add masks, or write a test.list.")

    # What a method calls ---------------------------------------------------------------------

    def place(self, net: Net) -> Net:
        """Make a network ready to train on this run's device."""
        return place(net, self.device, self.bfloat16)

    def train_on(self, extra: dict[str, Tensor]) -> int:
        """Draw "labelled" batches from that split and these pool cases. Counts the slices."""
        start = self.scans["labelled"]
        images, labels = start.images, list(start.labels.values())
        if names := [name for name in extra if name in self.scans["pool"].cases]:
            images = torch.cat([images, self.scans["pool"].of(names)])
            labels += [extra[name].to(self.device) for name in names]
        self.labelled = images, torch.cat(labels)
        return len(images)

    def resize(self, scale: float) -> None:
        """From now on, train and score on images whose sides are this share of --size."""
        if (size := data.scaled(self.cfg.size, scale)) != self.size:
            self.size, self.scans = size, self.loaded
            if self.size != self.cfg.size:
                self.scans = {name: scans.resized(self.size) for name, scans in self.scans.items()}
            self.train_on({})

    def batch(self, split: str, size: int) -> tuple[Tensor, Tensor]:
        """`size` random slices of a split, augmented, and their labels if it has any."""
        images, labels = self.labelled
        if split == "unlabelled" and self.scans[split].cases:
            images = self.scans[split].images
        rows = data.draw(len(images), size, images.device)
        chosen = labels[rows] if split == "labelled" else None
        return data.augment(images[rows], chosen, self.flips, self.cfg.rotate, self.cfg.zoom)

    def plan(self, steps: int, cost: float | None = None) -> None:
        """Announce the whole run's steps, and how many first-stage steps they cost as much as."""
        self.planned, self.cost = steps, cost or steps

    def once(self, key: str, compute: Callable[..., T], *arguments: Any) -> T:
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
        parts: Sequence[nn.Module | torch.optim.Optimizer],
        every: int = 0,
        merit: Callable[[], float] | Literal["dice"] | None = "dice",
        patience: int = 0,
    ) -> Iterator[int]:
        """Yield 0 ... count - 1, with a progress bar, validation, log and checkpoints.

        `parts` is all that the loop changes. `net` is validated after `every` steps, and ends with
        the weights of highest `merit` or, with None, the last. The loop ends early after `patience`
        validations with no gain.
        """
        if stage in self.state["done"]:
            net.load_state_dict(self.state["weights"])
            return
        every = every or min(200, max(10, count // 10))  # BCP validates every 200 steps
        if self.state["stage"]:
            for part, stored in zip(parts, self.state["stage"]["parts"], strict=True):
                restore(part, stored)
            self._restore_random(self.state["stage"]["random"])
        else:
            self._seed(stage)
            fresh = {"step": 0, "sums": {}, "summed": 0, "merits": [], "best": None, "seconds": []}
            self.state["stage"] = fresh
        now = self.state["stage"]
        now["sums"] = {name: total.to(self.device) for name, total in now["sums"].items()}
        with tqdm(None, stage, count, initial=now["step"], unit="step", mininterval=0.5) as bar:
            while now["step"] < count and not 0 < patience <= since_best(now["merits"]):
                began = time.perf_counter()
                with compiling(self.cfg.compile):
                    yield now["step"]
                now["seconds"].append(time.perf_counter() - began)
                now["step"], self.unsaved = now["step"] + 1, self.unsaved + 1
                bar.update()
                self._warn_if_long(now["seconds"])
                check = now["step"] % every == 0 or now["step"] == count
                save = self.unsaved >= self.planned // 10 or time.monotonic() - self.saved_at > 60
                if check or save or self.device.type == "cpu":  # a GPU would have to wait for it
                    self._stop_unless_finite(now["sums"].values(), stage)
                if check or save:
                    self._stop_unless_finite(net.state_dict().values(), stage)
                if check:
                    bar.set_postfix_str(f"val Dice {self._validate(stage, net, merit):.1f}", False)
                if save:
                    now["parts"] = [part.state_dict() for part in parts]
                    now["random"] = self._random_state()
                    self.save()
        if now["best"]:
            net.load_state_dict(now["best"])
        self.state |= {"stage": None, "weights": _weights(net)}
        self.state["step_seconds"] = now["seconds"] or self.state["step_seconds"]
        self.state["timings"][stage] = sum(now["seconds"])
        self.state["done"].append(stage)
        self.save()

    @property
    def merits(self) -> list[float]:
        """The current stage's validation results so far."""
        return list(self.state["stage"]["merits"])

    def descend(self, optimizer: torch.optim.Optimizer, lr: float, **losses: Tensor) -> None:
        """One step of the optimizer on the sum of `losses`, which go into the log by name."""
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.zero_grad()
        torch.stack(list(losses.values())).sum().backward()
        optimizer.step()
        self.state["stage"]["summed"] += 1
        self._log(losses)

    def log_shares(self, **label_maps: Tensor) -> None:
        """Log the share of the pixels that each class has, counting every fourth pixel."""
        each = torch.arange(self.classes, device=self.device, dtype=torch.uint8)[:, None]
        maps = {name: labels[:, ::2, ::2].flatten() for name, labels in label_maps.items()}
        self._log({name: (labels == each).float().mean(dim=1) for name, labels in maps.items()})

    def dice(self, net: nn.Module) -> dict[str, float]:
        """The mean Dice of "val" and "test" at their own resolution, for the report alone."""
        net, encoding = self.for_scoring(net), self.encoding
        splits = [split for split in ("val", "test") if self.scans[split].cases]
        return {
            s: average(evaluate(net, self.scans[s], encoding, full=False))["dice"] for s in splits
        }

    def for_scoring(self, net: Net) -> Net:
        """A float32 copy, so that --predict gives the very masks that were scored."""
        return place(copy.deepcopy(net), self.device, bfloat16=False).eval()

    def examples(self, net: nn.Module) -> list[tuple[str, Tensor, Tensor, np.ndarray]]:
        """For a figure: name, image, truth and prediction of some cases' middle slices."""
        scans = self.scans["test" if self.scans["test"].cases else "val"]
        names = list(scans.cases)[:: max(1, len(scans.cases) // 6)][:6]
        net, examples = self.for_scoring(net), []
        for name in names:
            images, truth = scans.of([name]), scans.labels[name]
            mask = to_mask(probabilities(net, images, self.encoding), truth.shape, self.encoding)
            z = len(mask) // 2
            examples.append((name, images[z], truth[z], mask[z]))
        return examples

    def finish(self, net: Model, labelled: int, finished: bool = True, **extra: Any) -> None:
        """Score the model, and write model.pt, cases.csv and, last of all, results.json."""
        save_model(net, self.encoding, self.out / "model.pt")
        results: dict[str, Any] = {"finished": finished, "labelled": labelled, **extra}
        table = []
        for split in ("val", "test"):
            rows = evaluate(self.for_scoring(net), self.scans[split], self.encoding, True)
            results[split] = average(rows) if self.scans[split].cases else None
            table += [{"split": split, **row} for row in rows]
        files.write_csv(self.out / "cases.csv", table)
        results["seconds"] = self._seconds()
        results["seconds_per_step"] = statistics.median(self.state["step_seconds"] or [0.0])
        cuda = self.device.type == "cuda"
        results["device"] = torch.cuda.get_device_name() if cuda else self.device.type
        results["threads"], results["torch"] = torch.get_num_threads(), str(torch.__version__)
        results["precision"] = "bfloat16" if self.bfloat16 else "float32"
        _write_json(results, self.out / "results.json")
        report(results, self.out)

    def save(self) -> None:
        self.state["seconds"] = self._seconds()
        _save(self.state, self.out / "checkpoint.pt")
        files.write_csv(self.out / "log.csv", self.state["log"])
        self.saved_at, self.unsaved = time.monotonic(), 0

    # Inside `steps` --------------------------------------------------------------------------

    def _log(self, values: dict[str, Tensor]) -> None:
        """Add to the next row of log.csv. The sums stay on the device until then."""
        sums = self.state["stage"]["sums"]
        for name, value in values.items():
            sums[name] = sums.get(name, 0) + value.detach()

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
    ) -> float:
        now = self.state["stage"]
        row = {"stage": stage, "step": now["step"], "seconds": self._seconds()}
        for name, total in now["sums"].items():
            mean = (total / now["summed"]).tolist()
            row |= {f"{name}_{c}": x for c, x in enumerate(mean)} if total.ndim else {name: mean}
        scores = validate(net.eval(), self.scans["val"], self.encoding)
        self.state["log"].append(row | scores)
        now["sums"], now["summed"] = {}, 0
        if now.get("size") != self.size:  # the best weights at another size would not suit this one
            now |= {"size": self.size, "merits": []}
        if merit:
            now["merits"].append(merit() if callable(merit) else scores["val_dice"])
            if since_best(now["merits"]) == 0:
                now["best"] = _weights(net)
        net.train()
        return scores["val_dice"]

    def _warn_if_long(self, seconds: list[float]) -> None:
        if self.cost and len(seconds) >= 3 and self.device.type != "cuda":
            hours, self.cost = min(seconds) * self.cost / 3600, 0.0
            if hours > 1 and not self.state["done"]:
                advice = "" if self.cfg.preset == "fast" else " --preset fast is made for a laptop."
                note(f"this run will take about {hours:.1f} hours on this machine.{advice}")


def since_best(merits: Sequence[float]) -> int:
    """How many validations have passed since the best one."""
    return len(merits) - 1 - int(np.argmax(merits)) if merits else 0


# The oracle --------------------------------------------------------------------------------------


class Oracle:
    """DSAL's strong labeller, and its books. It alone holds the masks of the pool.

    Simulated, it hands over the masks that it is asked for. For a person, it writes a queue; the
    answer is whatever new masks the folder holds at the next call.
    """

    def __init__(
        self, run: Run, human: bool, draw: Callable[[Path, np.ndarray, np.ndarray], None]
    ) -> None:
        self.run, self.human, self.draw, self.pool = run, human, draw, run.scans["pool"]
        self._masks, self.pool.labels = self.pool.labels, {}
        self.labels: dict[str, Tensor] = {}  # its answers so far
        self.rounds: list[dict[str, Any]] = []
        self.queries: list[dict[str, Any]] = []
        self.waiting: Path | None = None  # the queue that a person has yet to work on

    def unlabelled(self, among: Iterable[str] | None = None) -> list[str]:
        names = self.pool.cases if among is None else among
        return [name for name in names if name in self.pool.cases and name not in self.labels]

    def _paid_for(self) -> list[Tensor]:
        start = (self.run.scans[split].labels.values() for split in ("labelled", "val"))
        return [*itertools.chain(*start), *self.labels.values()]

    def slices(self) -> int:
        """The 2D images labelled so far, validation included."""
        return sum(map(len, self._paid_for()))

    def all_have_foreground(self) -> bool:
        return all(labels.any() for labels in self._paid_for())

    def ask(self, t: int, names: list[str], net: nn.Module) -> bool:
        """Have round t's cases labelled. False if that is still to be done."""
        if self.human:
            new = self.unlabelled(among=self._masks)
            if not (new or self.run.recall(f"answers {t}")):
                self.waiting = self.run.out / "queue" / f"round-{t}"
                self.run.once(f"queue {t}", self._write_queue, self.waiting, names, net)
                return False
            names = self.run.once(f"answers {t}", lambda: new)
            if gone := [name for name in names if name not in self._masks]:
                raise InputError(f"The mask of '{gone[0]}', from round {t}, is gone. Put it back.")
        self.labels |= {name: self._masks[name] for name in names}
        return True

    def _write_queue(self, folder: Path, names: list[str], net: nn.Module) -> list[str]:
        """Returns the drafts' checksums, by which a mere copy in masks/ is known."""
        rows, sums, net, encoding = [], [], self.run.for_scoring(net), self.run.encoding
        for rank, name in enumerate(self.unlabelled(among=names), start=1):
            source = self.pool.cases[name].image
            assert source, "a person labels files, not synthetic cases"
            depth, *sides = files.measure(source).shape
            slices = probabilities(net, self.pool.of([name]), encoding)
            mask = to_mask(slices, (depth, *sides), encoding)
            draft = files.write_mask(mask, encoding.legend, source, folder / "drafts")
            overlay = folder / "overlays" / f"{name}.png"
            size = [max(1, side * (768 if depth == 1 else 256) // max(sides)) for side in sides]
            small = to_mask(slices, (depth, *size), encoding)
            self.draw(overlay, files.read_image(source, size), small)
            rows.append(
                dict(
                    rank=rank, case=name, image=str(source), draft=str(draft), overlay=str(overlay)
                )
            )
            sums.append(f"{name} {files.checksum(draft)}")
        files.write_csv(folder / "queue.csv", rows)
        return sums

    def instruct(self) -> None:
        if self.waiting:
            print(
                f"\nYour turn. {self.waiting / 'queue.csv'} ranks the cases that need a mask.\n"
                f"  1. Look at each in {self.waiting / 'overlays'}.\n"
                f"  2. Correct its model-labelled draft from {self.waiting / 'drafts'}.\n"
                f"  3. Save it, under the same name, in {Path(self.run.cfg.data, 'masks')}.\n"
                "Then run the same command again. You need not do them all."
            )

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
        row |= {"val_dice": dice["val"], "pseudo_labelled": len(pseudo)}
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
        files.write_csv(self.run.out / "rounds.csv", self.rounds)


def _worth_of_mean_dsc(scores: dict[str, dict[str, Any]], queried: list[str]) -> dict[str, Any]:
    """Does it rank the pool by error, or by size? The first needs every case's true Dice."""
    dsc, area, dice = ([s[k] for s in scores.values()] for k in ("mean_dsc", "area", "true_dice"))
    row = {"correlation_with_area": metrics.rank_correlation(dsc, area)}
    if None not in dice:
        row["correlation_with_dice"] = metrics.rank_correlation(dsc, dice)
        row["pool_dice"] = 100 * statistics.fmean(dice)
        row["queried_dice"] = 100 * statistics.fmean(scores[name]["true_dice"] for name in queried)
    return row
