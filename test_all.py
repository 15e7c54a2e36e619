"""Every test. They need no data set: each makes its own tensors and files."""

import collections
import copy
import csv
import dataclasses
import gzip
import http.server
import io
import itertools
import json
import math
import re
import shutil
import subprocess
import sys
import threading
import time
import unicodedata
import zipfile
from pathlib import Path

import h5py
import nibabel
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFilter
from scipy import ndimage, stats

import data
import dsal
import files
import metrics
import plots
import run
import sadt
import unet
from benchmarks import reproduce
from files import InputError
from metrics import IGNORE, seg_loss

HERE = Path(__file__).parent
CPU = torch.device("cpu")
needs_crf = pytest.mark.skipif(
    not dsal.importlib.util.find_spec("pydensecrf"), reason="pydensecrf2 is not installed"
)
seeded = settings(derandomize=True, deadline=None, max_examples=40, database=None)

TINY = "--size 32 --width 2 --batch 4 --device cpu".split()
SHORT = {
    sadt: [*TINY, *"--pretrain-steps 3 --steps 5".split()],
    dsal: [*TINY, *"--steps 4 --round-steps 2 --rounds 2 --k-strong 2 --no-crf".split()],
}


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


def splits_of(root):
    found = data.find("folder", Path(root), 0, 0.3)
    return {case.name: split for split, cases in found.items() for case in cases if case.labelled}


def config(script, *flags):
    return run.parse(script.Config, script.preset, "isic2017", flags)


# Losses ------------------------------------------------------------------------------------------


def literal_seg_loss(logits, labels, mask):
    p = logits.double().softmax(dim=1)
    pixels = [tuple(i) for i in mask.nonzero().tolist()]
    cross_entropy = -sum(math.log(p[b, int(labels[b, y, x]), y, x]) for b, y, x in pixels)
    dice = 0
    for c in range(logits.shape[1]):
        both = sum(float(p[b, c, y, x]) for b, y, x in pixels if labels[b, y, x] == c)
        squares = sum(float(p[b, c, y, x]) ** 2 + int(labels[b, y, x] == c) for b, y, x in pixels)
        dice += (1 - (2 * both + 1e-10) / (squares + 1e-10)) / logits.shape[1]
    return (cross_entropy / len(pixels) + dice) / 2


def random_labels(*shape, classes=3):
    return torch.randint(classes, shape, dtype=torch.uint8)


def test_seg_loss_is_its_definition():
    logits, labels, mask = (
        torch.randn(2, 3, 5, 6),
        random_labels(2, 5, 6),
        torch.rand(2, 5, 6) < 0.6,
    )
    assert seg_loss(logits, labels, mask) == pytest.approx(literal_seg_loss(logits, labels, mask))


def test_logits_outside_the_mask_do_not_matter():
    logits, labels = torch.randn(2, 3, 5, 6, requires_grad=True), random_labels(2, 5, 6)
    mask = torch.rand(5, 6) < 0.5
    loss = seg_loss(logits, labels, mask)
    assert seg_loss(logits + 9 * torch.randn_like(logits) * ~mask, labels, mask) == loss
    loss.backward()
    assert not logits.grad[..., ~mask].any() and logits.grad[..., mask].all()


@pytest.mark.parametrize("kept", [False, True])
@pytest.mark.parametrize("scale", [1, 200])
def test_an_empty_mask_or_an_absent_class_stays_finite(kept, scale):
    logits = (scale * torch.randn(2, 3, 4, 4)).requires_grad_()
    loss = seg_loss(logits, random_labels(2, 4, 4, classes=1), torch.full((4, 4), kept))
    loss.backward()
    assert loss.isfinite() and logits.grad.isfinite().all()


# Scores ------------------------------------------------------------------------------------------


def medpy_distances(a, b, spacing):
    """MedPy's definition: eroded by face neighbours, then an exact distance transform."""
    surface_a, surface_b = (mask & ~ndimage.binary_erosion(mask) for mask in (a, b))
    return ndimage.distance_transform_edt(~surface_b, sampling=spacing)[surface_a]


@seeded
@given(st.lists(st.integers(1, 9), min_size=2, max_size=3), st.integers(0, 999), st.booleans())
def test_scores_equal_their_definitions(shape, seed, spaced):
    rng = np.random.default_rng(seed)
    a, b = rng.random((2, *shape)) < rng.uniform(0.05, 0.95)
    a.flat[rng.integers(a.size)] = b.flat[rng.integers(b.size)] = True
    spacing = rng.uniform(0.5, 9, len(shape)).tolist() if spaced else None
    there, back = medpy_distances(a, b, spacing), medpy_distances(b, a, spacing)
    assert metrics.dice(a, b) == pytest.approx(2 * (a & b).sum() / (a.sum() + b.sum()))
    assert metrics.jaccard(a, b) == pytest.approx((a & b).sum() / (a | b).sum())
    assert metrics.hd95(a, b, spacing) == pytest.approx(np.percentile([*there, *back], 95))
    assert metrics.asd(a, b, spacing) == pytest.approx(there.mean())


def test_scores_of_empty_masks():
    some, none = disc((30, 40)), np.zeros((30, 40), bool)
    for pair in ((none, some), (some, none)):
        assert (metrics.dice(*pair), metrics.hd95(*pair), metrics.asd(*pair, 2)) == (0, 50, 100)
    assert (metrics.jaccard(none, none), metrics.hd95(none, none)) == (1, 0)


def test_a_missed_class_counts_in_the_mean_and_an_absent_one_does_not():
    truth = np.zeros((1, 30, 40), np.uint8)
    truth[0, 2:9, 2:9], truth[0, 12:20, 12:20] = 1, 2
    rows = list(run.score_case(truth * (truth == 1), truth, None, classes=4, full=True))
    assert run.average(rows) == dict(dice=50, jaccard=50, hd95=25, asd=25, missed=1)


def test_enlarge_is_the_argmax_of_resized_probabilities():
    probs = torch.randn(2, 4, 6, 8).softmax(dim=1)
    expected = F.interpolate(probs, (21, 17), mode="bilinear").argmax(dim=1)
    assert np.array_equal(run.enlarge(probs, (2, 21, 17)), expected)


# Networks and batches ----------------------------------------------------------------------------


def test_unet_has_the_size_of_bcps():
    # BCP's has 1,813,764, with 1,472 biases that the BatchNorm after each cancels.
    assert sum(p.numel() for p in unet.UNet(1, 4).parameters()) == 1_813_764 - 1472


@pytest.mark.parametrize("size", [(32, 32), (48, 80), (64, 112)])
def test_a_folded_unet_takes_every_multiple_of_16(size):
    logits, deep, shallow = unet.UNet(3, 4, 2, fold=True).features(torch.rand(2, 3, *size))
    for side, maps in {1: logits, 2: shallow, 8: deep}.items():
        assert [side * n for n in maps.shape[2:]] == list(size)


def test_muon_is_pytorchs_on_flattened_kernels_and_adamw_elsewhere():
    ours = run.place(unet.UNet(1, 2, 4), CPU, bfloat16=False)
    theirs, muon = copy.deepcopy(ours), run.Muon(ours, weight_decay=0.1)
    kernel, start = ours.trunk.down[1][0].weight, theirs.trunk.down[1][0].weight.flatten(1).detach()
    flat = torch.nn.Parameter(start.clone())
    options = dict(lr=1e-3 * muon.RATE, weight_decay=0.1, momentum=0.9, ns_steps=4)
    others = torch.optim.AdamW(theirs.parameters(), weight_decay=0.1)
    optimizers = muon, torch.optim.Muon([flat], **options), others
    for _ in range(3):
        for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        flat.grad = kernel.grad.flatten(1).clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (kernel.flatten(1) - flat).norm() < 0.05 * (flat - start).norm()  # theirs is bfloat16
    assert torch.allclose(ours.head.weight, theirs.head.weight)
    assert torch.allclose(next(ours.parameters()), next(theirs.parameters()))


def test_dropout_drops_its_share_and_keeps_the_mean():
    out = unet.Dropout(0.3)(torch.ones(3, 5, 101, 99))
    assert (out == 0).float().mean() == pytest.approx(0.3, abs=0.005)
    assert out.mean() == pytest.approx(1, abs=0.01)


def test_bfloat16_and_channels_last_change_the_output_only_by_rounding():
    net, x = unet.UNet(1, 3, 4).eval(), torch.rand(2, 1, 32, 48)
    fast = run.place(copy.deepcopy(net), CPU, bfloat16=True)
    assert torch.allclose(fast(x), net(x), atol=0.02) and fast(x).dtype == torch.float32
    assert all(m.dtype == torch.bfloat16 and m.stride(1) == 1 for m in fast.features(x)[1:])


def test_augmentation_moves_labels_with_their_images():
    labels = torch.from_numpy(disc((32, 48), (12, 15), 8)).byte().repeat(64, 1, 1)
    images, moved = data.augment(labels[:, None].half(), labels, "all", 20, 0.3)
    assert ((images[:, 0] > 0.5) == moved).float().mean() > 0.995
    assert len(moved.unique(dim=0)) > 50


