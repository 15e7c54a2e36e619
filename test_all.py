"""The equations, their wiring, the networks and the scores, on synthetic tensors.

The tests of everything else lie in support/.
"""

import copy
import dataclasses
import importlib.util
import itertools
import math
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

import data
import dsal
import metrics
import sadt
import unet
from metrics import IGNORE, seg_loss
from support import scans, scoring
from support.device import place
from support.muon import Muon

CPU = torch.device("cpu")
needs_crf = pytest.mark.skipif(
    not importlib.util.find_spec("pydensecrf"), reason="pydensecrf2 is not installed"
)
seeded = settings(derandomize=True, deadline=None, max_examples=40, database=None)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
    torch.set_num_threads(1)


def disc(shape=(40, 48), centre=(18, 22), radius=11):
    y, x = np.indices(shape)
    return np.hypot(y - centre[0], x - centre[1]) < radius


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
    rows = list(scoring.score_case("", truth * (truth == 1), truth, None, classes=4, full=True))
    assert scoring.average(rows) == dict(dice=50, jaccard=50, hd95=25, asd=25, missed=1)


def test_ignored_pixels_count_in_no_score():
    truth, pred = np.uint8([[[1, 1, IGNORE, 0]]]), np.uint8([[[1, 0, 1, 0]]])
    (one,) = scoring.score_case("", pred, truth, None, classes=2, full=False)
    assert (
        one["dice"] == pytest.approx(100 * metrics.mean_dice(pred, truth)) == pytest.approx(200 / 3)
    )


def test_enlarge_is_the_argmax_of_resized_probabilities():
    probs = torch.randn(2, 4, 6, 8).softmax(dim=1)
    expected = F.interpolate(probs, (21, 17), mode="bilinear").argmax(dim=1)
    assert np.array_equal(scoring.enlarge(probs, (2, 21, 17)), expected)


# Networks and batches ----------------------------------------------------------------------------


def test_unet_has_the_size_of_bcps():
    # BCP's has 1,813,764, with 1,472 biases that the BatchNorm after each cancels.
    assert sum(p.numel() for p in unet.UNet(1, 4).parameters()) == 1_813_764 - 1472


@pytest.mark.parametrize("size", [(32, 32), (48, 80), (64, 112)])
def test_a_folded_unet_takes_every_multiple_of_16(size):
    logits, deep, shallow = unet.UNet(3, 4, 2, fold=True).features(torch.rand(2, 3, *size))
    for side, maps in {1: logits.movedim(1, 3), 2: shallow, 8: deep}.items():
        assert [side * n for n in maps.shape[1:3]] == list(size)


def test_muon_is_pytorchs_on_flattened_kernels_and_adamw_elsewhere():
    ours = place(unet.UNet(1, 2, 4), CPU, bfloat16=False)
    theirs, muon = copy.deepcopy(ours), Muon(ours, weight_decay=0.1)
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
    fast = place(copy.deepcopy(net), CPU, bfloat16=True)
    assert torch.allclose(fast(x), net(x), atol=0.02) and fast(x).dtype == torch.float32
    assert all(m.dtype == torch.bfloat16 and m.is_contiguous() for m in fast.features(x)[1:])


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
    encoding = scans.Encoding((32, 32), "min-max", 1, None, one_region=True)
    assert np.array_equal(encoding.tidy(mask), mask * [1, 0, 0, 0, 0])
    assert not encoding.tidy(0 * mask).any()
    assert np.array_equal(dataclasses.replace(encoding, one_region=False).tidy(mask), mask)


def test_a_batch_repeats_no_slice_while_others_are_left():
    labels = torch.arange(5).byte()[:, None, None].expand(5, 16, 16)
    X, Y = data.Batches(labels[:, None].half(), labels).sample(12)
    assert torch.equal(X[:, 0].round(), Y.float())
    assert sorted(Y[:, 0, 0].bincount().tolist()) == [2, 2, 2, 3, 3]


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


