"""What the tests share. They need no data set: each makes its own tensors and files."""

import csv
import importlib.util
import json
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from PIL import Image

import data
import dsal
import plots
import sadt
from support import (
    flags,
    presets,
    scans,
)

HERE = Path(__file__).parent.parent
CPU = torch.device("cpu")
needs_crf = pytest.mark.skipif(
    not importlib.util.find_spec("pydensecrf"), reason="pydensecrf2 is not installed"
)

TINY = "--size 32 --width 2 --batch 4 --device cpu --encoder scratch".split()
SHORT = {
    sadt: [*TINY, *"--pretrain-steps 3 --steps 5 --hold-out 1".split()],
    dsal: [*TINY, *"--steps 4 --round-steps 2 --rounds 2 --k-strong 2 --no-crf".split()],
}


LEARNS = {
    sadt: "--pretrain-steps 70 --steps 30 --lr 0.01 --width 4".split(),
    dsal: "--steps 120 --round-steps 20 --lr 0.01 --width 4 --initial 5".split()
    + "--weak-from 1 --k-weak 3 --bins 1".split(),
}
WITH_CRF = [*LEARNS[dsal], *"--crf --crf-trials 3 --crf-members 3".split()]


@pytest.fixture(autouse=True)
def quick_and_isolated(request, tmp_path, monkeypatch):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    monkeypatch.chdir(tmp_path)
    if "figures" not in request.node.name:  # drawing takes longer than these runs do
        for name in ("summary", "sadt_step", "dsal_heads", "dsal_rounds"):
            monkeypatch.setattr(plots, name, lambda *arguments: None)


def train(script, *flags, out="out"):
    script.main([*SHORT[script], *map(str, flags), "--out", str(out)])
    return json.loads(Path(out, "results.json").read_text())


def refusal(script, *flags):
    with pytest.raises(SystemExit) as stop:
        script.main([*SHORT[script], *map(str, flags)])
    assert isinstance(stop.value.code, str) and "\n" not in stop.value.code
    return stop.value.code


def table(path):
    with open(path, encoding="utf-8") as file:
        return list(csv.DictReader(file))


def weights(out):
    return torch.load(Path(out, "model.pt"), weights_only=True)["weights"]


def same_weights(a, b):
    return all(
        torch.equal(x, y) for x, y in zip(weights(a).values(), weights(b).values(), strict=True)
    )


def disc(shape=(40, 48), centre=(18, 22), radius=11):
    y, x = np.indices(shape)
    return np.hypot(y - centre[0], x - centre[1]) < radius


def scan(n):
    """Case n of the test folders: a bright disc in noise, and its mask."""
    rng = np.random.default_rng(n)
    mask = disc(centre=rng.integers(14, 26, 2), radius=rng.integers(7, 12))
    return (rng.integers(0, 60, mask.shape) + 150 * mask).astype(np.uint8), mask.astype(np.uint8)


def save(path, array, **options):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if ".nii" in path.name:
        nibabel.save(nibabel.Nifti1Image(array.T, np.diag([1.5, 2.0, 8.0, 1.0])), path)
    else:
        (array if isinstance(array, Image.Image) else Image.fromarray(array)).save(path, **options)
    return path


def label(n, root="own", kind="png"):
    mask = scan(n)[1]
    save(f"{root}/masks/c{n:02}.{kind}", 255 * mask if kind == "png" else 7 * np.stack([mask] * 3))


def folder(labelled=14, unlabelled=4, root="own", kind="png"):
    for n in range(labelled + unlabelled):
        image = scan(n)[0]
        volume = np.stack([image] * 3).astype(np.int16)
        save(f"{root}/images/c{n:02}.{kind}", image if kind == "png" else volume)
        if n < labelled:
            label(n, root, kind)
    return Path(root)


def with_palette(indices, colours):
    picture = Image.fromarray(indices.astype(np.uint8))
    picture.putpalette(np.ravel(colours).tolist())
    return picture


def paint(mask, colour):
    return (mask[..., None] * colour).astype(np.uint8)


def three_classes(wall=4):
    return (disc(centre=(20, 38), radius=6) + 2 * disc(radius=5 + wall) + disc(radius=5)).astype(
        np.uint8
    )


def config(script, *words):
    return flags.parse(script.Config, getattr(presets, script.__name__), [*map(str, words)])


def cases_of(root="own", *words):
    """The split of each case of a folder."""
    cfg = config(sadt, "--data", root, *words)
    return {c.name: s for s, cases in data.split(cfg, data.find(cfg), 0).items() for c in cases}


def loaded(root="own", *words):
    """All of a folder as one split, and its encoding."""
    cfg = config(sadt, "--data", root, "--size", 48, *words)
    found, encoding = scans.load(cfg, {"all": data.find(cfg)}, CPU)
    return found["all"], encoding
