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
    rows = list(scoring.score_case(truth * (truth == 1), truth, None, classes=4, full=True))
    assert scoring.average(rows) == dict(dice=50, jaccard=50, hd95=25, asd=25, missed=1)


def test_ignored_pixels_count_in_no_score():
    truth, pred = np.uint8([[[1, 1, IGNORE, 0]]]), np.uint8([[[1, 0, 1, 0]]])
    (row,) = scoring.score_case(pred, truth, None, classes=2, full=False)
    assert (
        row["dice"] == pytest.approx(100 * metrics.mean_dice(pred, truth)) == pytest.approx(200 / 3)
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
    for side, maps in {1: logits, 2: shallow, 8: deep}.items():
        assert [side * n for n in maps.shape[2:]] == list(size)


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


def test_sadt_eq1_copy_paste():
    X_l, X_u = torch.rand(2, 4, 1, 9, 9)
    M_cut = sadt.cut_mask(X_l, 2 / 3)
    M, (X_i, X_j), (X_p, X_q) = M_cut.float(), X_l.chunk(2), X_u.chunk(2)
    X_in, X_out = sadt.bidirectional(X_l, X_u, M_cut).chunk(2)
    assert torch.equal(X_in, X_j * M + X_p * (1 - M))
    assert torch.equal(X_out, X_q * M + X_i * (1 - M))


class Loop:
    """In the place of a Run: fixed batches, the steps asked for, and a record of what is logged."""

    def __init__(self, at=(0,), device=CPU):
        self.at, self.device, self.logged, self.out, self.merits = at, device, {}, None, []
        self.X_l, self.X_u = torch.rand(2, 4, 1, 32, 32, device=device)
        self.Y_l = torch.randint(3, (4, 32, 32), device=device, dtype=torch.uint8)
        self.labelled = types.SimpleNamespace(
            images=self.X_l, sample=lambda B: (self.X_l, self.Y_l)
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


def test_sadt_eq2_labels():
    Y_l, Y_hat, M_filter = random_labels(4, 9, 9), random_labels(4, 9, 9), torch.rand(4, 9, 9) < 0.8
    M_cut = sadt.cut_mask(Y_l, 2 / 3)
    M, (Y_i, Y_j), (Y_p, Y_q), (F_p, F_q) = (
        M_cut.long(),
        *(Z.chunk(2) for Z in (Y_l, Y_hat, M_filter)),
    )
    Y_in = Y_j * M + Y_p * ((1 - M) * F_p)
    Y_out = Y_q * (M * F_q) + Y_i * (1 - M)
    used = torch.cat([M + (1 - M) * F_p, M * F_q + (1 - M)]).bool()
    Y = sadt.bidirectional(Y_l, Y_hat.masked_fill(~M_filter, IGNORE), M_cut)
    assert torch.equal(Y.long(), torch.cat([Y_in, Y_out]).masked_fill(~used, IGNORE))


def test_sadt_eq3_eq4_partial_loss():
    Q, Y, M_cut = (
        torch.randn(4, 3, 9, 9),
        random_labels(4, 9, 9),
        sadt.cut_mask(torch.empty(9, 9), 2 / 3),
    )
    M, (F_p, F_q) = M_cut.expand(2, 9, 9), torch.rand(2, 2, 9, 9) < 0.8
    real, pseudo = torch.cat([M, ~M]), torch.cat([~M & F_p, M & F_q])
    Y = Y.masked_fill(~(real | pseudo), IGNORE)
    (Q_in, Q_out), (Y_in, Y_out) = Q.chunk(2), Y.chunk(2)
    L_in = literal_seg_loss(Q_in, Y_in, M) + 0.5 * literal_seg_loss(Q_in, Y_in, ~M & F_p)
    L_out = literal_seg_loss(Q_out, Y_out, ~M) + 0.5 * literal_seg_loss(Q_out, Y_out, M & F_q)
    assert sadt.partial_loss(Q, Y, M_cut, 0.5) == pytest.approx(L_in + L_out)
    pooled = 2 * literal_seg_loss(Q, Y, real) + literal_seg_loss(Q, Y, pseudo)
    assert sadt.pooled_partial_loss(Q, Y, M_cut, 0.5) == pytest.approx(pooled)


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
    probs = torch.randn(2, 3, 10, 10).softmax(dim=1)
    H = -(probs * probs.log()).sum(dim=1)
    kept = sadt.entropy_filter(probs, 0.2)
    assert kept.sum() == 160 and H[kept].max() < H[~kept].min()
    assert sadt.entropy_filter(probs, 0).all() and sadt.entropy_filter_per_class(probs, 0).all()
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


def test_sadt_the_filter_takes_a_batch_of_any_size():
    probs = torch.rand(2, 2, 3000, 3000)
    kept = sadt.entropy_filter_per_class(probs, 0.2)[probs[:, 1] > probs[:, 0]]
    assert kept.float().mean() == pytest.approx(0.8, abs=0.01)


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


@pytest.mark.parametrize("ours", [False, True])
def test_sadt_step_never_reads_a_value_back_from_the_device(ours):
    # A meta tensor has no values, so .item(), .cpu() or a boolean index would raise here.
    settings = dict(filter_per_class=ours, pool_regions=ours, jitter=0.2 * ours)
    loop = sadt_step(device=torch.device("meta"), largest_component=True, **settings)
    assert loop.logged["L_contra"].is_meta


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
        net = dsal.make_network(dsal.Config(width=2, smooth_heads=smooth), channels=1, classes=3)
        heads.append(net.eval().heads(x))
    for blocks, smooth, k in zip(*heads, (4, 2, 1), strict=True):
        small = blocks[..., ::k, ::k].detach().numpy()
        expected = ndimage.zoom(small, (1, 1, k, k), order=1, mode="nearest", grid_mode=True)
        assert smooth.detach().numpy() == pytest.approx(expected, abs=1e-5)


def test_dsal_mean_dsc_by_hand():
    lower, middle, final = np.array([[1, 1, 0, 0], [1, 1, 1, 3], [0, 1, 1, 0]])
    assert dsal.mean_dsc(lower, middle, final) == pytest.approx((1 / 2 + (4 / 5 + 0) / 2) / 2)


def test_dsal_eq3_confidence():
    P = torch.randn(1, 2, 5, 6).softmax(dim=1)
    assert dsal.confidence(P).item() == pytest.approx((P[:, 1] - 0.5).abs().mean().item())
    assert dsal.confidence(torch.full((1, 4, 2, 2), 0.25)) == 0


def test_dsal_eq4_threshold_is_the_top_bins_edge():
    scores = np.random.default_rng(0).uniform(0.3, 0.5, 50).tolist()
    assert dsal.confidence_threshold(scores, 10) == pytest.approx(np.histogram(scores, 10)[1][-2])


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