def row(*values):
    """Images of one row of three pixels, each filled with one value: (B, 1, 3)."""
    return torch.tensor(values)[:, None, None].repeat(1, 1, 3)


M_MIDDLE = torch.tensor([[True, False, True]])  # the box is the middle pixel


def test_sadt_eq1_copy_paste():
    X_in, X_out = sadt.bidirectional(row(1.0, 2.0), row(3.0, 4.0), M_MIDDLE)[:, 0].tolist()
    assert X_in == [2, 3, 2], "X_in is image j (the second labelled half), with a box from p"
    assert X_out == [4, 1, 4], "X_out is image q (the second unlabelled half), with a box from i"
    X = sadt.bidirectional(*torch.arange(8.0).view(2, 4, 1, 1, 1).expand(-1, -1, 2, 1, 3), M_MIDDLE)
    assert X.shape == (4, 2, 1, 3), "it must also take images (B, channels, H, W)"
    assert X[:, 0, 0, 0].tolist() == [2, 3, 6, 7], "a half is the first or last B / 2 of a batch"


class Loop:
    """In the place of a Run: fixed batches, the steps asked for, and a record of what is logged."""

    def __init__(self, at=(0,), device=CPU):
        self.at, self.device, self.logged, self.out, self.merits = at, device, {}, None, []
        self.X_l, self.X_u = torch.rand(2, 4, 1, 32, 32, device=device)
        self.Y_l = torch.randint(3, (4, 32, 32), device=device, dtype=torch.uint8)
        self.labelled = types.SimpleNamespace(
            images=self.X_l,
            sample=lambda B: (self.X_l, self.Y_l),
            augment=lambda X, Y: (X.flip(-1), Y.flip(-1)),
        )
        self.unlabelled = types.SimpleNamespace(sample=lambda B: (self.X_u, None))

    def steps(self, stage, count, net, save, *_, **named):
        self.parts = save
        return self.at

    def place(self, net):
        return net.to(self.device)

    def shares(self, labels):
        return labels

    def log(self, **values):
        self.logged |= values


def sadt_step(t=1, device=CPU, **settings):
    """Step t of 10 of stage 2, through the real loop. In eval mode, so that it can be repeated."""
    cfg, loop = sadt.Config(width=2, batch=8, patch=4, **settings), Loop([t], device)
    loop.student = loop.place(sadt.Network(cfg, 1, 3)).eval()
    loop.before = copy.deepcopy(loop.student).requires_grad_(False)
    torch.manual_seed(1)
    loop.M_cut = sadt.cut_mask(loop.X_l, cfg.box)
    torch.manual_seed(1)
    sadt.self_train(cfg, loop, loop.student, "self-training", 10)
    return loop


def test_sadt_second_view_moves_an_image_with_the_labels_of_its_first(monkeypatch):
    pasted = []
    monkeypatch.setattr(sadt, "bidirectional", lambda Z_l, Z_u, M_cut: pasted.append(Z_u) or Z_l)
    Y_hat = torch.randint(3, (4, 32, 32), dtype=torch.uint8)
    monkeypatch.setattr(sadt, "pseudo_labels", lambda *_: Y_hat)
    loop = sadt_step(second_view=True, beta_0=0)
    assert torch.equal(pasted[0], loop.X_u.flip(-1)) and torch.equal(pasted[1], Y_hat.flip(-1))


def test_sadt_eq2_labels():
    Y = sadt.bidirectional(row(1, 2).byte(), row(IGNORE, 3).byte(), M_MIDDLE)
    assert Y.dtype == torch.uint8, "labels must keep their type"
    assert Y[:, 0].tolist() == [[2, IGNORE, 2], [3, 1, 3]], "a filtered pixel stays IGNORE"


UNSURE = (math.log(2) + 0.6) / 2  # L_seg where every p is 1/2 and every label 1: 0.647


