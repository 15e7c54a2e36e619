"""Both methods off the CPU. The tests named `cuda` need a GPU; the others pretend to have one."""

import contextlib
import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import data
import dsal
import metrics
import plots
import run
import sadt
import unet
from support import device
from support.compiling import compiling

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
CUDA = torch.device("cuda")
FEW_STEPS = {
    sadt: "--pretrain-steps 3 --steps 6",
    dsal: "--steps 3 --round-steps 2 --rounds 1 --weak-from 1 --no-crf",
}


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)


def train(script, flags):
    script.main([*flags.split(), "--out", "out"])
    return json.loads(Path("out/results.json").read_text())


# On a GPU ----------------------------------------------------------------------------------------


@needs_cuda
@pytest.mark.parametrize("preset", ["paper", "fast"])
@pytest.mark.parametrize("script", [sadt, dsal])
def test_cuda_steps_never_wait_for_the_gpu(script, preset, monkeypatch):
    steps = itertools.count()

    @contextlib.contextmanager
    def strict(_):
        torch.cuda.set_sync_debug_mode("error" if next(steps) else "default")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(run, "compiling", strict)
    monkeypatch.setattr(plots, "sadt_step", lambda *_: None)
    train(script, f"{FEW_STEPS[script]} --preset {preset} --size 64 --device cuda")
    assert next(steps) >= 5


@needs_cuda
@pytest.mark.parametrize("script", [sadt, dsal])
def test_cuda_paper_size_fits_a_card_of_4_gb(script):
    torch.cuda.empty_cache()
    # The driver keeps the rest.
    torch.cuda.set_per_process_memory_fraction(3.5 * 2**30 / torch.cuda.mem_get_info()[1])
    try:
        assert train(script, f"{FEW_STEPS[script]} --preset paper --device cuda")["finished"]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@needs_cuda
@pytest.mark.parametrize(
    "script, flags",
    [(sadt, "--pretrain-steps 200 --steps 50"), (dsal, "--steps 400 --rounds 0")],
)
def test_cuda_run_learns_and_predicts_on_a_cpu(script, flags):
    assert train(script, f"{flags} --device cuda")["test"]["dice"] > 60
    image, truth = data.synthetic_heart("new", (64, 64))
    Image.fromarray((255 * image).astype(np.uint8)).save("new.png")
    script.main("--predict new.png --out out --device cpu".split())
    assert metrics.mean_dice(np.asarray(Image.open("out/predictions/new.png")), truth) > 0.6


@needs_cuda
@pytest.mark.parametrize("compiled", [False, True])
def test_cuda_losses_and_gradients_are_the_cpus(compiled):
    net, X = unet.UNet(1, 3, 8, dropout=False), torch.rand(4, 1, 64, 96)
    Y = (3 * X[:, 0]).byte()

    def gradients(where):
        device.place(net, where, bfloat16=False).zero_grad()
        Q, _, shallow = net.features(X.to(where))
        f, labels = shallow[:, :, 0].mT, Y.to(where)
        L = metrics.seg_loss(Q, labels) + sadt.contrastive_loss(f, f.detach(), labels[:, 0], 0.5)
        L.backward()
        return L.item(), torch.cat([p.grad.flatten().cpu() for p in net.parameters()])

    loss, expected = gradients(torch.device("cpu"))
    with compiling(compiled), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        found_loss, found = gradients(CUDA)
    assert found_loss == pytest.approx(loss, 1e-4)
    assert (found - expected).norm() < 0.02 * expected.norm()


@needs_cuda
@pytest.mark.parametrize("compiled", [False, True])
def test_cuda_batches_and_largest_components(compiled):
    noise = torch.randint(3, (12, 256, 256), dtype=torch.uint8)
    heart = torch.from_numpy(data.synthetic_heart("a", (256, 256))[1]).to(CUDA).repeat(12, 1, 1)
    with compiling(compiled):
        largest = data.largest_components(noise.cuda(), 3)
        X, Y = data.augment(heart[:, None].half(), heart, "all", 20.0, 0.0)
    assert torch.equal(largest.cpu(), data.largest_components(noise, 3))
    assert (X[:, 0].round() == Y).float().mean() > 0.99 and len(Y.unique(dim=0)) > 3