@pytest.mark.parametrize("flips, count", [("none", 1), ("horizontal", 2), ("all", 5)])
def test_flips_move_pixels_exactly(flips, count):
    labels = random_labels(1, 16, 16, classes=60).repeat(200, 1, 1)
    moved = data.augment(labels[:, None].half(), labels, flips, 0, 0)[1].unique(dim=0)
    allowed = [labels[0], *(labels[0].flip(1).rot90(k) for k in range(4))][:count]
    assert {str(x.tolist()) for x in moved} == {str(x.tolist()) for x in allowed}


@pytest.mark.parametrize("flips", ["none", "horizontal", "all"])
def test_views_are_the_flips_of_training_each_undone(flips):
    image, seen = random_labels(1, 1, 16, 16, classes=60).float(), []
    mean = data.over_views(lambda x: seen.append(x[0]) or 2 * x, image, flips)
    assert torch.equal(mean, 2 * image)
    trained = data.augment(image.repeat(200, 1, 1, 1), None, flips, 0, 0)[0].round()
    assert torch.equal(torch.stack(seen).unique(dim=0), trained.unique(dim=0))


def test_one_region_joins_classes_and_slices():
    mask = np.array([[[1, 0, 0, 3, 3]], [[2, 0, 0, 0, 0]], [[2, 0, 1, 0, 0]]], np.uint8)
    encoding = data.Encoding((32, 32), "min-max", 1, None, one_region=True)
    assert np.array_equal(encoding.tidy(mask), mask * [1, 0, 0, 0, 0])
    assert not encoding.tidy(0 * mask).any()
    assert np.array_equal(dataclasses.replace(encoding, one_region=False).tidy(mask), mask)


def test_rotation_is_rigid_on_a_non_square_image():
    labels = torch.from_numpy(disc((48, 96), (23.5, 47.5), 18)).byte().repeat(40, 1, 1)
    moved = data.augment(labels[:, None].half(), labels, "none", 90, 0)[1]
    assert 0 < (moved != labels).float().mean(dim=(1, 2)).max() < 0.02


def test_largest_components_by_hand_and_on_the_device():
    labels = torch.tensor([[[1, 0, 0, 1], [0, 0, 1, 0], [2, 0, 0, 0], [0, 0, 2, 2]]]).byte()
    assert data.largest_components(labels, 3).tolist() == [
        [[0, 0, 0, 1], [0, 0, 1, 0], [0, 0, 0, 0], [0, 0, 2, 2]]
    ]
    snake = torch.zeros(1, 64, 64, dtype=torch.uint8)
    snake[0, ::2], snake[0, 1::4, -1], snake[0, 3::4, 0] = 1, 1, 1
    noise = [random_labels(4, 64, 64, classes=c) for c in (1, 2, 3, 4)]
    labels = torch.cat([snake, snake.mT, snake.flip(1), *noise])
    expected = data.largest_components(labels, 4)
    assert torch.equal(data.largest_components_on_device(labels, 4), expected)


# SADT's equations --------------------------------------------------------------------------------


def test_sadt_m_cut_is_one_box_of_two_thirds():
    masks = [sadt.cut_mask(torch.empty(1, 1, 256, 256), 2 / 3) for _ in range(5)]
    for mask in masks:
        assert (~mask).any(dim=0).sum() == (~mask).any(dim=1).sum() == 170
        assert (~mask).sum() == 170 * 170
    assert not torch.equal(masks[0], masks[1])


def test_sadt_eq1_copy_paste():
    X_l, X_u = torch.rand(2, 4, 1, 9, 9)
    M_cut = sadt.cut_mask(X_l, 2 / 3)
    M, (X_i, X_j), (X_p, X_q) = M_cut.float(), X_l.chunk(2), X_u.chunk(2)
    X_in, X_out = sadt.bidirectional(X_l, X_u, M_cut).chunk(2)
    assert torch.equal(X_in, X_j * M + X_p * (1 - M))
    assert torch.equal(X_out, X_q * M + X_i * (1 - M))


def mixed_batch(t=0):
    """A batch whose "images" are the teacher's logits, so that its pseudo-labels are known."""
    X_l, X_u = torch.randn(2, 4, 3, 9, 9)
    Y_l = random_labels(4, 9, 9)
    return (
        Y_l,
        X_u,
        sadt.mix(sadt.Config(steps=10, beta_0=0.2), torch.nn.Identity(), X_l, Y_l, X_u, t),
    )


def test_sadt_eq2_labels():
    Y_l, X_u, mixed = mixed_batch()
    M, (Y_i, Y_j), (Y_p, Y_q) = mixed.M_cut.long(), Y_l.chunk(2), X_u.argmax(dim=1).chunk(2)
    F_p, F_q = sadt.entropy_filter(X_u.softmax(dim=1), 0.2).long().chunk(2)
    Y_in = Y_j * M + Y_p * ((1 - M) * F_p)
    Y_out = Y_q * (M * F_q) + Y_i * (1 - M)
    used = torch.cat([M + (1 - M) * F_p, M * F_q + (1 - M)]).bool()
    assert torch.equal(mixed.Y.long(), torch.cat([Y_in, Y_out]).masked_fill(~used, IGNORE))


def test_sadt_eq3_eq4_partial_loss():
    _, _, mixed = mixed_batch()
    Q = torch.randn(4, 3, 9, 9)
    (Q_in, Q_out), (Y_in, Y_out) = Q.chunk(2), mixed.Y.chunk(2)
    M, (F_p, F_q) = mixed.M_cut.expand(2, 9, 9), (mixed.Y_kept != IGNORE).chunk(2)
    L_in = literal_seg_loss(Q_in, Y_in, M) + 0.5 * literal_seg_loss(Q_in, Y_in, ~M & F_p)
    L_out = literal_seg_loss(Q_out, Y_out, ~M) + 0.5 * literal_seg_loss(Q_out, Y_out, M & F_q)
    assert sadt.partial_loss(Q, mixed.Y, mixed.M_cut, 0.5) == pytest.approx(L_in + L_out)
    real, pseudo = torch.cat([M, ~M]), torch.cat([~M & F_p, M & F_q])
    pooled = 2 * literal_seg_loss(Q, mixed.Y, real) + literal_seg_loss(Q, mixed.Y, pseudo)
    assert sadt.pooled_partial_loss(Q, mixed.Y, mixed.M_cut, 0.5) == pytest.approx(pooled)


def sadt_losses(cfg, device=CPU):
    student = run.place(
        sadt.Network(dataclasses.replace(cfg, width=2), 1, 3),
        device,
        bfloat16=device.type == "cuda",
    ).eval()
    teacher = copy.deepcopy(student).requires_grad_(False)
    images = torch.rand(4, 1, 32, 32, device=device)
    labels = torch.randint(3, (4, 32, 32), device=device, dtype=torch.uint8)

    def step():
        X_l, Y_l = data.augment(images[data.draw(4, 4, device)], labels, "all", 20, cfg.zoom)
        mixed = sadt.mix(cfg, teacher.unet, X_l, Y_l, images, 0)
        return mixed, sadt.total_loss(cfg, student, teacher, X_l, Y_l, mixed)

    return student, teacher, step


def test_sadt_eq5_the_student_sees_the_mixed_images():
    student, teacher, step = sadt_losses(sadt.Config(patch=4))
    mixed, losses = step()
    assert list(losses) == ["L_part", "L_sup", "L_contra"]
    expected = sadt.partial_loss(student.unet(mixed.X), mixed.Y, mixed.M_cut, 0.5)
    assert losses["L_part"].item() == pytest.approx(expected.item())
    losses["L_contra"].backward()
    assert all(p.grad.any() for p in [*student.projectors.parameters(), next(student.parameters())])
    assert all(p.grad is None for p in teacher.parameters())


def test_sadt_eq6_contrastive_loss():
    f, f_teacher = torch.randn(2, 2, 7, 5)
    labels = random_labels(2, 7)
    labels[0, 3] = IGNORE
    terms = []
    for n, i in itertools.product(range(2), range(7)):
        V = [j for j in range(7) if labels[n, j] != IGNORE]
        d = [math.exp(F.cosine_similarity(f[n, i], other, dim=0) / 0.5) for other in f_teacher[n]]
        if i in V:
            negatives = sum(d[k] for k in V if labels[n, k] != labels[n, i])
            positives = [j for j in V if labels[n, j] == labels[n, i]]
            terms.append(np.mean([-math.log(d[j] / (d[j] + negatives)) for j in positives]))
    assert sadt.contrastive_loss(f, f_teacher, labels, 0.5) == pytest.approx(np.mean(terms), 1e-5)
    for uniform in (0, IGNORE):
        loss = sadt.contrastive_loss(f, f_teacher, torch.full_like(labels, uniform), 0.5)
        assert loss == pytest.approx(0, abs=1e-6)