def sure_of_class_1(B):
    """Logits (B, 2, 1, 3)."""
    return torch.tensor([-20.0, 20])[:, None, None].repeat(B, 1, 1, 3)


@pytest.mark.parametrize(
    "image, pixels, weight, region",
    [
        (0, [0, 2], 1, "around the box of X_in, where the labels are true"),
        (0, [1], 0.25, "in the box of X_in, where they are pseudo-labels"),
        (1, [1], 1, "in the box of X_out, where the labels are true"),
        (1, [0, 2], 0.25, "around the box of X_out, where they are pseudo-labels"),
    ],
)
def test_sadt_eq3_eq4_partial_loss(image, pixels, weight, region):
    Q, Y = sure_of_class_1(2), row(1, 1).byte()
    Q[image, :, 0, pixels] = 0
    L_part = sadt.partial_loss(Q.requires_grad_(), Y, M_MIDDLE, alpha=0.25)
    assert L_part.item() == pytest.approx(weight * UNSURE, abs=1e-4), f"the one error is {region}"
    assert L_part.requires_grad, "the loss must stay a tensor that backward() can go through"
    Y[image, 0, pixels] = IGNORE
    assert sadt.partial_loss(Q, Y, M_MIDDLE, 0.25) < 1e-4, "a filtered pixel may cost nothing"


def test_sadt_pooled_partial_loss_has_one_term_for_each_kind_of_label():
    Q, Y = torch.randn(2, 3, 1, 3), random_labels(2, 1, 3)
    real = torch.stack([M_MIDDLE, ~M_MIDDLE])
    pooled = 2 * literal_seg_loss(Q, Y, real) + literal_seg_loss(Q, Y, ~real)
    assert sadt.pooled_partial_loss(Q, Y, M_MIDDLE, 0.5) == pytest.approx(pooled)


def test_sadt_eq5_the_student_sees_the_mixed_images():
    loop = sadt_step(beta_0=0.2, alpha=0.3)
    probs = loop.before.unet(loop.X_u).softmax(dim=1)
    Y_kept = probs.argmax(dim=1).byte().masked_fill(~sadt.entropy_filter(probs, 0.18), IGNORE)
    Q = loop.before.unet(sadt.bidirectional(loop.X_l, loop.X_u, loop.M_cut))
    expected = sadt.partial_loss(
        Q, sadt.bidirectional(loop.Y_l, Y_kept, loop.M_cut), loop.M_cut, 0.3
    )
    assert loop.logged["L_part"].item() == pytest.approx(expected.item())


@pytest.mark.parametrize("term", ["lambda_sup", "lambda_d", "lambda_s"])
def test_sadt_each_term_of_the_total_loss_trains_the_student(term):
    none = dict(lambda_sup=0, lambda_d=0, lambda_s=0, weight_decay=0)
    loops = []
    for weights in (none, none | {term: 1}):
        torch.manual_seed(0)
        loops.append(sadt_step(**weights))
    assert not torch.allclose(
        *(loop.student.unet.trunk.up[1][0].weight.grad for loop in loops), atol=0
    )
    deep, shallow = (p[0].weight.grad for p in loops[1].student.projectors)
    assert (deep is not None and deep.any()) == (term == "lambda_d")
    assert (shallow is not None and shallow.any()) == (term == "lambda_s")
    assert loops[1].student.projectors[0][0].in_features == 8  # the deep map is the wide one


def test_sadt_both_teachers_follow_the_student():
    loop = sadt_step(ema=0.75, lr=1)
    student, teacher1, teacher2, _ = loop.parts
    for old, new, mean in (
        (loop.before.unet, student.unet, teacher1),
        (loop.before, student, teacher2),
    ):
        old, new, mean = (
            torch.nn.utils.parameters_to_vector(n.parameters()) for n in (old, new, mean)
        )
        assert (new - old).abs().max() > 1e-3 and not mean.requires_grad
        assert torch.allclose(mean, 0.75 * old + 0.25 * new, atol=1e-6)


