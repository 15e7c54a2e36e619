"""SADT: Stochastic Augmented-Based Dual-Teaching for Semi-Supervised Medical Image Segmentation.

Liu et al., Computers, Materials & Continua 82(1), 2025, doi 10.32604/cmc.2024.056478.

A U-Net first learns from the few labelled images. It then goes on as a student, on images that
are part labelled and part unlabelled: a box of the one is pasted into the other. Teacher 1 labels
the unlabelled part, bar the pixels that it is least sure of. Teacher 2 gives the features that
the student's own, perturbed, must match class by class. Both are running averages of the student.

    X_l, Y_l      labelled images and their labels; the batch's halves are i and j
    X_u, Y_hat    unlabelled images and Teacher 1's pseudo-labels; the halves are p and q
    M_cut         False inside the pasted box, True around it
    M_filter      True where a pseudo-label is sure enough to be used
    X_mix         a labelled box in a labelled image
    X_in, X_out   an unlabelled box in a labelled image, and the reverse
    beta_t        the share of the pixels that M_filter drops at step t
    Q             the student's logits
    f, f_teacher  a pixel's embedding by the student, and by Teacher 2 (the paper's f~)
    B, C, H, W    images, classes, height and width
    N, P, D       patches, pixels in a patch, and channels

    python sadt.py                                            # synthetic hearts, a minute
    python sadt.py --data acdc --ratio 0.05                   # the paper's protocol, for a GPU
    python sadt.py --data acdc --ratio 0.05 --preset fast     # for a laptop
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import data
import plots
from metrics import IGNORE, seg_loss
from support import presets
from support.compiling import fusable
from support.files import InputError
from support.flags import Count, Positive, Settings, Share, Weight, parse, short_errors
from support.muon import Muon
from support.predict import predict
from support.run import Run, start
from unet import UNet, parameter_groups, set_rate

Inputs = Literal["labelled+mix", "mix", "labelled+both-mixes", "labelled"]


@dataclass
class Config(Settings):
    """Train SADT, or a baseline, on a few labelled images and many unlabelled ones."""

    # These defaults are the `paper` preset on ACDC; support/presets.py has the others. In brackets
    # is where each value comes from. A new field is a new flag.
    # The labels, the network and its training:
    ratio: Share = 0.1  # share of the training cases that keep their labels; 1 for a folder
    width: Positive = 16  # channels of the U-Net's first level (BCP)
    dropout: bool = True  # in the U-Net's encoder (BCP)
    batch: Annotated[int, 4, 4096] = 24  # half labelled, half not; a multiple of 4 (Sec. 4.3)
    pretrain_steps: Count = 10_000  # of stage 1 (Sec. 4.3)
    steps: Count = 30_000  # T, of stage 2 (Sec. 4.3)
    optimizer: Literal["sgd", "adamw", "muon"] = "sgd"  # SGD has momentum 0.9 (Sec. 4.3)
    lr: Weight = 0.01  # the learning rate at the start of each stage (Sec. 4.3)
    lr_end: Share = 0.1  # and at its end, as a share of that (Sec. 4.3)
    weight_decay: Weight = 5e-4  # (Sec. 4.3)
    ema: Share = 0.999  # the alpha of Sec. 3.1: how much of itself a teacher keeps
    # Copy-paste:
    box: Share = 2 / 3  # the beta of Sec. 3.2: the side of M_cut's box
    pretrain_on: Inputs = "labelled+mix"  # what stage 1 sees (Sec. 3.2; ablated in Table 6)
    beta_0: Share = 0.02  # share of pseudo-labels filtered at first (ours); 0: no filter (Table 7)
    largest_component: bool = False  # pseudo-labels keep one region a class (BCP; for hearts only)
    alpha: Weight = 0.5  # weight of pseudo-labelled pixels in Eq. 3-4 (BCP)
    lambda_sup: Weight = 1.0  # weight of L_sup (Sec. 3.1); 0: none (Table 8)
    # The contrastive loss and its perturbations:
    lambda_d: Weight = 0.5  # weight of the deep contrastive loss (Sec. 4.5.5); 0: none (Table 10)
    lambda_s: Weight = 0.5  # weight of the shallow contrastive loss (Sec. 4.5.5)
    lambda_consistency: Weight = 0.0  # weight of the loss that Table 8's last row tries and drops
    tau: Annotated[float, 0.02, 100] = 0.5  # the temperature of Eq. 6 (ELN)
    cross_batch: bool = True  # a patch runs through every image of the batch (Sec. 2.3; ELN)
    patch: Positive = 8  # h, the side of Eq. 6's patches (ours)
    patches: Positive = 8  # patches sampled from each feature space in a step (ours)
    k: Annotated[int, 0, 4] = 2  # K, the most perturbations in a step (Sec. 4.5.4); 0: none
    fixed_perturbations: bool = False  # always the pool's first K, at one strength (Table 9)
    # Baselines, and what `fast` adds to the paper:
    method: Literal["sadt", "bcp", "supervised"] = "sadt"  # the baselines only change settings
    hold_out: Share = 1.0  # after this share of the steps, masks set aside are trained on (ours)
    grow: bool = False  # images start small, and reach --size in stage 2's last quarter (ours)
    filter_per_class: bool = False  # an entropy threshold for each foreground class (ours)
    pool_regions: bool = False  # L_part pools X_in's and X_out's regions by kind of label (ours)
    second_view: bool = False  # X_u is turned and zoomed after Teacher 1 has labelled it (ours)
    one_pair: bool = False  # L_sup and L_contra see two images of the batch, to save time (ours)


# Sec. 3.1: the student and its teachers ----------------------------------------------------------


class Network(nn.Module):
    """A U-Net with the deep and shallow projectors H_d and H_s, which serve only in training."""

    def __init__(self, cfg: Config, channels: int, classes: int) -> None:
        super().__init__()
        self.unet = UNet(channels, classes, cfg.width, cfg.dropout, cfg.fold, cfg.encoder)
        # Ours: two 1 x 1 convolutions each, written as linear layers on a pixel's channels.
        self.projectors = nn.ModuleList(
            nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 32))
            for inputs in (4 * cfg.width, cfg.width)
        )


@torch.no_grad()
def ema_update(teacher: nn.Module, student: nn.Module, ema: float) -> None:
    """theta_t = ema theta_t + (1 - ema) theta_s, for BatchNorm's statistics too."""
    theta_t, theta_s = (
        [x for x in net.state_dict().values() if x.is_floating_point()]
        for net in (teacher, student)
    )
    torch._foreach_lerp_(theta_t, theta_s, 1 - ema)  # `lerp_` on every tensor, in one call