def test_sadt_eq6_patches_cross_the_batch_and_hold_several_classes():
    labels = torch.zeros(2, 16, 16, dtype=torch.uint8)
    labels[1, 4:8, 8:12], labels[0, :2, :2] = 1, IGNORE  # each image alone has one class there
    position = torch.arange(512.0).view(2, 1, 16, 16)
    features, patch = sadt.sample_patches([position], labels, h=4, count=1)
    assert torch.equal(features[0, :, 0], position[:, 0, 4:8, 8:12].flatten())
    assert torch.equal(patch[0], labels[:, 4:8, 8:12].flatten())
    labels[1, 5, 9] = 2
    features, _ = sadt.sample_patches([position], labels, h=4, count=1, cross_batch=False)
    assert torch.equal(features[0, :, 0], position[1, 0, 4:8, 8:12].flatten())


def test_sadt_l_pre():
    X, Y, everywhere = torch.randn(4, 3, 6, 6), random_labels(4, 6, 6), torch.ones(6, 6, 6).bool()
    torch.manual_seed(1)
    M = sadt.cut_mask(X, 2 / 3)
    X_mix, Y_mix = X[:2] * M + X[2:] * ~M, Y[:2] * M + Y[2:] * ~M
    torch.manual_seed(1)
    assert sadt.pretrain_loss(sadt.Config(), torch.nn.Identity(), X, Y) == pytest.approx(
        literal_seg_loss(X, Y, everywhere[:4]) + literal_seg_loss(X_mix, Y_mix, everywhere[:2])
    )


@pytest.mark.parametrize("one_pair, i, j", [(False, [0, 1], [2, 3]), (True, [0], [2])])
def test_sadt_l_sup_joins_labelled_and_mixed(one_pair, i, j):
    cfg = sadt.Config(width=2, lambda_d=0, lambda_s=0, one_pair=one_pair)
    student, X, Y = (
        sadt.Network(cfg, 1, 3).eval(),
        torch.rand(4, 1, 16, 16),
        random_labels(4, 16, 16),
    )
    mixed = sadt.mix(cfg, student.unet, X, Y, torch.rand_like(X), 0)
    X_sup, Y_sup = (torch.cat([Z[i + j], Z[i] * mixed.M_cut + Z[j] * ~mixed.M_cut]) for Z in (X, Y))
    expected = literal_seg_loss(student.unet(X_sup).detach(), Y_sup, torch.ones_like(Y_sup))
    L_sup = sadt.total_loss(cfg, student, student, X, Y, mixed)["L_sup"]
    assert L_sup.item() == pytest.approx(expected, 1e-5)


def test_sadt_entropy_filter_drops_the_least_sure():
    probs = torch.randn(2, 3, 10, 10).softmax(dim=1)
    H = -(probs * probs.log()).sum(dim=1)
    kept = sadt.entropy_filter(probs, 0.2)
    assert kept.sum() == 160 and H[kept].max() < H[~kept].min()
    assert sadt.entropy_filter(probs, 0).all() and sadt.entropy_filter_per_class(probs, 0).all()
    kept = sadt.entropy_filter_per_class(probs, 0.2)
    assert kept[probs.argmax(dim=1) == 0].all()
    for c in (1, 2):
        assert kept[probs.argmax(dim=1) == c].float().mean() == pytest.approx(0.8, abs=0.03)


@pytest.mark.parametrize("t, share", [(0, 0.2), (5, 0.1), (10, 0.0)])
def test_sadt_beta_t_falls_linearly(t, share):
    assert (mixed_batch(t)[2].Y_kept == IGNORE).float().mean() == pytest.approx(share, abs=0.005)


def test_sadt_ema_update():
    student, teacher, x = unet.UNet(1, 2, 2), unet.UNet(1, 2, 2), torch.rand(2, 1, 32, 32)
    student(x)  # moves BatchNorm's statistics
    expected = 0.9 * teacher.head.weight + 0.1 * student.head.weight
    sadt.ema_update(teacher, student, 0.9)
    assert torch.allclose(teacher.head.weight, expected, atol=1e-7)
    sadt.ema_update(teacher, student, 0)
    assert torch.equal(teacher.eval()(x), student.eval()(x))


def test_sadt_pool_applies_from_none_to_k(monkeypatch):
    f = torch.rand(8, 16, 8)
    for perturbation in sadt.POOL:
        assert torch.equal(perturbation(f, 0), f) and not torch.equal(perturbation(f, 0.4), f)
    monkeypatch.setattr(sadt, "POOL", [lambda f, s, n=n: f + [n] for n in range(4)])
    drawn = {tuple(sadt.perturb([], 2)) for _ in range(400)}
    assert drawn == {p for size in range(3) for p in itertools.permutations(range(4), size)}
    assert sadt.perturb([], 2, fixed=True) == [0, 1]


def test_sadt_schedule():
    rates = [sadt.learning_rate(sadt.Config(), progress) for progress in (0, 0.5, 1)]
    assert rates == pytest.approx([0.01, 0.001 + 0.009 * 0.5**0.9, 0.001])


@pytest.mark.parametrize("preset", ["paper", "fast"])
def test_sadt_step_never_reads_a_value_back_from_the_device(preset):
    # A meta tensor has no values, so .item(), .cpu() or a boolean index would raise here.
    step = sadt_losses(config(sadt, "--data", "acdc", "--preset", preset), torch.device("meta"))[2]
    assert sum(step()[1].values()).is_meta


# DSAL's equations --------------------------------------------------------------------------------


def test_dsal_eq1_head_loss():
    logits, labels = torch.randn(2, 2, 4, 4), random_labels(2, 4, 4, classes=2)
    p = logits.softmax(dim=1)[:, 1]
    binary = -(labels * p.log() + (1 - labels) * (1 - p).log()).mean()
    assert dsal.head_loss(dsal.Config(loss="cross-entropy"), logits, labels) == pytest.approx(
        float(binary)
    )
    both = literal_seg_loss(logits, labels, torch.ones(2, 4, 4))
    assert dsal.head_loss(dsal.Config(), logits, labels) == pytest.approx(2 * both - float(binary))
    each = [dsal.head_loss(dsal.Config(), logits[[n]], labels[[n]]).item() for n in range(2)]
    per_image = dsal.head_loss(dsal.Config(dice_per_image=True), logits, labels)
    assert per_image == pytest.approx(np.mean(each))


def test_dsal_eq2_weights_the_quarter_size_head_least():
    heads = unet.DSUNet(1, 3, 2).heads(torch.rand(2, 1, 32, 48))
    labels = random_labels(2, 32, 48)
    L_l, L_m, L_f = (dsal.head_loss(dsal.Config(), head, labels) for head in heads)
    assert dsal.deep_loss(dsal.Config(), heads, labels) == 0.1 * L_l + 0.3 * L_m + 0.6 * L_f
    for head, block in zip(heads, (4, 2, 1), strict=True):
        assert torch.equal(head[..., ::block, :], head[..., block - 1 :: block, :])


def test_dsal_smooth_heads_are_the_blocks_interpolated():
    x, heads = torch.rand(2, 1, 32, 48), []
    for smooth in (False, True):
        torch.manual_seed(0)
        nets = dsal.make_networks(dsal.Config(width=2, smooth_heads=smooth), channels=1, classes=3)
        heads.append(nets.eval().members[0].heads(x))
    for blocks, smooth, k in zip(*heads, (4, 2, 1), strict=True):
        small = blocks[..., ::k, ::k].detach().numpy()
        expected = ndimage.zoom(small, (1, 1, k, k), order=1, mode="nearest", grid_mode=True)
        assert smooth.detach().numpy() == pytest.approx(expected, abs=1e-5)


def test_dsal_mean_dsc_by_hand():
    lower, middle, final = np.array([[1, 1, 0, 0], [1, 1, 1, 3], [0, 1, 1, 0]])
    assert dsal.mean_dsc(lower, middle, final) == pytest.approx((1 / 2 + (4 / 5 + 0) / 2) / 2)


def test_dsal_eq3_confidence():
    P = torch.randn(1, 2, 5, 6).softmax(dim=1)
    assert dsal.confidence(P) == pytest.approx((P[:, 1] - 0.5).abs().mean())
    assert dsal.confidence(torch.full((1, 4, 2, 2), 0.25)) == 0


def test_dsal_eq4_threshold_is_the_top_bins_edge():
    scores = np.random.default_rng(0).uniform(0.3, 0.5, 50).tolist()
    assert dsal.confidence_threshold(scores, 10) == pytest.approx(np.histogram(scores, 10)[1][-2])


def test_dsal_selection_and_the_missed_lesion():
    cases = dict(
        a=(0.2, 0.5), b=(0.5, 0.1), c=(0.99, 0.2), d=(0.8, 0.49), e=(0.9, 0.48), miss=(1, 9)
    )
    scores = {
        name: dict(mean_dsc=m, confidence=c, mask=np.array([name != "miss"]))
        for name, (m, c) in cases.items()
    }
    cfg = dsal.Config(k_strong=2, k_weak=5)
    chosen = dsal.select(cfg, scores, empty_first=False)
    assert (chosen["strong"], chosen["weak"]) == (["a", "b"], ["e", "d"])
    assert dsal.select(cfg, scores, empty_first=True)["strong"] == ["miss", "a"]
    assert dsal.select(dataclasses.replace(cfg, bins=1), scores, False)["weak"] == ["c", "e", "d"]