def test_sadt_the_pool_perturbs_the_student_alone(monkeypatch):
    seen = []
    monkeypatch.setattr(sadt, "perturb", lambda f, *_: f * math.nan)
    monkeypatch.setattr(sadt, "contrastive_loss", lambda *a: seen.append(a) or torch.zeros(()))
    sadt_step()
    assert len(seen) == 2
    for f, f_teacher, *_ in seen:
        assert f.isnan().all() and f.requires_grad
        assert f_teacher.isfinite().all() and not f_teacher.requires_grad


EAST, NORTH, WEST = (1.0, 0.0), (0.0, 1.0), (-1.0, 0.0)


@pytest.mark.parametrize(
    "f, f_teacher, labels, expected, hint",
    [
        ([EAST, NORTH], [EAST, NORTH], [1, 0], 0.127, "one positive and one negative each"),
        ([(5.0, 0.0), NORTH], [EAST, (0.0, 3.0)], [1, 0], 0.127, "a cosine ignores lengths"),
        ([EAST, EAST], [EAST, NORTH], [0, 1], 1.127, "i is the student's; j and k the teacher's"),
        (
            [EAST, EAST, NORTH],
            [EAST, EAST, NORTH],
            [1, 1, 0],
            0.164,
            "average over Omega_p, then i",
        ),
        ([EAST] * 3, [EAST, NORTH, WEST], [1, 1, 0], 1.429, "one logarithm for each pair (i, j)"),
        ([EAST, NORTH, WEST], [EAST, NORTH, EAST], [1, 0, IGNORE], 0.127, "IGNORE is no i, j or k"),
        ([EAST, NORTH], [WEST, EAST], [1, 1], 0, "with no negative, each fraction is 1"),
        ([EAST, NORTH], [WEST, EAST], [IGNORE, IGNORE], 0, "no pixel at all gives 0, not NaN"),
    ],
)
def test_sadt_eq6_contrastive_loss(f, f_teacher, labels, expected, hint):
    f, f_teacher, labels = (torch.tensor([x]) for x in (f, f_teacher, labels))
    loss = sadt.contrastive_loss(f.requires_grad_(), f_teacher, labels.byte(), tau=0.5)
    assert loss.item() == pytest.approx(expected, abs=1e-3), hint
    loss.backward()
    assert f.grad.isfinite().all(), "a 0 / 0 spoils the gradient even if it is masked out later"


def test_sadt_eq6_keeps_its_patches_apart():
    f, f_teacher, labels = *torch.randn(2, 2, 7, 5), random_labels(2, 7)
    alone = [sadt.contrastive_loss(f[[n]], f_teacher[[n]], labels[[n]], 0.2) for n in (0, 1)]
    together = sadt.contrastive_loss(f, f_teacher, labels, 0.2)
    assert together.item() == pytest.approx(sum(alone).item() / 2, 1e-5), "no pair crosses patches"


def test_sadt_eq6_patches_cross_the_batch_and_hold_several_classes():
    labels = torch.zeros(2, 16, 16, dtype=torch.uint8)
    labels[1, 4:8, 8:12], labels[0, :2, :2] = 1, IGNORE  # each image alone has one class there
    position = torch.arange(512.0).view(2, 16, 16, 1)
    features, patch = sadt.sample_patches([position], labels, h=4, count=1)
    assert torch.equal(features[0, :, 0], position[:, 4:8, 8:12].flatten())
    assert torch.equal(patch[0], labels[:, 4:8, 8:12].flatten())
    labels[1, 5, 9] = 2
    features, _ = sadt.sample_patches([position], labels, h=4, count=1, cross_batch=False)
    assert torch.equal(features[0, :, 0], position[1, 4:8, 8:12].flatten())