# Sec. 3.2: effective copy-paste ------------------------------------------------------------------


def cut_mask(images: Tensor, box: float) -> Tensor:
    """M_cut (H, W). The paper's "zero-centred" box lies at random, one for the batch, as in BCP."""
    height, width = images.shape[-2:]
    h, w = int(box * height), int(box * width)
    top, left = (int(torch.randint(room + 1, ())) for room in (height - h, width - w))
    M_cut = torch.ones(height, width, dtype=torch.bool, device=images.device)
    M_cut[top : top + h, left : left + w].fill_(False)
    return M_cut


def paste(around: Tensor, inside: Tensor, M_cut: Tensor) -> Tensor:
    """around * M_cut + inside * (1 - M_cut), for images and for labels alike."""
    return torch.where(M_cut, around, inside)


def labelled_inputs(kind: Inputs, Z_l: Tensor, M_cut: Tensor) -> list[Tensor]:
    """X_l and X_mix, or the alternatives of Table 6. Given Y_l, their labels."""
    Z_i, Z_j = Z_l.chunk(2)
    inputs = [Z_l] if "labelled" in kind else []
    if "mix" in kind:
        inputs.append(paste(Z_i, Z_j, M_cut))
    if "both" in kind:
        inputs.append(paste(Z_j, Z_i, M_cut))
    return inputs


def pretrain_loss(Ps: Sequence[Tensor], Ys: Sequence[Tensor]) -> Tensor:
    """L_pre = L_seg(P_l, Y_l) + L_seg(P_mix, Y_mix)."""
    return torch.stack([seg_loss(P, Y) for P, Y in zip(Ps, Ys, strict=True)]).sum()


def pseudo_labels(probs: Tensor, largest_component: bool) -> Tensor:
    """Y_hat = argmax p: from (B, C, H, W) to (B, H, W)."""
    Y_hat = probs.max(dim=1).indices.byte()
    # From BCP, and not in SADT's text: each class keeps only its largest region.
    return data.largest_components(Y_hat, probs.shape[1]) if largest_component else Y_hat


def entropy(probs: Tensor) -> Tensor:
    """H(p) = -sum_c p_c log p_c: from (B, C, H, W) to (B, H, W)."""
    return -(probs * probs.clamp(min=1e-30).log()).sum(dim=1)