SOME_CRF = dict(
    spatial_sigma=2,
    spatial_weight=1,
    bilateral_sigma=6,
    intensity_sigma=30,
    bilateral_weight=3,
    floor=0.01,
    steps=3,
)


def crf_problem():
    rng, truth = np.random.default_rng(0), disc((14, 22), (6, 8), 5)
    p = (0.35 + 0.3 * truth + rng.normal(0, 0.2, truth.shape)).clip(0.02, 0.98)
    return (truth + rng.normal(0, 0.05, truth.shape))[None], np.stack([1 - p, p]), truth


@needs_crf
def test_dsal_eq5_eq6_eq7_crf_against_brute_force_mean_field():
    image, P, _ = crf_problem()
    position = np.indices(P.shape[1:]).reshape(2, -1).T
    grey = (255 * (image - image.min()) / np.ptp(image)).reshape(-1, 1)
    pairwise = 0
    for weight, f in ((1, position / 2), (3, np.hstack([position / 6, grey / 30]))):
        k = np.exp(-((f[:, None] - f) ** 2).sum(axis=2) / 2)
        pairwise += weight * k / np.sqrt(np.outer(k.sum(1), k.sum(1)))  # as the library normalises
    Q = unary = P.reshape(2, -1).T
    for _ in range(3):
        Q = unary * np.exp(-pairwise @ (1 - Q))  # mu is 1 between different labels
        Q /= Q.sum(axis=1, keepdims=True)
    expected = Q.argmax(axis=1).reshape(P.shape[1:])
    assert (dsal.dense_crf(image, P, SOME_CRF) != expected).sum() <= 2
    assert (P.argmax(axis=0) != expected).sum() > 50


@needs_crf
def test_crf_takes_any_array_and_looks_at_the_image():
    image, P, truth = crf_problem()
    clean = dsal.dense_crf(image.astype("f"), P.astype("f"), SOME_CRF)
    assert np.array_equal(
        dsal.dense_crf(np.asfortranarray(image), np.asfortranarray(P), SOME_CRF), clean
    )
    assert np.array_equal(dsal.dense_crf(image * 255 + 7, P, SOME_CRF), clean)
    turned = dsal.dense_crf(image.swapaxes(1, 2), P.swapaxes(1, 2), SOME_CRF)
    assert (turned.T != clean).sum() <= 2
    blind = dsal.dense_crf(np.zeros_like(image), P, SOME_CRF)
    assert metrics.dice(clean, truth) > 0.95 > 0.8 > metrics.dice(blind, truth)


def test_dsal_majority_vote_and_fluctuation():
    assert dsal.majority_vote(np.array([[0, 1, 2], [0, 3, 0], [3, 3, 2]])).tolist() == [0, 3, 2]
    crfs = dsal.fluctuate({"w": 10.0}, 500, 0.05, np.random.default_rng(0))
    drawn = [crf["w"] for crf in crfs]
    assert (drawn[0], np.mean(drawn), np.std(drawn)) == pytest.approx((10, 10, 0.5), abs=0.06)


@needs_crf
def test_dsal_search_mends_noise_and_leaves_the_perfect_alone():
    image, P, truth = crf_problem()
    cfg = dsal.Config(crf_trials=12, crf_members=3)
    for P_given, wanted in ((P, truth), (P, P.argmax(axis=0))):
        crfs = dsal.search_crfs(cfg, image[None], P_given[None], wanted[None])
        vote = dsal.majority_vote(dsal.opinions(image[None], P_given[None], crfs))[0]
        assert len(crfs) == 3 and metrics.dice(vote, wanted) > 0.95


def test_dsal_greedy_rounds_recentre_on_the_best_member(monkeypatch):
    centres, right = [], np.ones((1, 2, 2), np.uint8)

    def fluctuate(centre, *_):
        centres.append(centre)
        return [{"good": len(centres) > 1}, {"good": len(centres) > 1}, {"good": True, "best": 1}]

    monkeypatch.setattr(dsal, "fluctuate", fluctuate)
    monkeypatch.setattr(
        dsal, "opinions", lambda _, P, crfs: np.array([right * c.get("good", 0) for c in crfs])
    )
    crfs = dsal.search_crfs(dsal.Config(crf_trials=1), right, right, right)
    assert centres[1:] == [{"good": True, "best": 1}] and all(crf["good"] for crf in crfs)


def test_dsal_baseline_uncertainties():
    nets = unet.Committee(3, channels=1, classes=3, width=2, batch_norm=True).eval()
    x = torch.rand(2, 1, 32, 32)
    P = torch.stack([net(x).softmax(dim=1) for net in nets.members])
    mean = P.mean(dim=0)
    assert torch.allclose(dsal.entropy_of_mean(nets, x), -(mean * mean.log()).sum(dim=1), atol=1e-5)
    divergence = (P * (P / mean).log()).sum(dim=2).mean(dim=0)
    assert torch.allclose(dsal.jensen_shannon(nets, x), divergence, atol=1e-5)
    before = nets(x)
    assert dsal.dropout_variance(nets, x).max() > 0 and torch.equal(nets(x), before)


def test_dsal_rsna_learning_rate_drops_at_most_twice():
    cfg, stall = dsal.Config(lr=1, lr_patience=2), lambda best: [best, 0, 0]
    histories = (
        [1, 0],
        stall(1),
        stall(1) + [0],
        stall(1) + stall(2),
        stall(1) + stall(2) + stall(3),
    )
    assert [dsal.learning_rate(cfg, 0.5, h) for h in histories] == pytest.approx(
        [1, 0.1, 0.1, 0.01, 0.01]
    )


# Named data sets and their splits ----------------------------------------------------------------


def made_up(count):
    return [files.Case(f"x{n}", Path("image"), Path("mask"), True) for n in range(count)]


@pytest.mark.parametrize("ratio, labelled", [(0.05, 91), (0.1, 181), (1, 1765)])
def test_isic_2018_split_of_sadt(ratio, labelled):
    splits = data.semi_supervised("isic2018", data._hold_out(made_up(2594), 0.3, 0), ratio)
    sizes = {split: len(cases) for split, cases in splits.items()}
    assert sizes == dict(labelled=labelled, unlabelled=1765 - labelled, val=50, test=779)
    assert len({case.name for cases in splits.values() for case in cases}) == 2594
    assert not any(case.mask for case in splits["unlabelled"])


@pytest.mark.parametrize(
    "source, total, share, sizes",
    [("isic2017", 2000, 0.2, (540, 1000, 60, 400)), ("rsna", 189, 50 / 189, (8, 129, 2, 50))],
)
def test_paper_splits_of_dsal(source, total, share, sizes):
    initial = config(dsal, "--data", source).initial
    splits = data.active(data._hold_out(made_up(total), share, 0), initial, human=False)
    assert tuple(map(len, splits.values())) == sizes
    assert len({case.name for cases in splits.values() for case in cases}) == total


@pytest.fixture(scope="module")
def acdc(tmp_path_factory):
    """Both layouts, with the real download's quirks, and 2 slices of 8 x 10 to a frame."""
    root = tmp_path_factory.mktemp("acdc")
    (root / "h5/data/slices").mkdir(parents=True)
    for n, frame in itertools.product(range(1, 101), (1, 2)):
        image = np.random.default_rng([n, frame]).integers(5, 900, (2, 8, 10)).astype(np.int16)
        labels = (image % 4).astype(np.uint8)
        stem = f"{root}/nifti/database/training/patient{n:03}/patient{n:03}"
        number = 4 + 7 * (frame - 1) if n == 90 else frame**3
        save(f"{stem}_frame{number:02}.nii.gz", image)
        save(f"{stem}_frame{number:02}_gt.nii.gz", labels)
        Path(f"{stem}_4d.nii.gz").touch()
        with h5py.File(root / f"h5/data/patient{n:03}_frame0{frame}.h5", "w") as file:
            file["image"], file["label"] = (image - image.min()) / np.ptp(image), labels
        (root / f"h5/data/patient{n:03}_frame0{frame}_slice_1.h5").touch()
    twin = root / "nifti/database/training/patient099/patient099_frame01.nii"
    twin.write_bytes(gzip.decompress(twin.with_suffix(".nii.gz").read_bytes()))
    return root