def test_sadt_l_pre():
    loop, cfg = Loop(), sadt.Config(batch=8, lr=0)
    net, X, Y = unet.UNet(1, 3, 2).eval(), loop.X_l, loop.Y_l
    torch.manual_seed(1)
    M = sadt.cut_mask(X, 2 / 3)
    X_mix, Y_mix = X[:2] * M + X[2:] * ~M, Y[:2] * M + Y[2:] * ~M
    torch.manual_seed(1)
    sadt.pretrain(cfg, loop, net, "pre-training", 10)
    expected = seg_loss(net(X), Y) + seg_loss(net(X_mix), Y_mix)
    assert loop.logged["L_pre"].item() == pytest.approx(expected.item())


@pytest.mark.parametrize("one_pair, i, j", [(False, [0, 1], [2, 3]), (True, [0], [2])])
def test_sadt_l_sup_joins_labelled_and_mixed(one_pair, i, j):
    loop = sadt_step(one_pair=one_pair, lambda_sup=0.7)
    X, Y = (
        torch.cat([Z[i + j], Z[i] * loop.M_cut + Z[j] * ~loop.M_cut]) for Z in (loop.X_l, loop.Y_l)
    )
    expected = 0.7 * seg_loss(loop.before.unet(X), Y)
    assert loop.logged["L_sup"].item() == pytest.approx(expected.item(), 1e-5)


def test_sadt_entropy_filter_drops_the_least_sure():
    p = torch.tensor([1.0, 0.1, 0.7, 0.5])
    probs = torch.stack([p, 1 - p]).view(1, 2, 1, 4)
    assert sadt.entropy(probs).flatten().tolist() == pytest.approx(
        [0, 0.325, 0.611, 0.693], abs=1e-3
    )
    for beta_t, kept in (0, [1, 1, 1, 1]), (0.25, [1, 1, 1, 0]), (0.5, [1, 1, 0, 0]):
        M_filter = sadt.entropy_filter(probs, beta_t)
        assert M_filter.dtype == torch.bool and M_filter.shape == (1, 1, 4), "a boolean (B, H, W)"
        assert M_filter.flatten().tolist() == kept, f"{beta_t:.0%} go, of highest entropy first"
    M_filter = sadt.entropy_filter(probs.view(2, 2, 1, 2).transpose(0, 1), 0.5)
    assert M_filter.flatten().tolist() == [1, 1, 0, 0], "one threshold serves the whole batch"


def test_sadt_the_filter_of_each_class_spares_the_background():
    probs = torch.randn(2, 3, 10, 10).softmax(dim=1)
    assert sadt.entropy_filter_per_class(probs, 0).all()
    kept = sadt.entropy_filter_per_class(probs, 0.2)
    assert kept[probs.argmax(dim=1) == 0].all()
    for c in (1, 2):
        assert kept[probs.argmax(dim=1) == c].float().mean() == pytest.approx(0.8, abs=0.03)


@pytest.mark.parametrize("t, beta_t", [(1, 0.18), (5, 0.1), (9, 0.02)])
def test_sadt_beta_t_falls_linearly(t, beta_t, monkeypatch):
    seen, rule = [], sadt.entropy_filter
    monkeypatch.setattr(sadt, "entropy_filter", lambda p, beta: seen.append(beta) or rule(p, beta))
    sadt_step(t, beta_0=0.2)
    assert seen == [pytest.approx(beta_t)]


def test_sadt_ema_update():
    teacher, student = torch.nn.BatchNorm1d(1), torch.nn.BatchNorm1d(1)
    student.weight.data.fill_(3), student.running_var.fill_(5)  # the teacher's are both 1
    sadt.ema_update(teacher, student, ema=0.75)
    assert teacher.weight.item() == 1.5, "the teacher keeps 3/4 of itself, and changes in place"
    assert teacher.running_var.item() == 2, "BatchNorm's statistics are in state_dict() too"
    assert student.weight.item() == 3, "the student must not change"
    student, teacher, x = unet.UNet(1, 2, 2), unet.UNet(1, 2, 2), torch.rand(2, 1, 32, 32)
    student(x)  # moves BatchNorm's statistics
    sadt.ema_update(teacher, student, 0)
    assert torch.allclose(teacher.eval()(x), student.eval()(x)), "a rate of 0 makes a copy"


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