def entropy_filter(probs: Tensor, beta_t: float) -> Tensor:
    """M_filter (B, H, W): drop the share beta_t of the pixels that Teacher 1 is least sure of."""
    H = entropy(probs)
    # Departure: the text's "beta_t-th percentile" would keep nothing once beta_t reaches 0.
    dropped = min(round(beta_t * H.numel()), H.numel() - 1)
    eta = H.flatten().topk(dropped + 1, sorted=False).values.min()
    return H <= eta


def bidirectional(labelled: Tensor, unlabelled: Tensor, M_cut: Tensor) -> Tensor:
    """Eq. 1 on images, Eq. 2 on labels. The "in" half of the result comes first, then "out"."""
    (i, j), (p, q) = labelled.chunk(2), unlabelled.chunk(2)
    # Eq. 1: X_in = X_j M_cut + X_p (1 - M_cut);  X_out = X_q M_cut + X_i (1 - M_cut)
    # Eq. 2: Y_in = Y_j M_cut + Y_hat_p (1 - M_cut) M_filter, and Y_out likewise
    return torch.cat([paste(j, p, M_cut), paste(q, i, M_cut)])


def partial_loss(Q: Tensor, Y: Tensor, M_cut: Tensor, alpha: float) -> Tensor:
    """L_part = L_in + L_out. M_filter is already in Y, whose IGNORE pixels L_seg leaves out."""
    (Q_in, Q_out), (Y_in, Y_out) = Q.chunk(2), Y.chunk(2)  # (B/2, C, H, W) and (B/2, H, W)
    # Eq. 3: L_in = L_seg(Q_in, Y_in) M_cut + alpha L_seg(Q_in, Y_in) (1 - M_cut) M_filter
    L_in = seg_loss(Q_in, Y_in, M_cut) + alpha * seg_loss(Q_in, Y_in, ~M_cut)
    # Eq. 4: L_out = L_seg(Q_out, Y_out) (1 - M_cut) + alpha L_seg(Q_out, Y_out) M_cut M_filter
    L_out = seg_loss(Q_out, Y_out, ~M_cut) + alpha * seg_loss(Q_out, Y_out, M_cut)
    return L_in + L_out


# Sec. 3.3: deep-shallow spatial contrastive learning ---------------------------------------------


@fusable
def contrastive_loss(f: Tensor, f_teacher: Tensor, labels: Tensor, tau: float) -> Tensor:
    """Eq. 6 within each of N patches of P pixels: embeddings (N, P, D), labels (N, P)."""
    # d(f_i, f~_j) = exp(cos(f_i, f~_j) / tau)
    log_d = (F.normalize(f, dim=2) / tau) @ F.normalize(f_teacher, dim=2).mT  # (N, P, P)
    d = log_d.exp()
    V = labels != IGNORE  # a filtered pixel has no class, so it takes no part
    positive = ((labels[:, :, None] == labels[:, None, :]) & V[:, None, :]).float()  # Omega_p of i
    negative = V[:, None, :].float() - positive  # and Omega_n
    # Eq. 6: -log(d_ij / (d_ij + sum_{k in Omega_n} d_ik)), for each i and each j in Omega_p
    pairs = (d + (d * negative).sum(dim=2, keepdim=True)).log() - log_d
    # Departure: the mean over Omega_p. The printed sum grows with h^2 and drowns the other losses.
    per_pixel = (pairs * positive).sum(dim=2) / positive.sum(dim=2).clamp(min=1)
    return per_pixel.sum() / V.sum().clamp(min=1)


def sample_patches(
    maps: Sequence[Tensor], labels: Tensor, h: int, count: int, cross_batch: bool = True
) -> list[Tensor]:
    """The same patches from each of `maps` (B, H, W, D), and last from `labels` (B, H, W).

    A patch is one h x h window through every image, so its P = B h^2 pixels pair "across the
    entire batch" (Sec. 2.3). One with a single class adds 0 to Eq. 6, so the others go first.
    """
    h = min(h, *labels.shape[1:])
    pixel = torch.arange(labels.numel(), device=labels.device).view(labels.shape)
    windows = pixel.unfold(1, h, h).unfold(2, h, h).reshape(len(labels), -1, h * h)
    patches = windows.transpose(0, 1).flatten(1) if cross_batch else windows.flatten(0, 1)
    classes = labels.flatten()[patches]  # (patches, P)
    several = classes.amin(dim=1) < classes.masked_fill(classes == IGNORE, 0).amax(dim=1)
    priority = several + torch.rand(len(patches), device=labels.device)
    chosen = priority.topk(min(count, len(patches))).indices
    features = [m.flatten(0, 2)[patches[chosen]].float() for m in maps]
    return [*features, classes[chosen]]  # each (N, P, D), and (N, P)