def test_acdc_is_split_by_patient_and_both_layouts_agree(acdc):
    loaded = []
    for layout in ("nifti", "h5"):
        found = data.find("acdc", acdc / layout, 0, 0.3)
        splits = data.semi_supervised("acdc", found, 0.05)
        patients = {s: {int(case.name[7:10]) for case in cases} for s, cases in splits.items()}
        assert patients["labelled"] == {99, 38, 50}
        assert [len(p) for p in patients.values()] == [3, 67, 10, 20]
        assert set().union(*patients.values()) == set(range(1, 101))
        assert len(data.semi_supervised("acdc", found, 0.1)["labelled"]) == 14
        splits = {split: cases[:6] for split, cases in splits.items()}
        loaded.append(data.load(splits, (32, 32), "min-max", False, CPU)[0])
        assert loaded[-1]["unlabelled"].labels == {}
    for nifti, h5 in zip(*(scans.values() for scans in loaded), strict=True):
        assert torch.allclose(nifti.images, h5.images, atol=1e-3)
        assert all(map(torch.equal, nifti.labels.values(), h5.labels.values()))


def isic_archives():
    for name, ending in zip(
        data.ISIC_FOLDERS["isic2017"], (".jpg", "_segmentation.png"), strict=True
    ):
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w") as archive:
            for n in range(12):
                pixels = scan(n)[0] if ending == ".jpg" else 255 * scan(n)[1]
                archive.write(save(f"made/x{ending}", pixels), f"{name}/ISIC_{n:07}{ending}")
            archive.writestr(f"{name}/ISIC_0000000_superpixels.png", "not a scan")
            archive.writestr(f"{name}/metadata.csv", "image_id")
        yield name, content.getvalue()


@pytest.mark.parametrize("says_length", [True, False])
def test_a_cut_download_never_passes_for_a_whole_one(monkeypatch, says_length):
    archives, asked = dict(isic_archives()), []

    class Host(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path[1:])
            content = archives[asked[-1]]
            self.send_response(200)
            if says_length:
                self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content[:-200] if len(asked) == 2 else content)

    with http.server.HTTPServer(("127.0.0.1", 0), Host) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        addresses = [(name, f"http://127.0.0.1:{server.server_port}/{name}") for name in archives]
        monkeypatch.setitem(data.ARCHIVES, "isic2017", addresses)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert "cut short" in refusal(sadt, "--data", "isic2017", "--download")
        masks = data.ISIC_FOLDERS["isic2017"][1]  # as a kill -9 while unpacking would leave it
        for n in range(5):
            name = f".partial-{masks}/content/{masks}/ISIC_{n:07}_segmentation.png"
            save(f"datasets/isic2017/{name}", scan(n)[1])
        assert "--download" in refusal(sadt, "--data", "isic2017")
        assert train(sadt, "--data", "isic2017", "--download", "--ratio", 0.5)["labelled"] == 4
        server.shutdown()
    images, masks = archives
    assert asked == [images, masks, masks]


# Files as users save them ------------------------------------------------------------------------


def as_classes(*paths):
    masks = [files.read_mask(path) for path in paths]
    legend = files.Legend.of(masks)
    return legend, [legend.classes(mask)[0] for mask in masks]


def with_palette(indices, colours):
    picture = Image.fromarray(indices.astype(np.uint8))
    picture.putpalette(np.ravel(colours).tolist())
    return picture


def white(mask):
    return Image.fromarray(255 * mask)


def paint(mask, colour):
    return (mask[..., None] * colour).astype(np.uint8)


def grey_rim(mask):
    return (255 * mask + 100 * (ndimage.binary_dilation(mask) & (mask == 0))).astype(np.uint8)


BINARY_MASKS = {
    "ones.png": lambda m: m,
    "white.bmp": white,
    "white.gif": white,
    "one-bit.png": lambda m: m > 0,
    "one-bit.tif": lambda m: m > 0,
    "sixteen-bit.png": lambda m: m.astype(np.uint16) * 65535,
    "float.tif": lambda m: m.astype(np.float32),
    "palette.png": lambda m: with_palette(m, [(0, 0, 0), (128, 0, 0)]),
    "reversed-palette.png": lambda m: with_palette(1 - m, [(255, 255, 255), (0, 0, 0)]),
    "colourless-palette.png": lambda m: with_palette(m, [(0, 0, 0), (0, 0, 0)]),
    "rgb.png": lambda m: white(m).convert("RGB"),
    "rgba.png": lambda m: white(m).convert("RGBA"),
    "red.png": lambda m: paint(m, (255, 0, 0)),
    "red-on-white.png": lambda m: 255 - paint(m, (0, 255, 255)),
    "clear-layer.png": lambda m: paint(m, (0, 0, 0, 255)) + np.uint8([255, 255, 255, 0]),
    "black-on-clear.png": lambda m: paint(m, (0, 0, 0, 255)),
    "grey-rim.png": grey_rim,
    "white.jpg": white,
    "rgb.JPEG": lambda m: white(m).convert("RGB"),
}
SMOOTHED_MASKS = {
    "blurred.png": lambda m: white(m).filter(ImageFilter.GaussianBlur(1.5)),
    "lanczos.png": lambda m: white(m).resize((133, 111)).resize((48, 40), Image.Resampling.LANCZOS),
    "red.jpg": lambda m: paint(m, (255, 0, 0)),
}


@pytest.mark.parametrize("name", BINARY_MASKS | SMOOTHED_MASKS)
def test_binary_masks_in_every_form(name):
    truths = [scan(0)[1], scan(1)[1], 0 * scan(0)[1]]
    form = (BINARY_MASKS | SMOOTHED_MASKS)[name]
    legend, found = as_classes(*(save(f"{n}{name}", form(m)) for n, m in enumerate(truths)))
    assert len(legend.values) == 2
    for mask, truth in zip(found, truths, strict=True):
        if name in SMOOTHED_MASKS:  # smoothing moves the edge itself a little
            assert metrics.dice(mask, truth) > 0.97
        else:
            assert np.array_equal(mask, truth)


def test_binary_masks_in_mixed_forms(capsys):
    truth = scan(0)[1]
    names = ["ones.png", "white.jpg", "one-bit.png", "rgba.png", "grey-rim.png"]
    legend, found = as_classes(*(save(name, BINARY_MASKS[name](truth)) for name in names))
    assert legend.values == [0, 255] and all(np.array_equal(mask, truth) for mask in found)
    assert "grey-rim.png" in capsys.readouterr().err


COLOURS = np.uint8([(0, 0, 0), (0, 0, 255), (0, 255, 0), (255, 0, 0)])
CLASS_MASKS = {
    "indices": lambda m: m,
    "grey levels": lambda m: 85 * m,
    "colours": lambda m: COLOURS[m],
    "palette": lambda m: with_palette(m, COLOURS[[0, 3, 2, 1]]),
}


def three_classes(wall=4):
    return (disc(centre=(20, 38), radius=6) + 2 * disc(radius=5 + wall) + disc(radius=5)).astype(
        np.uint8
    )


@pytest.mark.parametrize("form", CLASS_MASKS)
def test_a_class_keeps_its_meaning_and_comes_back_as_it_was_saved(form):
    truths = [three_classes(), three_classes(wall=1), 3 * (three_classes() == 3).astype(np.uint8)]
    paths = [save(f"{n}.png", CLASS_MASKS[form](m)) for n, m in enumerate(truths)]
    legend, found = as_classes(*paths)
    assert all(map(np.array_equal, found, truths))
    written = files.write_mask(truths[0][None], legend, paths[0], Path("out"))
    assert np.array_equal(Image.open(written), Image.open(paths[0]))


@pytest.mark.parametrize("form", ["indices", "grey levels", "colours"])
def test_several_classes_as_jpeg_are_refused(form):
    with pytest.raises(InputError, match=r"x\.jpg.*ambiguous"):
        as_classes(save("x.jpg", CLASS_MASKS[form](three_classes(wall=7))))


def rotated_with_exif(pixels):
    picture = Image.fromarray(np.rot90(pixels))
    exif = picture.getexif()
    exif[0x0112] = 6
    return picture, {"exif": exif}


IMAGES = {
    "x.bmp": lambda p: (p, {}),
    "x.gif": lambda p: (p, {}),
    "x.TIF": lambda p: (p, {}),
    "x.jpg": lambda p: (p, {"quality": 100}),
    "rgb.png": lambda p: (Image.fromarray(p).convert("RGB"), {}),
    "rgba.png": lambda p: (Image.fromarray(p).convert("RGBA"), {}),
    "sixteen.png": lambda p: (p.astype(np.uint16) * 257, {}),
    "twelve.tif": lambda p: (p.astype(np.uint16) * 16, {}),
    "turned.png": rotated_with_exif,
    "turned.tif": rotated_with_exif,
    "turned.jpg": lambda p: (rotated_with_exif(p)[0], rotated_with_exif(p)[1] | {"quality": 100}),
    "float.nii": lambda p: (p[None].astype(np.float32) / 9 - 4, {}),
    "flat.nii.gz": lambda p: (p.astype(np.int16), {}),
    "one-frame.nii.gz": lambda p: (p[None, None], {}),
}