# DSAL's equations --------------------------------------------------------------------------------


def test_dsal_eq1_head_loss():
    for loss, expected in ("cross-entropy", 0.693), ("dice", 0.6):
        L_c = dsal.head_loss(dsal.Config(loss=loss), torch.zeros(1, 2, 1, 3), row(1).byte())
        assert L_c.item() == pytest.approx(expected, abs=1e-3)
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


@pytest.mark.parametrize("head, expected", [(0, 0.06), (1, 0.18), (2, 0.36)])
def test_dsal_eq2_weights_the_quarter_size_head_least(head, expected):
    heads = [sure_of_class_1(1) * (n != head) for n in range(3)]  # one head's Dice loss is 0.6
    L = dsal.deep_loss(dsal.Config(), heads, row(1).byte())
    assert L.item() == pytest.approx(expected, abs=1e-4), "the heads come as lower, middle, final"
    L = dsal.deep_loss(
        dsal.Config(alpha_l=1, alpha_m=1, alpha_f=1, loss="both"), heads, row(1).byte()
    )
    assert L.item() == pytest.approx(UNSURE, abs=1e-4), "take the weights and the loss from cfg"


def test_dsal_heads_draw_in_blocks_of_4_2_and_1():
    heads = unet.DSUNet(1, 3, 2).heads(torch.rand(2, 1, 32, 48))
    for head, block in zip(heads, (4, 2, 1), strict=True):
        assert torch.equal(head[..., ::block, :], head[..., block - 1 :: block, :])


def test_dsal_smooth_heads_are_the_blocks_interpolated():
    x, heads = torch.rand(2, 1, 32, 48), []
    for smooth in (False, True):
        torch.manual_seed(0)
        net = dsal.make_network(dsal.Config(width=2, smooth_heads=smooth), channels=1, classes=3)
        heads.append(net.eval().heads(x))
    for blocks, smooth, k in zip(*heads, (4, 2, 1), strict=True):
        small = blocks[..., ::k, ::k].detach().numpy()
        expected = ndimage.zoom(small, (1, 1, k, k), order=1, mode="nearest", grid_mode=True)
        assert smooth.detach().numpy() == pytest.approx(expected, abs=1e-5)


def test_dsal_mean_dsc_by_hand():
    lower, middle, final = np.array([[1, 1, 0, 0], [1, 1, 1, 0], [0, 1, 1, 0]])
    assert dsal.mean_dsc(lower, middle, final) == pytest.approx(0.65), "compare each with `final`"
    middle[3] = 3
    assert dsal.mean_dsc(lower, middle, final) == pytest.approx(0.45), "average over the classes"


def test_dsal_eq3_confidence():
    p = torch.tensor([[0.9, 0.2, 0.5, 1.0], [0.5, 0.5, 0.5, 0.5]])
    C = dsal.confidence(torch.stack([1 - p, p], dim=1)[:, :, None])
    assert C.shape == (2,), "one value for each of the D slices"
    assert C.tolist() == pytest.approx([0.3, 0]), "0.2 is as confident as 0.8"
    assert dsal.confidence(torch.full((1, 4, 2, 2), 0.25)) == 0, (
        "no preference among C classes is 0"
    )


def test_dsal_eq4_threshold_is_the_top_bins_edge():
    scores = [0.42, 0.30, 0.50]
    assert dsal.confidence_threshold(scores, 10) == pytest.approx(0.48), "the bins span 0.3 to 0.5"
    assert dsal.confidence_threshold(scores, 1) == pytest.approx(0.3), "one bin admits every case"


