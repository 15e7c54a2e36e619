"""Both methods off the CPU. The tests named `cuda` need a GPU; the others pretend to have one."""

import contextlib
import copy
import functools
import itertools
import json
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

import data
import dsal
import metrics
import plots
import sadt
import unet
from support import device, files, predict, run
from support.compiling import compiling, fusable
from support.files import InputError
from test_all import sadt_step

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
CUDA = torch.device("cuda")
FEW_STEPS = {
    sadt: "--pretrain-steps 3 --steps 6",
    dsal: "--steps 3 --round-steps 2 --rounds 1 --weak-from 1 --no-crf",
}


def train(script, flags):
    script.main([*flags.split(), "--out", "out"])
    return json.loads(Path("out/results.json").read_text())


# On a pretend accelerator ------------------------------------------------------------------------


class Away(Tensor):
    """A CPU tensor that says it is on `Pretend.device`, and is as strict as one that is."""

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), named=None):
        with torch._C.DisableTorchFunction():
            return Pretend.call(function, arguments, dict(named or {}))

    def __deepcopy__(self, _):
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        vars(twin).update(vars(self))
        return twin

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)


class Pretend(torch.overrides.TorchFunctionMode):
    """Within it, what is made on `device` or moved there is `Away`."""

    device = torch.device("xpu")
    MAY_MIX = ("to", "copy_", "__set__", "__setitem__", "_has_compatible_shallow_copy_type")

    def __torch_function__(self, function, types, arguments=(), named=None):
        return Away.__torch_function__(function, types, arguments, named)

    @classmethod
    def call(cls, function, arguments, named):
        tensors = [x for x in tree_leaves((arguments, named)) if isinstance(x, Tensor)]
        away, name = any(isinstance(x, Away) for x in tensors), function.__name__
        field = function.__self__.__name__ if name == "__get__" else None
        if away:
            assert threading.current_thread() is threading.main_thread(), "another thread"
            assert name not in ("numpy", "__array__"), "NumPy cannot reach a device"
            if name not in cls.MAY_MIX and not (name == "__getitem__" and type(tensors[0]) is Away):
                assert all(isinstance(x, Away) or not x.ndim for x in tensors), "mixed devices"
            if field in ("device", "is_cpu"):
                return cls.device if field == "device" else False
        target = "cpu" if name == "cpu" else named.get("device")
        if name == "to":
            target = torch._C._nn._parse_to(*arguments[1:2])[0] or target
            arguments = tree_map_only(torch.device, lambda _: "cpu", arguments)
        if target is not None and name != "_parse_to":
            named |= {"device": "cpu"} if "device" in named else {}
            away, was_away = torch.device(target) == cls.device, away
            if name in ("to", "cpu") and away != was_away:
                arguments = (arguments[0].clone(), *arguments[1:])
        result = function(*arguments, **named)
        if away and name == "__set__":  # how a module moves its parameters
            arguments[0]._is_param = isinstance(arguments[0], torch.nn.Parameter)
            arguments[0].__class__ = Away
        for x in tree_leaves(result) if away and name != "copy_" else ():
            if isinstance(x, Tensor):
                assert cls.device.type != "mps" or x.dtype != torch.float64, "MPS has no float64"
                x.__class__ = Away
        return result


def test_the_pretend_accelerator_is_strict():
    with Pretend():
        there, here = torch.ones(2, device=Pretend.device), torch.ones(2)
        assert (there + here.to(there.device)).cpu().numpy().tolist() == [2, 2]
        slips = {
            "mixed": lambda: there + here,
            "devices": lambda: here[there.long()],
            "NumPy": lambda: there.max(dim=0).values.numpy(),
            "thread": lambda: list(files.in_threads(Tensor.cpu, [there])),
        }
        for message, slip in slips.items():
            with pytest.raises(AssertionError, match=message):
                slip()