@pytest.mark.parametrize("name", IMAGES)
def test_images_in_every_form(name):
    clean = files.read_image(save("clean.png", scan(0)[0]), (32, 32))
    content, options = IMAGES[name](scan(0)[0])
    path = save(name, content, **options)
    assert files.measure(path).shape == (1, 40, 48)
    found = files.read_image(path, (32, 32))
    assert found.shape == clean.shape
    assert np.allclose(found, clean, atol=0.02 if "jpg" in name else 1e-6)


def test_a_messy_folder_trains_like_a_clean_one():
    folder(root="clean"), folder()
    for n, ending in enumerate(["_mask.png", "_segmentation.PNG", "_gt.png"]):
        Path(f"own/masks/c0{n}.png").rename(f"own/masks/c0{n}{ending}")
    Path("own/images/c04.png").unlink()
    save("own/images/more/c04.BMP", Image.fromarray(scan(4)[0]).convert("RGB"))
    for junk in (".DS_Store", "._c00.png", "Thumbs.db", "LICENSE.txt", "c00_superpixels.png"):
        Path("own/images", junk).write_text("junk"), Path("own/masks", junk).write_text("junk")
    train(sadt, "--data", "clean", out="a"), train(sadt, "--data", "own", out="b")
    assert same_weights("a", "b")


def test_mixed_sizes_modes_and_names_and_text_stays_text():
    folder()
    for name, pixels in {
        "=1+1 $a_$": paint(scan(0)[0], (1, 0, 0)),
        "é v1.2": np.full((90, 33), 7, np.uint8),
    }.items():
        save(f"own/images/{unicodedata.normalize('NFD', name)}.png", pixels)
        save(f"own/masks/{name}.png", np.ones(pixels.shape[:2], np.uint8))
    Path("own/test.list").write_bytes("\ufeffé v1.2\r\n\r\nimages\\=1+1 $a_$.png \r\n".encode())
    assert math.isfinite(train(sadt, "--data", "own")["test"]["dice"])
    tested = {row["case"] for row in table("out/cases.csv") if row["split"] == "test"}
    assert tested == {"'=1+1 $a_$", "é v1.2"}


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])