def pool_of(**cases):
    """A pool of one-slice cases."""
    rows = {name: slice(n, n + 1) for n, name in enumerate(cases)}
    return scans.Scans(cases, rows, torch.stack([*cases.values()]), {})


def test_dsal_survey_holds_the_lower_heads_against_the_final():
    def logits(x, start, stop, height):
        found = torch.zeros(len(x), 2, 1, 8)
        found[:, 0], found[:, 1, :, start:stop] = height, 2 * height
        return found

    heads = lambda x: [logits(x, 0, 2, 1.0), logits(x, 2, 8, 2.0), logits(x, 0, 4, math.log(9))]  # noqa: E731
    score = dsal.survey(types.SimpleNamespace(heads=heads), pool_of(a=torch.ones(1, 1, 8)), ["a"])[
        "a"
    ]
    assert score["mask"].tolist() == [[[1, 1, 1, 1, 0, 0, 0, 0]]]
    assert (score["mean_dsc"], score["confidence"]) == pytest.approx(((4 / 6 + 4 / 10) / 2, 0.4))


def test_dsal_a_step_descends_the_deep_loss():
    cfg, loop, net = dsal.Config(batch=4, lr=1e-3), Loop(), unet.DSUNet(1, 3, 2)
    net.trunk.down[4][3].p = 0  # no dropout
    before = dsal.deep_loss(cfg, net.heads(loop.X_l), loop.Y_l)
    dsal.train(cfg, loop, net, 0, loop.labelled)
    assert loop.logged["L"] == before > dsal.deep_loss(cfg, net.heads(loop.X_l), loop.Y_l)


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
    chosen = dsal.select(dataclasses.replace(cfg, shortlist=2), scores, False)
    assert (chosen["strong"], chosen["weak"]) == (["a", "b", "d", "e"], [])


def test_dsal_shortlists_give_unlike_queries_and_pseudo_labels_by_lot():
    looks = dict(a=(9, 1), b=(9, 0), c=(9, -1), d=(0, 9))
    pool = pool_of(**{name: torch.tensor(x).view(2, 1, 1) for name, x in looks.items()})
    net = types.SimpleNamespace(trunk=types.SimpleNamespace(encode=lambda x: [x]))
    cfg = dsal.Config(k_strong=2, k_weak=3)
    draws = [dsal.from_shortlists(cfg, net, pool, [*looks], [*looks]) for _ in range(20)]
    assert all(draw["strong"] == ["b", "d"] and len({*draw["weak"]}) == 3 for draw in draws)
    assert {name for draw in draws for name in draw["weak"]} == {*looks}
    assert dsal.from_shortlists(cfg, net, pool, ["c"], []) == dict(strong=["c"], weak=[])
    pool.rows = dict.fromkeys(looks, slice(2))  # volumes of two slices
    assert len(dsal.from_shortlists(cfg, net, pool, [], [*looks])["weak"]) == 2


def test_dsal_weak_views_outvote_what_only_one_view_sees():
    def net(x):  # the image itself, and a speck that stays in one corner however it is turned
        found = x.clone()
        found[..., 0, 0] = 1
        return 9 * torch.cat([1 - found, found], dim=1)

    pool = pool_of(a=torch.tensor([[[0.0, 0, 0], [0, 1, 1], [0, 0, 0]]]))
    assert dsal.weak_labels(net, pool, ["a"], [])["a"].sum() == 3
    assert torch.equal(dsal.weak_labels(net, pool, ["a"], [], "all")["a"], pool.images[0].byte())


