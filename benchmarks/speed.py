"""Time each step and stage beside a plain baseline. docs/speed.md has the figures.

    python benchmarks/speed.py                  # on the best device; about 8 minutes on 2 cores
    python benchmarks/speed.py --device cuda    # only what runs on the GPU; --compile adds a column
    python benchmarks/speed.py --sizes large --groups bcp sadt --bcp CLONE  # beside BCP's own code

"Plain" is this same code with its speed work undone by `make_plain`. Each size, variant and group
of jobs runs in a process of its own, on data that this script makes.
"""

import argparse
import functools
import io
import json
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, JpegImagePlugin
from scipy import ndimage
from torch import nn

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import data  # noqa: E402
import dsal  # noqa: E402
import metrics  # noqa: E402
import sadt  # noqa: E402
import unet  # noqa: E402
from benchmarks import peer  # noqa: E402
from support import files, flags, predict, presets, run, scans, scoring, stored  # noqa: E402
from support.compiling import compiling  # noqa: E402
from support.device import choose_device  # noqa: E402

# The preset, DSAL's size and queries, and the count and shape of the JPEG files.
SIZES = {
    "small": ("fast", "96x128", 60, 200, (256, 256)),
    "large": ("paper", "192x240", 50, 6, (4499, 6748)),
}
GROUPS = ("bcp", "sadt", "dsal", "cpu")  # the last is the work that no GPU takes over
AUTHORS_CRF = dict(zip(dsal.SEARCH_SPACE, (29.9, 9.06, 28.2, 5.6, 9.46, 0.01, 2), strict=True))


def make_plain() -> None:
    """Float32, NCHW, stock layers and malloc, SciPy image by image, and one file at a time."""

    def augment(images: Any, labels: Any, *_: Any) -> tuple[torch.Tensor, torch.Tensor]:
        rng, pairs = np.random.default_rng(), []
        masks = images[:, 0].byte() if labels is None else labels
        for pair in zip(images.float().cpu().numpy(), masks.cpu().numpy(), strict=True):
            if rng.random() < 0.5:
                turns = rng.integers(4) if images.shape[2] == images.shape[3] else 0
                pair = tuple(np.flip(np.rot90(x, turns, (-2, -1)), -1) for x in pair)
            elif rng.random() < 0.5:
                angle = rng.uniform(-20, 20)
                pair = tuple(ndimage.rotate(x, angle, (-2, -1), False, order=0) for x in pair)
            pairs.append(pair)
        X, Y = (torch.from_numpy(np.array(x)).to(images.device) for x in zip(*pairs, strict=True))
        return X, Y

    def distances(pred: Any, truth: Any, spacing: Any, both: bool) -> list[np.ndarray]:
        a, b = (mask & ~ndimage.binary_erosion(mask) for mask in (pred, truth))
        ways = [(a, b), (b, a)][: 1 + both]
        return [ndimage.distance_transform_edt(~to, spacing)[start] for start, to in ways]

    def project_first(cfg: Any, student: Any, teacher: Any, maps: Any, others: Any, Y: Any) -> Any:
        """The same patches and pairs, but whole maps go through the pool and the projectors."""
        total = 0
        for space, pair in enumerate(zip(maps, others, strict=True)):
            f, g = (m.flatten(1, 2) for m in pair)
            f, g = student.projectors[space](sadt.perturb(f, cfg.k)), teacher.projectors[space](g)
            side = pair[0].shape[1:3]
            labels = F.interpolate(Y[:, None].float(), side)[:, 0].byte()
            projected = [x.unflatten(1, side) for x in (f, g)]
            patches = sadt.sample_patches(projected, labels, cfg.patch, cfg.patches)
            total += sadt.contrastive_loss(*patches, cfg.tau)
        return total

    def enlarge(slices: Any, shape: Any) -> np.ndarray:
        resized = (F.interpolate(probs[None], shape[1:], mode="bilinear") for probs in slices)
        return torch.cat([probs.argmax(dim=1) for probs in resized]).byte().numpy()

    largest = data.largest_components
    data.largest_components = lambda y, classes: largest(y.cpu(), classes).to(y.device)
    run.place = lambda net, device, bfloat16: net.to(device)
    run.keep_freed_memory = lambda: None
    unet.Dropout.forward, unet.Upsample.forward = nn.Dropout.forward, nn.Upsample.forward
    JpegImagePlugin.JpegImageFile.draft = lambda *_: None
    dsal.in_processes = lambda work, jobs: [work(*job) for job in jobs]
    data.augment, metrics._distances = augment, distances
    files.in_threads = scans.in_threads = scoring.in_threads = lambda *a: map(*a[:2])
    sadt.dsscl_loss, scoring.enlarge = project_first, enlarge