@pytest.mark.parametrize(
    "script, kind, flags",
    [
        (sadt, "xpu", "--preset paper"),
        (sadt, "mps", "--preset fast --grow --one-region --crop 32 48"),
        (dsal, "xpu", "--preset paper --patience 1"),
        (dsal, "mps", "--preset fast --strategy ceal"),
    ],
)
def test_a_run_resumes_draws_figures_and_predicts_on_a_pretend_accelerator(
    script, kind, flags, monkeypatch
):
    monkeypatch.setattr(Pretend, "device", torch.device(kind))
    for module in (run, predict):
        monkeypatch.setattr(module, "choose_device", lambda _: Pretend.device)
    monkeypatch.setattr(getattr(torch, kind), "get_rng_state", lambda: torch.zeros(1))
    monkeypatch.setattr(getattr(torch, kind), "set_rng_state", lambda _: None)
    monkeypatch.setattr(plots, "_save", lambda *_: None)
    for n, folder in itertools.product(range(12), ("images", "masks")):
        Path("own", folder).mkdir(parents=True, exist_ok=True)
        image, mask = data.synthetic_heart(str(n), (40, 40))
        pixels = np.uint8(255 * image) if folder == "images" else mask
        if n < 10 or folder == "images":
            Image.fromarray(pixels).save(f"own/{folder}/{n}.png")
    flags = f"{FEW_STEPS[script]} {flags} --data own --size 48 --width 2 --batch 4"
    flags += " --encoder scratch"
    saves, save = itertools.count(), run.Run.save

    def save_and_stop(self):
        save(self)
        if next(saves) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(run.Run, "save", save_and_stop)
    with Pretend():
        with pytest.raises(SystemExit, match="130"):
            train(script, flags)
        assert train(script, flags)["device"] == kind
        script.main("--predict own --out out".split())
    assert len(list(Path("out/predictions").glob("*.png"))) == 12


@pytest.mark.parametrize("ours", [False, True])
def test_sadt_step_never_reads_a_value_back_from_the_device(ours):
    # A meta tensor has no values, so .item(), .cpu() or a boolean index would raise here.
    settings = dict(filter_per_class=ours, pool_regions=ours, jitter=0.2 * ours)
    loop = sadt_step(device=torch.device("meta"), largest_component=True, **settings)
    assert loop.logged["L_contra"].is_meta


def test_the_filter_of_each_class_takes_a_batch_of_any_size():
    probs = torch.rand(2, 2, 3000, 3000)
    kept = sadt.entropy_filter_per_class(probs, 0.2)[probs[:, 1] > probs[:, 0]]
    assert kept.float().mean() == pytest.approx(0.8, abs=0.01)


def test_a_card_that_this_pytorch_cannot_run_is_passed_over(monkeypatch, capsys):
    def ones(*_, device):
        raise RuntimeError("CUDA error: no kernel image is available")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", ones)
    assert device.choose_device("auto").type == "cpu" and "no kernel" in capsys.readouterr().err
    with pytest.raises(InputError, match="--device cpu"):
        device.choose_device("cuda")


def test_adams_moments_follow_the_weights_into_another_layout():
    nets = [torch.nn.Conv2d(3, 4, 3) for _ in range(2)]
    nets[1].to(memory_format=torch.channels_last)
    adams = [torch.optim.Adam(net.parameters(), lr=0.1, fused=True) for net in nets]

    def step(n, x):
        adams[n].zero_grad(), nets[n](x).square().sum().backward(), adams[n].step()

    step(0, torch.randn(2, 3, 5, 5))
    for old, new in (nets, adams):
        device.restore(new, copy.deepcopy(old.state_dict()))
    step(0, x := torch.randn(2, 3, 5, 5)), step(1, x)
    assert torch.allclose(nets[0].weight, nets[1].weight, atol=1e-5)


def test_every_size_of_a_growing_run_is_compiled(monkeypatch):
    graphs = []
    backend = functools.partial(torch.compile, backend=lambda graph, _: graphs.append(1) or graph)
    monkeypatch.setattr(torch, "compile", backend)
    double = fusable(lambda x: 2 * x)
    double(torch.ones(99))
    with compiling(True):
        for side in range(2, 18):  # four sizes, of four kinds of batch
            double(torch.ones(side))
    assert len(graphs) == 16


def test_bilinear_by_matrices_is_pytorchs():
    x = torch.randn(2, 3, 5, 8)
    expected = torch.nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True)(x)
    assert torch.allclose(unet.bilinear(x), expected, atol=1e-5)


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
    image, masks = data.synthetic_heart("new", (64, 64))[0], []
    for where in ("cuda", "cpu"):  # against the truth, one image's Dice varies too much by seed
        Image.fromarray((255 * image).astype(np.uint8)).save(f"{where}.png")
        script.main(f"--predict {where}.png --out out --device {where}".split())
        masks.append(np.asarray(Image.open(f"out/predictions/{where}.png")))
    assert masks[0].any() and metrics.mean_dice(*masks) > 0.97


@needs_cuda
@pytest.mark.parametrize("compiled", [False, True])
def test_cuda_losses_and_gradients_are_the_cpus(compiled):
    net, X = unet.UNet(1, 3, 8, dropout=False), torch.rand(4, 1, 64, 96)
    Y = (3 * X[:, 0]).byte()

    def gradients(where):
        device.place(net, where, bfloat16=False).zero_grad()
        Q, _, shallow = net.features(X.to(where))
        f, labels = shallow[:, 0], Y.to(where)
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