def test_dsal_crfs_are_fitted_to_the_views_that_they_will_refine(monkeypatch):
    net, val = unet.DSUNet(1, 2, 2).eval(), pool_of(a=torch.rand(1, 32, 32))
    val.labels["a"] = random_labels(1, 32, 32)
    monkeypatch.setattr(dsal, "search_crfs", lambda cfg, images, P, truth: P)
    one, five = (dsal.fit_weak_labeller(dsal.Config(), net, val, v) for v in ("none", "all"))
    assert np.array_equal(five, dsal.crf_inputs(net, val.images, "all")[1])
    assert not np.allclose(five, one)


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


def mean_field(P, kernel, steps):
    """P (pixels, C) and kernel (pixels, pixels), the sum of w_m k_m. Returns Q (pixels, C)."""
    Q = P
    for _ in range(steps):
        cost = kernel @ (1 - Q)  # of each label: how much of the others disagrees, by nearness
        Q = P * np.exp(-cost)  # exp(-psi_u) is P itself
        Q = Q / Q.sum(axis=1, keepdims=True)
    return Q


def gaussian_kernel(f):
    """Features (pixels, n), already over their sigmas. It is normalised as pydensecrf does."""
    k = np.exp(-((f[:, None] - f) ** 2).sum(axis=2) / 2)
    return k / np.sqrt(np.outer(k.sum(axis=1), k.sum(axis=1)))


def test_dsal_a_sure_neighbour_turns_a_doubtful_pixel():
    Q = mean_field(np.array([[0.6, 0.4], [0, 1]]), np.array([[0, 1], [1, 0]]), steps=1)
    assert Q[0] == pytest.approx([0.356, 0.644], abs=1e-3)


@needs_crf
def test_dsal_eq5_eq6_eq7_crf_against_brute_force_mean_field():
    image, P, _ = crf_problem()
    position = np.indices(P.shape[1:]).reshape(2, -1).T
    grey = (255 * (image - image.min()) / np.ptp(image)).reshape(-1, 1)
    kernel = gaussian_kernel(position / 2) + 3 * gaussian_kernel(
        np.hstack([position / 6, grey / 30])
    )
    expected = mean_field(P.reshape(2, -1).T, kernel, steps=3).argmax(axis=1).reshape(P.shape[1:])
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
    vote = dsal.majority_vote(np.uint8([[0, 1, 2], [0, 3, 0], [3, 3, 2]]))
    assert vote.tolist() == [0, 3, 2], "the commonest class down each column, not their mean"
    vote = dsal.majority_vote(np.ones((300, 2, 4, 5), np.uint8))
    assert vote.shape == (2, 4, 5) and vote.all(), "any shape after the first axis, and many voters"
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


@pytest.mark.parametrize("strategy", dsal.UNCERTAINTY)
def test_dsal_baselines_query_the_least_certain(strategy, monkeypatch):
    monkeypatch.setitem(dsal.UNCERTAINTY, strategy, lambda net, x: x[:, 0])
    pool = pool_of(**{str(n): torch.full((1, 2, 2), n + 1.0) for n in torch.randperm(40).tolist()})
    cfg = dsal.Config(strategy=strategy, k_strong=10, k_weak=1)
    chosen = dsal.baseline_query(cfg, lambda x: torch.cat([-x, x], dim=1), pool, [*pool.cases])
    assert chosen["strong"][:3] == ["39", "38", "37"] and len(chosen["strong"]) == 10
    surest = min({*pool.cases} - {*chosen["strong"]}, key=int)
    assert chosen["weak"] == [surest] * (strategy == "ceal")


def test_dsal_ceal_weights_the_variance_by_the_distance_from_the_contour(monkeypatch):
    monkeypatch.setattr(dsal, "dropout_variance", lambda net, x: torch.full_like(x[:, 0], 0.5))
    x = torch.tensor([-1.0, -1, -1, -1, 1, 1, 1]).expand(1, 1, 3, 7)
    found = dsal.variance_far_from_contour(lambda x: torch.cat([-x, x], dim=1), x)
    assert found[0, 1].tolist() == [1.5, 1, 0.5, 0, 0, 0.5, 1]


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