def make_pictures(folder: Path, shapes: list[tuple[int, int]]) -> None:
    """JPEGs and masks like ISIC's, one of each shape. Most are links, to ten files of a shape."""
    for kind in ("images", "masks"):
        (folder / kind).mkdir(parents=True)
    made: dict[Any, int] = {}
    for n, shape in enumerate(shapes):
        image, mask = folder / f"images/{n}.jpg", folder / f"masks/{n}.png"
        if (first := made.setdefault((shape, n % 10), n)) != n:
            image.hardlink_to(folder / f"images/{first}.jpg")
            mask.hardlink_to(folder / f"masks/{first}.png")
            continue
        grey, labels = data.synthetic_heart(str(n), (512, 512))
        colour = Image.fromarray((grey[..., None] * (255, 200, 160)).astype(np.uint8))
        colour.resize(shape[::-1]).save(image, quality=90)
        smooth = Image.fromarray(np.uint8(255) * (labels > 0)).resize(shape[::-1])
        smooth.point(lambda level: 255 * (level > 127)).save(mask)


def gigabytes(usage: resource.struct_rusage) -> float:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


@functools.cache
def start(script: Any, scratch: Path, *words: str) -> tuple[Any, run.Run]:
    out = ["--out", tempfile.mkdtemp(dir=scratch)]
    cfg = flags.parse(script.Config, getattr(presets, script.__name__), [*words, *out])
    divide = data.semi_supervised if script is sadt else data.active
    with run.start(script.__file__, cfg, divide) as one:
        return cfg, one