def dsscl_loss(
    cfg: Config,
    student: Network,
    teacher2: Network,
    maps: Sequence[Tensor],
    teacher_maps: Sequence[Tensor],
    Y: Tensor,
) -> Tensor:
    """L_contra = lambda_d L_contra_d + lambda_s L_contra_s."""
    losses = []
    for space, weight in enumerate([cfg.lambda_d, cfg.lambda_s]):  # deep, then shallow
        stride = Y.shape[1] // maps[space].shape[1]
        labels = Y[:, stride // 2 :: stride, stride // 2 :: stride]  # at the map's size
        pair = [maps[space], teacher_maps[space]]
        f, f_teacher, labels = sample_patches(pair, labels, cfg.patch, cfg.patches, cfg.cross_batch)
        # A projector sees one pixel at a time, so only the sampled patches need go through it.
        f = student.projectors[space](perturb(f, cfg.k, cfg.fixed_perturbations))
        f_teacher = teacher2.projectors[space](f_teacher)
        losses.append(weight * contrastive_loss(f, f_teacher, labels, cfg.tau))
    return losses[0] + losses[1]


# Sec. 3.4: the stochastic feature perturbation pool ----------------------------------------------
# We could not read the paper's Table 1. These four come from CCT and UniMatch, on which it builds.
# Each takes features (N, P, D) and a strength s from 0 to 0.5.


def drop_channels(f: Tensor, s: float) -> Tensor:
    return f * F.dropout(torch.ones_like(f[:, :1]), s)


def drop_elements(f: Tensor, s: float) -> Tensor:
    return F.dropout(f, s)


def add_noise(f: Tensor, s: float) -> Tensor:
    return f * torch.empty_like(f).uniform_(1 - s, 1 + s)


def drop_most_active(f: Tensor, s: float) -> Tensor:
    activity = f.detach().mean(dim=2, keepdim=True)
    return f * (activity <= activity.quantile(1 - s / 2, dim=1, keepdim=True))


POOL = (drop_channels, drop_elements, add_noise, drop_most_active)


def perturb(f: Tensor, k: int, fixed: bool = False) -> Tensor:
    """SFPP: from none to K of the pool's perturbations, each at a random strength."""
    drawn = torch.randperm(len(POOL))[: int(torch.randint(k + 1, ()))].tolist()
    for index in range(k) if fixed else drawn:
        f = POOL[index](f, 0.25 if fixed else 0.5 * float(torch.rand(())))
    return f


# Sec. 3.1 and 4.3: the two stages and the total loss ---------------------------------------------


def learning_rate(cfg: Config, progress: float) -> float:
    """The polynomial schedule of Sec. 4.3, with UGCL's power. It restarts in each stage."""
    return float(cfg.lr * (cfg.lr_end + (1 - cfg.lr_end) * (1 - progress) ** 0.9))


def pretrain(cfg: Config, run: Run, unet: UNet, stage: str, T: int) -> None:
    """Stage 1: labelled images alone. `unet` ends with its best weights on validation."""
    optimizer = make_optimizer(cfg, unet)
    for t in run.steps(stage, T, unet, save=[unet, optimizer], scale=growth(cfg, stage)):
        X_l, Y_l = run.labelled.sample(cfg.batch // 2)
        M_cut = cut_mask(X_l, cfg.box)
        Xs = labelled_inputs(cfg.pretrain_on, X_l, M_cut)  # X_l and X_mix
        Ys = labelled_inputs(cfg.pretrain_on, Y_l, M_cut)
        Ps = unet(data.jitter(torch.cat(Xs), cfg.jitter)).split([len(X) for X in Xs])
        L_pre = bcp_loss(Ps[0], Ys[0], M_cut) if cfg.pretrain_on == "mix" else pretrain_loss(Ps, Ys)

        set_rate(optimizer, learning_rate(cfg, t / T))
        optimizer.zero_grad()
        L_pre.backward()
        optimizer.step()
        run.log(L_pre=L_pre)


def self_train(cfg: Config, run: Run, student: Network, stage: str, T: int) -> None:
    """Stage 2 (Fig. 2): the student and both teachers start from stage 1's weights."""
    # With one start and one EMA rule, the teachers' U-Nets keep equal weights: they differ in role
    # alone. Both stay in train mode, with dropout and batch statistics, as BCP's teacher does.
    teacher1 = run.place(copy.deepcopy(student.unet)).requires_grad_(False)
    teacher2 = run.place(copy.deepcopy(student)).requires_grad_(False)
    optimizer = make_optimizer(cfg, student)
    parts, B = (student, teacher1, teacher2, optimizer), cfg.batch // 2
    filter_rule = entropy_filter_per_class if cfg.filter_per_class else entropy_filter
    part_rule = pooled_partial_loss if cfg.pool_regions else partial_loss
    some = slice(0, B, B // 2 if cfg.one_pair else 1)  # in the paper, all of a batch

    for t in run.steps(stage, T, student.unet, save=parts, scale=growth(cfg, stage)):
        X_l, Y_l = run.labelled.sample(B)  # (B, channels, H, W) and (B, H, W)
        X_u, _ = run.unlabelled.sample(B)

        probs = teacher1(X_u).softmax(dim=1)  # p = f(X_u; theta_t1): (B, C, H, W)
        Y_kept = Y_hat = pseudo_labels(probs, cfg.largest_component)
        if beta_t := cfg.beta_0 * (1 - t / T):
            # Departure: Eq. 2 multiplies by M_filter, which would call a filtered pixel background.
            Y_kept = Y_hat.masked_fill(~filter_rule(probs, beta_t), IGNORE)
        # Ours, and off in the paper: the student sees p and q from another side than Teacher 1 did.
        X_pq, Y_pq = run.labelled.augment(X_u, Y_kept) if cfg.second_view else (X_u, Y_kept)
        M_cut = cut_mask(X_l, cfg.box)
        X = bidirectional(X_l, X_pq, M_cut)  # Eq. 1: X_in, then X_out
        Y = bidirectional(Y_l, Y_pq, M_cut)  # Eq. 2
        Xs = labelled_inputs("labelled+mix", X_l[some], M_cut) if cfg.lambda_sup else []
        Ys = labelled_inputs("labelled+mix", Y_l[some], M_cut) if cfg.lambda_sup else []

        # Eq. 5: Q = f(X; theta_s), of X_in and X_out (the first B), then of X_l and X_mix
        Q, *maps = student.unet.features(data.jitter(torch.cat([X, *Xs]), cfg.jitter))
        L_part = part_rule(Q[:B], Y, M_cut, cfg.alpha)  # Eq. 3-4
        L_sup = L_contra = Q.new_zeros(())  # a term of weight 0 is not worked out
        if cfg.lambda_sup:  # L_seg(Q_l + Q_mix, Y_l + Y_mix), where "+" joins two batches
            L_sup = cfg.lambda_sup * seg_loss(Q[B:], torch.cat(Ys))
        if cfg.lambda_d or cfg.lambda_s or cfg.lambda_consistency:
            Q_teacher, *teacher_maps = teacher2.unet.features(X[some])  # deep, then shallow
            maps = [m[some] for m in maps]
            L_contra = dsscl_loss(cfg, student, teacher2, maps, teacher_maps, Y[some])  # Eq. 6
            if cfg.lambda_consistency:
                L_contra = L_contra + cfg.lambda_consistency * consistency_loss(Q[some], Q_teacher)
        L = L_sup + L_part + L_contra

        set_rate(optimizer, learning_rate(cfg, t / T))
        optimizer.zero_grad()
        L.backward()
        optimizer.step()
        ema_update(teacher1, student.unet, cfg.ema)
        ema_update(teacher2, student, cfg.ema)

        run.log(L_part=L_part, L_sup=L_sup, L_contra=L_contra)
        run.log(predicted=run.shares(Y_hat), kept=run.shares(Y_kept))
        if t == 0:
            plots.sadt_step(run.out, X_u, entropy(probs), X, Y, M_cut, Y_hat, Y_kept)


# Baselines, and what is ours ---------------------------------------------------------------------


def bcp_loss(P_mix: Tensor, Y_mix: Tensor, M_cut: Tensor) -> Tensor:
    """BCP's stage 1 sees X_mix alone, and scores the box and its surround apart."""
    return seg_loss(P_mix, Y_mix, M_cut) + seg_loss(P_mix, Y_mix, ~M_cut)


def consistency_loss(Q: Tensor, Q_teacher: Tensor) -> Tensor:
    """What the last row of Table 8 tries, and drops."""
    return F.mse_loss(Q.softmax(dim=1), Q_teacher.softmax(dim=1))


def entropy_filter_per_class(probs: Tensor, beta_t: float) -> Tensor:
    """Ours. A heart is a few percent of the pixels, and the least sure: one eta drops most of it.

    The background stays whole, as its doubtful pixels are what holds false positives down.
    """
    H, Y_hat = entropy(probs), probs.max(dim=1).indices  # (B, H, W)
    foreground = torch.arange(1, probs.shape[1], device=probs.device)
    step = 1 + H.numel() // 2**22  # nanquantile takes only so many values
    by_class = H.flatten()[::step].where(Y_hat.flatten()[::step] == foreground[:, None], torch.nan)
    etas = by_class.nanquantile(1 - beta_t, dim=1, interpolation="higher")  # (C - 1,)
    return H <= F.pad(etas, (1, 0), value=torch.inf).nan_to_num(torch.inf)[Y_hat]


def pooled_partial_loss(Q: Tensor, Y: Tensor, M_cut: Tensor, alpha: float) -> Tensor:
    """Ours: Eq. 3-4 with the two labelled regions in one L_seg, and the two others in a second.

    Around the box, a class is often only a few wrong pseudo-labels. Dice ignores size, so taken
    there alone it drives the student hard towards them.
    """
    (Q_in, Q_out), (Y_in, Y_out) = Q.chunk(2), Y.chunk(2)
    labelled = seg_loss(paste(Q_in, Q_out, M_cut), paste(Y_in, Y_out, M_cut))  # swap the boxes back
    unlabelled = seg_loss(paste(Q_out, Q_in, M_cut), paste(Y_out, Y_in, M_cut))
    return 2 * (labelled + alpha * unlabelled)


def make_optimizer(cfg: Config, net: nn.Module) -> torch.optim.Optimizer:
    """SGD (Sec. 4.3), or a short recipe's."""
    if cfg.optimizer == "muon":
        return Muon(net, cfg.weight_decay)
    if cfg.optimizer == "adamw":
        return torch.optim.AdamW(parameter_groups(net), weight_decay=cfg.weight_decay, fused=True)
    return torch.optim.SGD(parameter_groups(net), momentum=0.9, weight_decay=cfg.weight_decay)


def growth(cfg: Config, stage: str) -> Callable[[int], float]:
    """Ours: with `grow`, stage 2's quarters see 4/7, 5/7, 6/7 and the whole of each side."""

    def scale(t: int) -> float:
        steps_left = max(0, cfg.steps - 1 - t * (stage == "self-training"))
        return 1 - cfg.grow * (4 * steps_left // max(1, cfg.steps)) / 7

    return scale


# The command -------------------------------------------------------------------------------------


@short_errors()
def main(argv: Sequence[str] | None = None) -> None:
    cfg = parse(Config, presets.sadt, argv)
    if cfg.predict is not None:
        return predict(cfg)
    if cfg.batch % 4:
        raise InputError("--batch must be a multiple of 4, to split into i, j, p and q.")
    first_size = data.scaled(cfg.crop or cfg.size, growth(cfg, "pre-training")(0))
    if cfg.fold and cfg.pretrain_on == "mix" and (cfg.batch, *first_size) == (4, 32, 32):
        raise InputError("BatchNorm would see a single value. Raise --size or --batch.")
    if cfg.hold_out < 1 and cfg.data in data.NAMED:
        raise InputError("--hold-out is for your own folder: a named set keeps its splits.")

    with start(__file__, cfg, data.semi_supervised) as run:
        run.planned = cfg.pretrain_steps + cfg.steps
        student = run.place(Network(cfg, run.channels, run.classes))
        run.initialise(student.unet)
        pretrain(cfg, run, student.unet, "pre-training", cfg.pretrain_steps)
        stage_1 = run.once("stage 1", run.dice, student.unet)
        if run.semi_supervised:
            self_train(cfg, run, student, "self-training", cfg.steps)
        else:  # --method supervised, or no image is unlabelled: stage 1 goes on
            pretrain(cfg, run, student.unet, "self-training", cfg.steps)

        plots.summary(run.out, run.examples(student.unet))
        run.finish(student.unet, run.trained_on().slices(), pretrain=stage_1)


if __name__ == "__main__":
    main()