def oversized(path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((4000, 4000, 900))
    Path(path).write_bytes(header.binaryblock + bytes(4))


FAULTS = {
    "c15.png; is it truncated": lambda: cut(Path("own/images/c15.png")),
    "v.nii.gz; is it truncated": lambda: cut(
        save("own/images/v.nii.gz", np.random.rand(4, 40, 40))
    ),
    "stray.png has no image": lambda: save("own/masks/stray.png", scan(0)[1]),
    "c01.png is 40 x 48, but its image": lambda: save("own/masks/c01.png", scan(0)[1].T),
    "both belong to case 'c02'": lambda: save("own/images/c02.jpg", scan(0)[0]),
    "both belong to case 'c03'": lambda: save("own/masks/c03_mask.png", scan(0)[1]),
    "holds no mask": lambda: shutil.rmtree("own/masks"),
    "limit of 64 classes": lambda: save(
        "own/masks/c01.png", np.arange(1920, dtype="u2").reshape(40, 48)
    ),
    "past the limit of 64 megapixels": lambda: oversized("own/images/big.nii"),
    "t.nii has four dimensions": lambda: save("own/images/t.nii", np.zeros((2, 3, 8, 8))),
    "c01.png holds fractions": lambda: save(
        "own/masks/c01.png", scan(0)[1] / np.float32(2), format="TIFF"
    ),
    "names 'c99'": lambda: Path("own/val.list").write_text("c99"),
    "not UTF-8": lambda: Path("own/val.list").write_text("c01", encoding="utf-16"),
    "in both val.list and test.list": lambda: [
        Path(f"own/{s}.list").write_text("c01") for s in ("val", "test")
    ],
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_bad_folder_is_refused_before_training(message):
    folder(), FAULTS[message]()
    assert message in refusal(sadt, "--data", "own")
    assert not Path("runs").exists()


def test_splits_are_stable_as_masks_are_added():
    before = splits_of(folder(labelled=30, unlabelled=30))
    after = splits_of(folder(labelled=60, unlabelled=0, root="elsewhere", kind="nii"))
    assert before.items() <= after.items() and set(before.values()) == {"train", "val", "test"}


def test_lists_override_the_splits_and_keep_unlisted_cases_out():
    root = folder()
    for split, cases in dict(train="c00 c01 c02 c15", val="c03", test="c04 c16").items():
        (root / f"{split}.list").write_text("\n".join(cases.split()))
    found = {s: sorted(c.name for c in cases) for s, cases in data.find("own", root, 0, 0).items()}
    assert found == dict(train=["c00", "c01", "c02", "c15"], val=["c03"], test=["c04"])


@pytest.mark.parametrize("script", [sadt, dsal])
def test_five_labelled_cases_are_enough(script, capsys):
    results = train(script, "--data", folder(labelled=5))
    assert results["test"] is None and math.isfinite(results["val"]["dice"])
    assert "too few labelled cases to hold out a test set" in capsys.readouterr().err


def test_flips_are_off_for_a_folder_with_several_classes(capsys):
    train(sadt, "--data", folder(), out="one")
    assert "flips all" in capsys.readouterr().out
    save("own/masks/c01.png", 128 * scan(1)[1])
    train(sadt, "--data", "own", out="two")
    assert "flips none" in capsys.readouterr().out


# Flags -------------------------------------------------------------------------------------------


@pytest.mark.parametrize(
    "script, flags, message",
    [
        (sadt, "--data acdc", "Add --download"),
        (dsal, "--data rsna", "masks are not public"),
        (sadt, "--data acdd", "neither a data set"),
        (sadt, "--ratio 2", "from 0 to 1"),
        (sadt, "--ratio 0.001", "labels none. Use 0.01 or more"),
        (sadt, "--lr nan", "--lr"),
        (sadt, "--size 100", "multiples of 16"),
        (sadt, "--batch 6", "multiple of 4"),
        (sadt, "--fold --method bcp", "Raise --size or --batch"),
        (sadt, "--fold --method bcp --size 64 --grow", "Raise --size or --batch"),
        (sadt, "--device tpu", "not available"),
        (sadt, "--stepz 3", "--help"),
        (sadt, "--predict x.png", "needs --out"),
        (dsal, "--initial 999", "must be from 3 to"),
        (dsal, "--oracle human", "needs --data FOLDER"),
    ],
)
def test_a_bad_flag_says_what_to_do(script, flags, message):
    assert message in refusal(script, *flags.split())


def test_a_missing_crf_library_names_the_flag(monkeypatch):
    monkeypatch.setitem(sys.modules, "pydensecrf", None)
    assert "--no-crf" in refusal(dsal, "--crf", "--weak-from", 1)


@pytest.mark.parametrize("script", [sadt, dsal])
def test_help_explains_every_field(script, capsys):
    with pytest.raises(SystemExit):
        script.main(["--help"])
    entries = re.split(r"\n  (?=--)", capsys.readouterr().out)[1:]
    assert len(entries) == len(dataclasses.fields(script.Config))
    assert all(re.search(r"\S\s{2,}[^[\s].*\[.*\]", entry, re.DOTALL) for entry in entries)


def test_presets_follow_the_data_and_yield_to_flags():
    presets = [config(sadt, "--data", name).preset for name in ("synthetic", "acdc", "mine")]
    assert presets == ["demo", "paper", "fast"]
    cfg = config(sadt, "--data", "acdc", "--method", "bcp", "--ema", "0.5", "--size", "64", "96")
    assert (cfg.ema, cfg.weight_decay, cfg.size, cfg.steps) == (0.5, 1e-4, (64, 96), 30_000)
    cfg = config(dsal, "--preset", "fast", "--epochs", "15")
    assert [dsal.schedule(cfg, t, slices=80) for t in (0, 1)] == [150, 400]


@pytest.mark.parametrize("script", [sadt, dsal])
def test_the_docs_name_functions_and_tests_that_exist(script):
    page = (HERE / "docs" / f"{script.__name__}.md").read_text(encoding="utf-8")
    rows = re.findall(r"\| (`.*`) \| `(test_\w+)` \|", page)
    assert len(rows) > 8
    for functions, test in rows:
        assert test in globals()
        assert all(hasattr(script, name) for name in re.findall(r"`(\w+)`", functions))


def test_the_docs_link_to_files_and_headings_that_exist():
    pages = [HERE / "README.md", *HERE.glob("docs/*.md")]
    text = {page: page.read_text(encoding="utf-8") for page in pages}
    links = [(p, *link) for p in pages for link in re.findall(r"]\(([\w./]*)#?([\w-]*)\)", text[p])]
    assert len(links) > 20
    for page, name, anchor in links:
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", text[target].lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_tables_in_the_docs_are_the_stored_scores_under_todays_presets():
    found = reproduce.finished()
    assert sum(map(len, found.values())) == len(list(reproduce.SCORES.glob("*.json"))) > 0
    assert reproduce.page(found) == reproduce.PAGE.read_text(encoding="utf-8")


def test_the_t_test_and_its_figures_pair_the_patients():
    bcp = np.random.default_rng(0).uniform(1, 90, (3, 4))
    found = collections.defaultdict(list)
    for method, seeds in dict(bcp=[bcp], sadt=[bcp, bcp + [[2], [4], [6]]]).items():
        found[f"acdc5-{method}"] = [{"patients": dict(enumerate(s.tolist()))} for s in seeds]
    # Mean gains of 1, 2 and 3: t = 2 sqrt(3). With 2 degrees of freedom p = 1 - t / sqrt(2 + t^2).
    assert list(reproduce.t_test(found))[1:] == [["5%, fast", *["+2.00 (p = 0.074)"] * 4]]
    plots.boxes(Path("boxes.png"), reproduce.pairs(found), reproduce.FOUR)
    assert np.std(Image.open("boxes.png")) > 5


def test_plain_dice_is_that_of_the_same_training_with_one_view_and_every_region(acdc, monkeypatch):
    shutil.copytree(acdc / "h5", "datasets/acdc")
    monkeypatch.setattr(reproduce, "ROOT", Path()), monkeypatch.setattr(reproduce, "SCORES", Path())
    flags = "--data acdc --preset fast --method supervised --no-grow".split()
    fast = train(sadt, *flags)["test"]["dice"]
    plain = train(sadt, *flags, "--no-views", "--no-one-region", out="plain")["test"]["dice"]
    reproduce.keep("acdc", Path("out"))
    kept = json.loads(Path("acdc.json").read_text())
    assert kept["plain"]["dice"] == pytest.approx(plain) != fast
    patients = [scores[0] for scores in kept["patients"].values()]
    assert len(patients) == 20 and np.mean(patients) == pytest.approx(fast, abs=0.01)


def test_reproduce_skips_what_is_done_unless_its_settings_changed(monkeypatch):
    def call(flags):
        command = f"sadt.py --data rsna --preset fast {' '.join(SHORT[sadt])} {flags}"
        monkeypatch.setattr(reproduce, "RUNS", {"short-0": command})
        reproduce.main([])
        return Path("page.md").read_text(encoding="utf-8")

    def start(command, **_):
        started.append(sadt.main(command[2:]))

    folder(24, 0, "datasets/rsna"), Path("page.md").write_text("<!-- recipe -->\n<!-- end -->")
    started, places = [], dict(ROOT=Path(), SCORES=Path("scores"), PAGE=Path("page.md"))
    for name, path in places.items():
        monkeypatch.setattr(reproduce, name, path)
    monkeypatch.setattr(subprocess, "call", start)
    page = call("")
    (results,) = Path("runs/reproduce").glob("*/results.json")
    assert f"| None |  | 1 | {json.loads(results.read_text())['val']['dice']:.2f} |" in page
    assert call("") == page and len(started) == 1
    call("--lr 0.1")
    assert len(started) == 2 and reproduce.stored("short-0")["settings"]["lr"] == 0.1


# Whole runs --------------------------------------------------------------------------------------


@pytest.mark.parametrize("first, second", [(3, 5), (0, 2), (2, 0), (0, 0)])
def test_stages_take_exactly_their_steps(monkeypatch, first, second):
    stages, descend = [], run.Run.descend

    def counted(self, *arguments, **losses):
        stages.append("L_pre" in losses)
        descend(self, *arguments, **losses)

    monkeypatch.setattr(run.Run, "descend", counted)
    train(sadt, "--data", folder(), "--pretrain-steps", first, "--steps", second)
    assert stages == [True] * first + [False] * second


def test_the_seed_and_every_ablation_switch_decide_the_weights():
    base = ["--data", folder(), "--preset", "paper", "--patch", 4]
    train(sadt, *base, out="base"), train(sadt, *base, out="again")
    assert same_weights("base", "again")
    switches = (
        "--seed 1,--method bcp,--method supervised,--pretrain-on labelled+both-mixes,--beta-0 0,"
        "--lambda-sup 0,--lambda-d 0,--lambda-consistency 1,--k 0,--fixed-perturbations"
    )
    for n, switch in enumerate(switches.split(",")):
        train(sadt, *base, *switch.split(), out=str(n))
        assert not same_weights("base", str(n)), switch


def test_hidden_and_test_labels_never_reach_training():
    flags = ["--data", folder(labelled=20), "--ratio", 0.3]
    train(sadt, *flags, out="a")
    cases = json.loads(Path("a/config.json").read_text())["cases"]
    for name in [*cases["unlabelled"], *cases["test"]]:
        if Path(f"own/masks/{name}.png").exists():
            save(f"own/masks/{name}.png", 255 * scan(99)[1])
    train(sadt, *flags, out="b")
    assert same_weights("a", "b")


def test_a_batch_larger_than_the_data_and_no_unlabelled_images():
    assert train(sadt, "--data", folder(6, 0), "--batch", 16)["labelled"] == 4


def test_the_log_shows_a_model_that_predicts_only_background(monkeypatch):
    forward = unet.UNet.forward
    bias = torch.tensor([50.0, 0])[:, None, None]
    monkeypatch.setattr(unet.UNet, "forward", lambda *arguments: forward(*arguments) + bias)
    results = train(sadt, "--data", folder())
    last = table("out/log.csv")[-1]
    assert [float(last[f"{k}_1"]) for k in ("predicted", "kept", "val_predicted")] == [0, 0, 0]
    assert float(last["predicted_0"]) == 1 and results["test"]["missed"] > 0


@pytest.mark.parametrize("strategy", dsal.Strategy.__args__)
def test_every_strategy_spends_its_budget(strategy):
    flags = ["--data", folder(24, 0), "--initial", 5, "--weak-from", 2, "--strategy", strategy]
    spent = [row["labelled"] for row in train(dsal, *flags)["rounds"]]
    pool = len(json.loads(Path("out/config.json").read_text())["cases"]["pool"])
    assert spent == ([5 + pool] * 3 if strategy == "full" else [5, 7, 9])


def test_the_pool_runs_out(capsys):
    results = train(dsal, "--data", folder(), "--initial", 5, "--k-strong", 99, "--rounds", 5)
    assert len(results["rounds"]) == 2 and results["finished"]
    printed = capsys.readouterr()
    assert "pool has run out" in printed.err and "round   labelled images" in printed.out


LEARNS = {
    sadt: "--pretrain-steps 70 --steps 30 --lr 0.01 --width 4".split(),
    dsal: "--steps 120 --round-steps 20 --lr 0.01 --width 4 --initial 5".split()
    + "--weak-from 1 --k-weak 3 --bins 1".split(),
}
WITH_CRF = [*LEARNS[dsal], *"--crf --crf-trials 3 --crf-members 3".split()]


def test_dsal_records_how_well_mean_dsc_ranks_the_pool():
    train(dsal, "--data", folder(24, 0), *LEARNS[dsal])
    query = torch.load("out/checkpoint.pt", weights_only=True)["once"]["query 1"]
    scores, row = query["scores"], table("out/rounds.csv")[1]
    dsc, area, dice = ([s[k] for s in scores.values()] for k in ("mean_dsc", "area", "true_dice"))
    expected = {
        "correlation_with_area": np.corrcoef(stats.rankdata([dsc, area], axis=1))[0, 1],
        "correlation_with_dice": np.corrcoef(stats.rankdata([dsc, dice], axis=1))[0, 1],
        "pool_dice": 100 * np.mean(dice),
        "queried_dice": 100 * np.mean([scores[name]["true_dice"] for name in query["strong"]]),
    }
    assert {key: float(row[key]) for key in expected} == pytest.approx(expected)
    assert metrics.rank_correlation([1, 2, 3], [5, 5, 5]) is None


@needs_crf
def test_dsal_sees_only_the_labels_that_it_paid_for():
    first = train(dsal, "--data", folder(24, 0), *WITH_CRF, out="a")
    assert [row["pseudo_labelled"] for row in first["rounds"]] == [0, 3, 3] and first["crfs"]
    once = torch.load("a/checkpoint.pt", weights_only=True)["once"]
    cases = json.loads(Path("a/config.json").read_text())["cases"]
    asked = once["query 1"]["strong"] + once["query 2"]["strong"]
    assert set(once["weak labels 1"]) <= set(once["query 2"]["scores"])  # still in the pool
    for name in {*cases["pool"], *cases["test"]} - set(asked):
        save(f"own/masks/{name}.png", 255 * scan(99)[1])
    assert train(dsal, "--data", "own", *WITH_CRF, out="b")["crfs"] == first["crfs"]
    assert same_weights("a", "b")


def test_rsna_protocol_stops_early():
    folder(19, 0, "datasets/rsna")
    flags = "--data rsna --rounds 1 --lr 0 --patience 2 --steps 99 --round-steps 99".split()
    assert [row["labelled"] for row in train(dsal, *flags)["rounds"]] == [10, 12]
    assert [row["step"] for row in table("out/log.csv")] == "2 4 6 3 6 9".split()


@needs_crf
def test_figures_of_both_methods(capsys):
    folder(24, 0)
    Path("own/images/c00.png").rename("own/images/$x_$.png")
    Path("own/masks/c00.png").rename("own/masks/$x_$.png")
    Path("own/test.list").write_text("$x_$")
    train(sadt, "--data", "own", out="a"), train(dsal, "--data", "own", *WITH_CRF, out="b")
    shutil.copytree("a", "c")
    plots.main(["a", "b", "c", "--out", "b/compare.png"])
    assert re.search(r"sadt: test Dice .* 2 run", capsys.readouterr().out)
    assert {p.stem for p in Path("a").glob("*.png")} == {"curves", "predictions", "step"}
    expected = "curves predictions labels criterion confidence heads compare"
    assert {p.stem for p in Path("b").glob("*.png")} == set(expected.split())
    assert all(np.std(Image.open(path)) > 5 for path in Path().glob("[ab]/*.png"))


# Prediction --------------------------------------------------------------------------------------


@pytest.mark.parametrize("script, kind", [(sadt, "png"), (dsal, "nii.gz")])
def test_predictions_reproduce_the_scores_from_the_model_alone(script, kind):
    flags = [*LEARNS[script], "--views", "--one-region"]
    assert train(script, "--data", folder(kind=kind), *flags)["test"]["dice"] > 60
    Path("alone").mkdir(), shutil.copy("out/model.pt", "alone")
    script.main(["--predict", "own/images", "--out", "alone", "--device", "cpu"])
    assert len(list(Path("alone/predictions").iterdir())) == 18
    for row in table("out/cases.csv"):
        paths = [f"{place}/{row['case']}.{kind}" for place in ("alone/predictions", "own/masks")]
        if kind == "png":
            pred, truth = (np.asarray(Image.open(path)) for path in paths)
        else:
            volume, original = map(nibabel.load, paths)
            assert np.array_equal(volume.affine, original.affine)
            assert volume.header.get_zooms() == (1.5, 2, 8)
            pred, truth = np.asarray(volume.dataobj), np.asarray(original.dataobj)
            in_mm = metrics.asd(pred > 0, truth > 0, (1.5, 2, 8))
            assert in_mm == pytest.approx(float(row["asd_mm"]))
        assert set(np.unique(pred)) <= set(np.unique(truth))
        assert 100 * metrics.dice(pred > 0, truth > 0) == pytest.approx(float(row["dice"]))


@pytest.mark.parametrize(("steps", "sides"), [(8, [64, 80, 96, 112]), (1, [112]), (0, [112])])
def test_images_grow_and_the_model_is_chosen_at_the_last_size(steps, sides, monkeypatch):
    seen, weights = [], []

    def validate(net, scans, encoding):  # each score is worse than the one before
        seen.append(scans.images.shape[-1])
        weights.append(run._weights(net))
        assert all(labels.shape[-1] == seen[-1] for labels in scans.labels.values())
        return {"val_dice": -len(seen)}

    monkeypatch.setattr(run, "validate", validate)
    loop = run.Run.steps
    monkeypatch.setattr(run.Run, "steps", lambda *a: loop(*a, every=1))
    train(sadt, "--data", folder(), "--size", 112, "--grow", "--steps", steps)
    assert seen[:3] == [sides[0]] * 3 and seen[3:] == [*np.repeat(sides, steps // len(sides))]
    first = seen.index(112, 3 if steps else 0)
    assert torch.equal(
        torch.load("out/model.pt")["weights"]["head.bias"], weights[first]["head.bias"]
    )


# Nothing lost ------------------------------------------------------------------------------------


@pytest.mark.parametrize("script", [sadt, dsal])
def test_interrupted_at_every_checkpoint_a_run_ends_the_same(script, monkeypatch):
    own = ["--weak-from", 1, "--initial", 5] if script is dsal else ["--size", 64, "--grow"]
    flags = ["--data", folder(), *own]
    whole = train(script, *flags, out="whole")
    original = run.Run.save

    def save_and_stop(self):
        original(self)
        raise KeyboardInterrupt

    monkeypatch.setattr(run.Run, "save", save_and_stop)
    stops = 0
    while stops < 30:
        try:
            pieced = train(script, *flags, out="pieced")
            break
        except SystemExit as stop:
            stops += 1
            assert stop.code == 130
    assert stops > 8 and pieced["test"] == whole["test"] and same_weights("whole", "pieced")
    logs = [[row | {"seconds": 0} for row in table(f"{o}/log.csv")] for o in ("whole", "pieced")]
    assert logs[0] == logs[1]


def test_after_kill_9_the_same_command_ends_the_same(monkeypatch):
    flags = ["--data", str(folder()), "--steps", "60"]
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    command = [sys.executable, HERE / "sadt.py", *SHORT[sadt], *flags, "--out", "killed"]
    log = Path("killed/log.csv")
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as child:
        while child.poll() is None and not (log.exists() and "self-training" in log.read_text()):
            time.sleep(0.01)
        child.kill()
    assert log.exists() and not Path("killed/results.json").exists()
    train(sadt, *flags, out="killed"), train(sadt, *flags, out="whole")
    assert same_weights("killed", "whole")


def test_a_finished_run_is_reported_and_another_is_refused(capsys):
    train(sadt, "--data", folder())
    before = {path: path.read_bytes() for path in Path("out").iterdir()}
    train(sadt, "--data", "./own/")
    assert "finished" in capsys.readouterr().out
    assert "--seed was 0 and is now 1" in refusal(
        sadt, "--data", "own", "--out", "out", "--seed", 1
    )
    assert "made by sadt" in refusal(dsal, "--data", "own", "--out", "out")
    label(15)
    assert "such as 'c15'" in refusal(sadt, "--data", "own", "--out", "out")
    assert before == {path: path.read_bytes() for path in Path("out").iterdir()}
    save("mine/curves.png", scan(0)[0])
    assert "holds other files" in refusal(sadt, "--data", "own", "--out", "mine")
    assert "Nothing is written into" in refusal(sadt, "--data", "own", "--out", "own/run")


def test_default_folders_differ_with_settings_and_data():
    flags = [*SHORT[sadt], "--data", str(folder())]
    sadt.main(flags), sadt.main(flags), sadt.main([*flags, "--tau", "0.4"])
    label(15), sadt.main(flags)
    assert len(list(Path("runs").iterdir())) == 3


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_state(monkeypatch):
    calls, loss = itertools.count(), sadt.pooled_partial_loss
    monkeypatch.setattr(
        sadt, "pooled_partial_loss", lambda *a: loss(*a) * (math.nan if next(calls) == 2 else 1)
    )
    assert "not finite at step 3" in refusal(sadt, "--data", folder(), "--out", "out")
    stage = torch.load("out/checkpoint.pt", weights_only=True)["stage"]
    assert stage["step"] == 2 and all(x.isfinite().all() for x in stage["parts"][0].values())


def test_a_failed_write_leaves_the_old_file_and_a_later_format_is_refused():
    Path("model.pt").write_text("old")
    with pytest.raises(OSError), files.atomic(Path("model.pt")) as partial:
        partial.write_text("half")
        raise OSError
    assert [path.read_text() for path in Path().iterdir()] == ["old"]
    torch.save({"format": run.FORMAT + 1}, "model.pt")
    assert "this version reads 1" in refusal(
        sadt, "--predict", save("x.png", scan(0)[0]), "--out", "."
    )


# A human oracle ----------------------------------------------------------------------------------


@pytest.mark.parametrize("kind, depth", [("png", 1), ("nii.gz", 3)])
def test_a_person_labels_round_by_round(kind, depth, capsys):
    root = folder(labelled=5, unlabelled=15, kind=kind)
    flags = [*SHORT[dsal], "--data", "own", "--oracle", "human", "--k-strong", "6"]

    def call():
        before = {path: path.stat().st_mtime_ns for path in root.rglob("*")}
        dsal.main(flags)
        assert before == {path: path.stat().st_mtime_ns for path in root.rglob("*")}
        (out,) = Path("runs").iterdir()
        results = json.loads((out / "results.json").read_text())
        return out, [row["labelled"] // depth for row in results["rounds"]], results["finished"]

    out, *progress = call()
    assert progress == [[5], False] and "Your turn" in capsys.readouterr().out
    queue = table(out / "queue/round-1/queue.csv")
    assert [row["rank"] for row in queue] == list("123456")
    for row in queue:
        assert files.measure(Path(row["draft"])).shape == (depth, 40, 48)
        assert Image.open(row["overlay"]).mode == "RGB"
        shutil.move(row["draft"], "own/masks")
    assert call()[1:] == ([5], False) and "copies of drafts" in capsys.readouterr().err

    for row in queue[:5]:  # now 10 masks, which would give a new run a test set
        label(int(row["case"][1:]), kind=kind)
    assert call()[1:] == ([5, 10], False)
    second = [row["case"] for row in table(out / "queue/round-2/queue.csv")]
    assert not set(second) & {row["case"] for row in queue[:5]}
    label(int(second[0][1:]), kind=kind)
    assert call()[1:] == ([5, 10, 11], True)
    assert {row["split"] for row in table(out / "cases.csv")} == {"val"}