def measure(
    size: str, variant: str, group: str, device: str, scratch: Path, warm_up: bool, clone: Path
) -> Iterator[tuple[str, list[float]]]:
    """Each job's name and its repeated times, in seconds. `warm_up` takes as few as it can."""
    preset, dsal_size, queries, count, _ = SIZES[size]
    gpu = device != "cpu"
    # A GPU works while Python queues the next step, so there a lap has several steps.
    warm, repeats, per_lap = (1, 3, 10) if gpu else (3, 20, 1) if size == "small" else (2, 7, 1)
    if warm_up:
        warm, repeats, per_lap = 1, 1, 1
    common = [scratch, "--device", device, "--preset", preset, "--encoder", "scratch"]

    def clock() -> float:
        if gpu:
            torch.accelerator.synchronize()
        return time.perf_counter()

    def laps(times: list[float], warm: int, repeats: int, steps: int) -> Iterator[int]:
        for lap in range(warm + repeats):
            began = clock()
            yield from range(1, steps + 1)
            times += [(clock() - began) / steps] * (lap >= warm)

    def timed(work: Callable[[], object], per: int = 1) -> list[float]:
        times: list[float] = []
        for _ in laps(times, 1, 3 * (not warm_up), 1):
            work()
        return [seconds / per for seconds in times]

    def steps_of(loop: Callable[..., None], cfg: Any, one: run.Run, *rest: Any) -> list[float]:
        """The method's own loop, batches and all, with `laps` in the place of Run.steps."""
        times: list[float] = []
        one.state["stage"] = {"sums": {}, "merits": []}
        one.steps = lambda *_, **__: laps(times, warm, repeats, per_lap)
        with compiling(variant == "compiled"):
            loop(cfg, one, *rest)
        return times

    def peak() -> list[float]:
        if device.startswith("cuda"):
            return [torch.cuda.max_memory_allocated() / 1e9]
        return [gigabytes(resource.getrusage(resource.RUSAGE_SELF))]

    if variant == "BCP's own":
        script = peer.load(clone, scratch)
        for stage in (1, 2):
            peer.train(script, stage, laps(times := [], warm, repeats, per_lap))
            yield f"bcp, stage {stage} step", times
        yield "bcp, peak memory in GB", peak()  # less its loaders'
        return

    if group in ("bcp", "sadt"):
        cfg, one = start(sadt, *common, "--method", group, "--largest-component")
        student = one.place(sadt.Network(cfg, 1, 4))
        yield f"{group}, stage 1 step", steps_of(sadt.pretrain, cfg, one, student.unet, "", 999)
        yield f"{group}, stage 2 step", steps_of(sadt.self_train, cfg, one, student, "", 999)
        yield f"{group}, peak memory in GB", peak()
        if group == "sadt" and variant != "compiled":
            X, Y = one.labelled.sample(cfg.batch // 2)
            maps = [m.detach().requires_grad_() for m in student.unet.features(X)[1:]]
            fixed, val, net = [m.detach() for m in maps], one.scans["val"], student.unet.eval()
            yield (
                "contrastive loss",
                timed(lambda: sadt.dsscl_loss(cfg, student, student, maps, fixed, Y).backward()),
            )
            yield (
                "validation, a slice",
                timed(lambda: scoring.validate(net, val, one.encoding), len(val.images)),
            )
        return

    cfg, one = start(dsal, *common, "--size", dsal_size, "--initial", "40")
    pool = one.scans["pool"]
    names = list(pool.cases)[:queries]
    if group == "dsal":
        net = one.place(dsal.make_network(cfg, 1, 4))
        yield "dsal, step", steps_of(dsal.train, cfg, one, net, 0, one.labelled)
        yield "dsal, peak memory in GB", peak()
        if variant != "compiled":
            yield (
                "dsal, query, an image",
                timed(lambda: dsal.select(cfg, dsal.survey(net, pool, names), False), len(names)),
            )
        return

    image = pool.of(names[:1]).cpu().numpy()
    heart = ndimage.gaussian_filter((pool.labels[names[0]] > 0).float().cpu().numpy(), (0, 3, 3))
    P = np.stack([1 - heart, heart], axis=1)
    for members in (cfg.crf_members, 50):
        crfs = dsal.fluctuate(AUTHORS_CRF, members, cfg.crf_spread, np.random.default_rng(0))
        yield (
            f"dsal, {members} CRFs, an image",
            timed(lambda crfs=crfs: dsal.majority_vote(dsal.opinions(image, P, crfs))),
        )

    truth = np.stack([data.synthetic_heart("a", (256, 256))[1]] * 10)
    truth = truth if size == "large" else truth[:1]
    pred = np.roll(truth, (1, 2), (1, 2))
    yield (
        "four scores, 3 classes",
        timed(lambda: list(scoring.score_case("", pred, truth, None, 4, True))),
    )

    folder = scratch / size
    cfg, one = start(sadt, *common, "--data", str(folder), "--size", "224", "--groups", "none")
    splits = {"all": data.find(cfg)}
    yield "loading, a JPEG and its mask", timed(lambda: scans.load(cfg, splits, one.device), count)
    stored.save_model(unet.UNet(3, 2, fold=cfg.fold), one.encoding, one.out / "model.pt")
    cfg.predict, cfg.given = str(folder), frozenset()

    def predict_afresh() -> None:
        shutil.rmtree(one.out / "predictions", ignore_errors=True)
        predict.predict(cfg)

    yield "prediction, a JPEG", timed(predict_afresh, count)


def child(
    size: str, variant: str, group: str, scratch: str, device: str, together: bool, clone: Path
) -> None:
    """Measure one group and print it as JSON. With `together`, first warm up and await a turn."""
    if variant == "plain":
        make_plain()
    for warm_up in [True] * together + [False]:
        with redirect_stdout(io.StringIO()):
            results = dict(measure(size, variant, group, device, Path(scratch), warm_up, clone))
        print(json.dumps(results), flush=True)
        if warm_up:
            input()
            if device.startswith("cuda"):  # the search for kernels took memory that a step does not
                torch.cuda.reset_peak_memory_stats()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="auto")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--bcp", type=Path, metavar="CLONE", help="add a column: see peer.py")
    parser.add_argument(
        "--together", action="store_true", help="warm all up at once, then time each alone"
    )
    parser.add_argument("--child", nargs=4, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    with flags.short_errors():
        device = str(choose_device(arguments.device))
    if arguments.child:
        return child(*arguments.child, device, arguments.together, arguments.bcp)
    if arguments.bcp and (device != "cpu" or arguments.together):
        parser.error("--bcp goes with --device cpu, and not with --together")
    groups = [group for group in arguments.groups if group != "cpu" or device == "cpu"]

    def launch(*job: str) -> subprocess.Popen[str]:
        command = [sys.executable, __file__, *sys.argv[1:], "--child", *job]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    failed, cuda = False, device.startswith("cuda")
    name = torch.cuda.get_device_name() if cuda else f"{device}, {torch.get_num_threads()} threads"
    print(f"{name}, PyTorch {torch.__version__}. Milliseconds: median (least-most).")
    for size in arguments.sizes:
        variants = ["plain", "ours", *["compiled"] * (arguments.compile and size == "large")]
        jobs = [(variant, group) for group in groups for variant in variants]
        if arguments.bcp and size == "large":
            jobs.insert(0, ("BCP's own", "bcp"))
        columns: dict[str, dict[str, list[float]]] = {variant: {} for variant, _ in jobs}
        with tempfile.TemporaryDirectory() as scratch:
            *_, count, shape = SIZES[size]
            make_pictures(Path(scratch, size), [shape] * count * ("cpu" in groups))
            warming = {job: launch(size, *job, scratch) for job in jobs if arguments.together}
            for process in warming.values():
                process.stdout.readline()
            for job in jobs:
                process = warming.get(job) or launch(size, *job, scratch)
                printed = process.communicate("\n")[0]
                failed |= process.returncode != 0
                columns[job[0]] |= {} if process.returncode else json.loads(printed)
        show(size, columns)
    sys.exit(int(failed))


def show(size: str, columns: dict[str, dict[str, list[float]]]) -> None:
    def cell(times: list[float]) -> str:
        if len(times) < 2:
            return "".join(f"{value:.1f}" for value in times)
        ms = [float(f"{1e3 * t:.3g}") for t in (statistics.median(times), min(times), max(times))]
        return "{:g} ({:g}-{:g})".format(*ms)

    def median(variant: str, job: str) -> float:
        return statistics.median(columns[variant].get(job, [np.nan]))

    pairs = [("BCP's own", "ours"), ("plain", "ours"), ("plain", "compiled")]
    pairs = [pair for pair in pairs if set(pair) <= columns.keys()]
    heads = [size, *columns, *map(" / ".join, pairs)]
    print(f"\n| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    for job in columns["ours"]:
        ratios = (f"{median(a, job) / median(b, job):.1f}" for a, b in pairs)
        cells = [*(cell(column.get(job, [])) for column in columns.values()), *ratios]
        print(f"| {job} | {' | '.join(cells).replace('nan', '')} |", flush=True)
    for variant in columns if size == "large" else ():
        paper = sadt.Config()
        first, second = (median(variant, f"sadt, stage {n} step") for n in (1, 2))
        minutes = (paper.pretrain_steps * first + paper.steps * second) / 60
        if np.isfinite(minutes):
            print(f"{variant}: the steps of SADT's `paper` run on ACDC take {minutes:.1f} minutes")


if __name__ == "__main__":
    main()
