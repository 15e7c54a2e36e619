"""Step through BCP's own training script on a CPU, for `speed.py --bcp CLONE`.

CLONE is your copy of github.com/DeepMed-Lab-ECNU/BCP, which needs scikit-image. Its two loops run
as they are written, with their loaders, on synthetic slices of ACDC's size and number.
"""

import importlib
import multiprocessing
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import h5py
import torch

import data

# It imports these, but no step computes with them.
UNUSED = ("asyncore", "cv2", "imageio", "medpy", "tensorboardX", "torchvision")


def make_slices(root: Path) -> None:
    (root / "data/slices").mkdir(parents=True, exist_ok=True)
    for n in range(16):
        image, label = data.synthetic_heart(str(n), (256, 216))
        with h5py.File(root / f"data/slices/{n}.h5", "w") as file:
            file["image"], file["label"] = image.astype("float32"), label
    (root / "train_slices.list").write_text("".join(f"{n % 16}\n" for n in range(1312)))
    (root / "val.list").write_text("0\n")  # the first validation comes after the last lap


def load(clone: Path, scratch: Path) -> Any:
    """The script as a module, set to 3 labelled patients."""
    make_slices(root := scratch / "ACDC")
    sys.modules |= {name: MagicMock() for name in UNUSED}
    sys.path.append(str(clone / "code"))
    sys.argv[1:] = ["--root_path", str(root), "--labelnum", "3"]
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda self: self
    multiprocessing.set_start_method("fork")  # its loaders take a local function
    script = importlib.import_module("ACDC_BCP_train")
    script.transforms.Compose = lambda only: only[0]
    script.pre_snapshot_path = folder = str(scratch)
    net = script.BCP_net(1, 4)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.9, weight_decay=1e-4)
    script.save_net_opt(net, optimizer, f"{folder}/unet_best_model.pth")  # where stage 2 starts
    return script


def train(script: Any, stage: int, laps: Iterator[int]) -> None:
    """One step for each of `laps`. The clock is the line that logs a step's loss."""

    def add_scalar(name: str, *_: Any) -> None:
        if name == "info/total_loss":
            next(laps)

    writer = SimpleNamespace(add_scalar=add_scalar, add_image=lambda *_: None)
    script.SummaryWriter = lambda _: writer
    next(laps)
    folder = script.pre_snapshot_path
    with suppress(StopIteration):
        if stage == 1:
            script.pre_train(script.args, folder)
        else:
            script.self_train(script.args, folder, folder)
