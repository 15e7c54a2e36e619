"""DSAL: Deeply Supervised Active Learning from Strong and Weak Labelers.

Zhao et al., IEEE Journal of Biomedical and Health Informatics 25(10), 2021, arXiv 2101.09057.

A U-Net is trained with a classifier on each of its last three decoder levels. Where the three
disagree about an unlabelled image, the network does not understand it, and that image goes to
the strong labeller: the oracle, a person. Where they agree and are confident, the weak labeller,
an ensemble of dense CRFs, refines the network's own mask for free. Then the network is fine-tuned.

    L_0, U          the cases labelled at the start, and the unlabelled pool
    l, m, f         the lower, middle and final classifiers, or heads
    P               the final head's probabilities
    Mean-DSC        how well l and m agree with f: low means uncertain
    C(x), t_conf    a case's confidence, and the least that a pseudo-label needs
    K_strong/weak   the cases that each labeller gets in a round
    psi_u, psi_p    a CRF's cost of one pixel's label, and of two pixels' differing
    D, C, H, W      a case's slices (1 for a picture), classes, height and width

    python dsal.py                                  # synthetic hearts, a minute
    python dsal.py --data isic2017                  # the paper's protocol, for a GPU
    python dsal.py --data isic2017 --preset fast    # for a laptop
    python dsal.py --data FOLDER --oracle human     # you are the oracle
"""

import importlib.util
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage, optimize
from torch import Tensor
from torch.optim import Adam

import data
import plots
from metrics import cross_entropy_and_dice, mean_dice
from support import presets
from support.campaign import Person, first_queue
from support.files import InputError, note
from support.flags import Count, Positive, Settings, Share, Weight, parse, short_errors
from support.muon import Muon
from support.oracle import Oracle
from support.predict import predict
from support.processes import in_processes
from support.run import Run, since_best, start
from support.scans import Scans
from support.scoring import each_case
from unet import Committee, DSUNet, dropout_on, parameter_groups, set_rate

Strategy = Literal[
    "dsal", "random", "entropy", "mc-dropout", "ceal", "ensemble-s", "ensemble-js", "full"
]
Query = dict[str, Any]  # "strong" and "weak": names of cases, best first. The rest is for figures.
CRF = dict[str, float]  # the hyperparameters named in SEARCH_SPACE
Labels = dict[str, Tensor]  # each case's classes, (D, H, W)
Net = DSUNet | Committee  # a committee only for the ensemble baselines


@dataclass
class Config(Settings):
    """Train with DSAL, or a baseline, choosing round by round which cases to label."""

    # These defaults are the paper's on ISIC 2017, unless brackets say otherwise; support/presets.py
    # has the other presets. A new field is a new flag.
    # Queries:
    oracle: Literal["simulated", "human"] = "simulated"  # human: stop each round for your masks
    initial: Annotated[int, 3, math.inf] | None = None  # cases in L_0 (unset: 3/8, as 600 of 1600)
    rounds: Count = 9  # T
    k_strong: Positive = 35  # K_strong, the cases that the oracle labels in a round
    k_weak: Count = 20  # K_weak, the cases pseudo-labelled in a round; 0: none (Table IV)
    weak_from: Positive = 5  # the first round with pseudo-labels
    bins: Positive = 10  # B, of the confidence histogram; 1: no confidence criterion (Table IV)
    # The weak labeller:
    crf: bool = True  # refine pseudo-labels with the CRF ensemble (Table IV)
    crf_members: Positive = 9  # CRFs in the ensemble (ours; the authors' code has 50)
    crf_spread: Share = 0.05  # their standard deviation, as a share of the centre (ours)
    crf_trials: Positive = 40  # of the TPE search for the centre (ours)
    crf_rounds: Count = 3  # of greedy re-centring, at most (ours)
    # The network and its training:
    size: tuple[int, int] = (192, 240)  # a slice is resized to N, or H W; multiples of 16
    grey: bool = True  # turn colour images grey
    norm: Literal["min-max", "z-score"] = "z-score"  # of each case's intensities
    flips: Literal["auto", "all", "horizontal", "none"] = "none"  # all: quarter turns too
    rotate: Weight = 0.0  # the largest random rotation, in degrees
    width: Positive = 32  # channels of the U-Net's first level (the authors' code)
    batch_norm: bool = False  # (the authors' code has none)
    loss: Literal["dice", "cross-entropy", "both"] = "dice"  # each head's loss, L_c
    alpha_l: Weight = 0.1  # weight of the lower head in Eq. 2
    alpha_m: Weight = 0.3  # of the middle head
    alpha_f: Weight = 0.6  # of the final head
    batch: Annotated[int, 2, 4096] = 32  # images in a step
    epochs: Count | None = 15  # of training on L_0
    round_epochs: Count | None = 10  # of fine-tuning in each round
    lr: Weight = 1e-5  # the learning rate at the start of each round
    lr_end: Share = 1.0  # and at its end, as a share of that
    patience: Count = 0  # end a round after so many epochs with no lower validation loss; 0: never
    lr_patience: Count = 0  # divide the rate by 10 after so many, at most twice; 0: never
    # Baselines, and what the short presets add to the paper:
    strategy: Strategy = "dsal"  # what chooses the queries; full has every label from the start
    query_empty: bool = False  # query no-detections first, if no labelled case is empty (ours)
    shortlist: Positive = 1  # a labeller's cases are spread over so many times as many (ours)
    weak_views: bool = False  # a pseudo-label comes from the mean over the flips (ours)
    weak_share: Share = 0.0  # of a batch, that is pseudo-labelled; 0: as it comes (ours)
    smooth_heads: bool = False  # enlarge heads l and m bilinearly, not in blocks (ours)
    dice_per_image: bool = False  # so a small lesion weighs as much as a large one (ours)
    steps: Count | None = None  # steps on L_0, in place of --epochs (ours)
    round_steps: Count | None = None  # steps in each round, in place of --round-epochs (ours)
    optimizer: Literal["adam", "muon"] = "adam"  # muon learns in fewer steps (ours)


# Eq. 1-2: deep supervision -----------------------------------------------------------------------


def head_loss(cfg: Config, logits: Tensor, labels: Tensor) -> Tensor:
    """One head's loss, from its logits (B, C, H, W) and the labels (B, H, W)."""
    # Eq. 1: L_c = -sum_i log p(y_i = t(x_i) | x_i; W, w^c), as a mean. ISIC uses Dice instead.
    # A softmax over two classes is a sigmoid, so this is RSNA's binary cross-entropy too.
    cross_entropy, dice = cross_entropy_and_dice(logits, labels, cfg.dice_per_image)
    losses = {"cross-entropy": cross_entropy, "dice": dice, "both": (cross_entropy + dice) / 2}
    return losses[cfg.loss]


def deep_loss(cfg: Config, heads: Sequence[Tensor], labels: Tensor) -> Tensor:
    """Eq. 2: L = alpha_l L_l + alpha_m L_m + alpha_f L_f."""
    L_l, L_m, L_f = (head_loss(cfg, logits, labels) for logits in heads)
    return cfg.alpha_l * L_l + cfg.alpha_m * L_m + cfg.alpha_f * L_f


# Eq. 3-4: the criteria ---------------------------------------------------------------------------


def mean_dsc(lower: np.ndarray, middle: np.ndarray, final: np.ndarray) -> float:
    """Mean-DSC = (L-DSC + M-DSC) / 2, of the three heads' masks (D, H, W)."""
    return (mean_dice(lower, final) + mean_dice(middle, final)) / 2


def confidence(P: Tensor) -> Tensor:
    """Eq. 3: C(x) = mean |P - 0.5|, or top probability less 1 / C. From (D, C, H, W) to (D,)."""
    return P.amax(dim=1).mean(dim=(1, 2)) - 1 / P.shape[1]


def confidence_threshold(scores: Sequence[float], bins: int) -> float:
    """Eq. 4: t_conf, the left edge of the histogram's top bin."""
    # Departure: the printed formula drops "min +", and would then not be that edge.
    return min(scores) + (bins - 1) / bins * (max(scores) - min(scores))


def survey(net: DSUNet, pool: Scans, names: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Each case's Mean-DSC, confidence (Eq. 3) and mask, from one pass through the network."""

    def look(x: Tensor) -> list[Tensor]:
        heads = net.heads(x)  # lower, middle and final, each (D, C, H, W)
        return [confidence(heads[2].softmax(dim=1)), *(h.max(dim=1).indices.byte() for h in heads)]

    scores = {}
    for name, C, *masks in each_case(look, pool, names):
        lower, middle, final = (mask.cpu().numpy() for mask in masks)
        scores[name] = dict(
            mean_dsc=mean_dsc(lower, middle, final), confidence=float(C.mean()), mask=final
        )
    return scores


def select(cfg: Config, scores: dict[str, dict[str, Any]], empty_first: bool) -> Query:
    """The most uncertain cases for the strong labeller, the most certain for the weak (Fig. 3)."""
    # Ours: three empty masks agree perfectly and are fully confident. So a missed lesion would
    # be the best pseudo-label of all, and would never reach the oracle.
    detected = {name: s["confidence"] for name, s in scores.items() if s["mask"].any()}
    ranked = sorted(scores, key=lambda name: scores[name]["mean_dsc"])  # least certain first
    if empty_first:
        ranked.sort(key=lambda name: name in detected)
    t_conf = confidence_threshold(list(detected.values()) or [0], cfg.bins)
    # Ours: a shortlist above the paper's 1 names too many cases, which `from_shortlists` then cuts.
    K_strong, K_weak = cfg.shortlist * cfg.k_strong, cfg.shortlist * cfg.k_weak
    certain = [name for name in reversed(ranked[K_strong:]) if name in detected]
    weak = [name for name in certain if detected[name] >= t_conf]  # Eq. 4
    return dict(strong=ranked[:K_strong], weak=weak[:K_weak], t_conf=t_conf)


# Eq. 5-7: the weak labeller, an ensemble of dense CRFs -------------------------------------------

# Ours: Table I's values were fitted to other probabilities, so every run searches for its own.
SEARCH_SPACE = {
    "spatial_sigma": (1.0, 30.0),  # pixels
    "spatial_weight": (0.01, 10.0),
    "bilateral_sigma": (2.0, 60.0),  # pixels
    "intensity_sigma": (3.0, 60.0),  # of 255
    "bilateral_weight": (0.01, 10.0),
    "floor": (1e-4, 0.3),  # the least P: a Dice loss saturates P, and no neighbour could outvote it
    "steps": (1.0, 5.0),  # of mean-field inference
}


def dense_crf(image: np.ndarray, P: np.ndarray, crf: CRF) -> np.ndarray:
    """Eq. 5-7: the likeliest mask (H, W), given an image (channels, H, W) and P (C, H, W)."""
    from pydensecrf.densecrf import DenseCRF

    def columns(*planes: np.ndarray) -> np.ndarray:  # pydensecrf wants one column for each pixel
        return np.ascontiguousarray(np.concatenate(planes).reshape(-1, P[0].size), np.float32)

    position = np.indices(P.shape[1:], np.float32)
    intensity = image.astype(np.float32) - image.min()
    intensity *= 255 / (intensity.max() or 1)
    field = DenseCRF(P[0].size, len(P))
    # Eq. 6: E(y | I) = sum_i psi_u(y_i) + sum_{i<j} psi_p(y_i, y_j), where psi_u = -log P
    field.setUnaryEnergy(columns(-np.log(P.clip(min=crf["floor"]))))
    # Eq. 7: psi_p = [y_i != y_j] sum_m w_m exp(-|f_i - f_j|^2 / 2), f being features over sigmas
    spatial = columns(position / crf["spatial_sigma"])
    bilateral = columns(position / crf["bilateral_sigma"], intensity / crf["intensity_sigma"])
    field.addPairwiseEnergy(spatial, compat=crf["spatial_weight"])
    field.addPairwiseEnergy(bilateral, compat=crf["bilateral_weight"])
    # Eq. 5: P(y | I) = exp(-E(y | I)) / Z, approximated by mean field
    marginals = np.asarray(field.inference(max(1, round(crf["steps"]))))
    return np.asarray(marginals.argmax(axis=0), np.uint8).reshape(P.shape[1:])


def opinions(images: np.ndarray, P: np.ndarray, crfs: Sequence[CRF]) -> np.ndarray:
    """Every CRF's mask of every slice: (CRFs, D, H, W)."""
    jobs = [(image, p, crf) for crf in crfs for image, p in zip(images, P, strict=True)]
    return np.reshape(in_processes(dense_crf, jobs), (len(crfs), len(P), *P.shape[2:]))


def majority_vote(masks: np.ndarray) -> np.ndarray:
    """Each pixel's commonest class along the first axis."""
    votes = [(masks == c).sum(axis=0, dtype=np.uint16) for c in range(masks.max() + 1)]
    return np.asarray(np.argmax(votes, axis=0), np.uint8)


def fluctuate(centre: CRF, count: int, spread: float, rng: np.random.Generator) -> list[CRF]:
    """The centre, and others drawn from a sharp normal distribution around it."""
    return [centre] + [
        {name: value * max(0.1, rng.normal(1, spread)) for name, value in centre.items()}
        for _ in range(count - 1)
    ]


def search_crfs(cfg: Config, images: np.ndarray, P: np.ndarray, truth: np.ndarray) -> list[CRF]:
    """TPE finds the centre. Greedy rounds then re-centre the ensemble on its best member."""
    import optuna

    def dice(masks: np.ndarray) -> float:
        return float(np.mean([mean_dice(*pair) for pair in zip(masks, truth, strict=True)]))

    def objective(trial: optuna.Trial) -> float:
        crf = {key: trial.suggest_float(key, *span, log=True) for key, span in SEARCH_SPACE.items()}
        return dice(opinions(images, P, [crf])[0])

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    tpe = optuna.samplers.TPESampler(seed=cfg.seed % 2**32)
    study = optuna.create_study(direction="maximize", sampler=tpe)
    # The first trial is too weak to change a mask, so the search can always decline to do harm.
    study.enqueue_trial({name: low for name, (low, _) in SEARCH_SPACE.items()})
    study.optimize(objective, cfg.crf_trials)

    centre, rng, tried = study.best_params, np.random.default_rng(cfg.seed), []
    for _ in range(1 + cfg.crf_rounds):
        crfs = fluctuate(centre, cfg.crf_members, cfg.crf_spread, rng)
        masks = opinions(images, P, crfs)
        together, alone = dice(majority_vote(masks)), [dice(mask) for mask in masks]
        tried.append((together, crfs))
        if together >= np.mean(alone):  # the vote is no worse than its average member
            break
        centre = crfs[int(np.argmax(alone))]
    return max(tried, key=lambda pair: pair[0])[1]


@torch.no_grad()
def crf_inputs(net: Net, images: Tensor, views: str = "none") -> tuple[np.ndarray, np.ndarray]:
    """Some slices, and their P. With `views` (ours), its mean over those flips."""
    parts = (data.over_views(lambda v: net(v).softmax(dim=1), x, views) for x in images.split(8))
    P = torch.cat([part.cpu() for part in parts])
    return images.cpu().numpy(), P.numpy()


def fit_weak_labeller(cfg: Config, net: DSUNet, val: Scans, views: str) -> list[CRF]:
    """The search sees validation alone: labels already paid for, on images never trained on."""
    # Ours: only the more certain half, since only certain cases will come to the weak labeller.
    scores = survey(net, val, list(val.cases))
    ranked = sorted(scores, key=lambda name: -scores[name]["mean_dsc"] * scores[name]["mask"].any())
    names = ranked[: max(4, len(ranked) // 2)]
    truth = torch.cat([val.labels[name] for name in names]).cpu().numpy()
    some = slice(None, None, math.ceil(len(truth) / 60))  # volumes have more slices than it needs
    return search_crfs(cfg, *crf_inputs(net, val.of(names)[some], views), truth[some])


def weak_labels(
    net: Net, pool: Scans, names: Sequence[str], crfs: Sequence[CRF], views: str = "none"
) -> Labels:
    """Pseudo-labels (D, H, W): the CRFs' vote or, with no CRFs, the network's own mask."""

    def label(x: Tensor) -> Tensor:
        images, P = crf_inputs(net, x, views)
        mask = majority_vote(opinions(images, P, crfs)) if crfs else P.argmax(axis=1)
        return torch.from_numpy(mask).byte()

    labels = each_case(label, pool, names)
    return {name: mask.clone() for name, mask in labels if mask.any()}  # a CRF can erase a lesion


# Algorithm 1 -------------------------------------------------------------------------------------


def schedule(cfg: Config, t: int, slices: int) -> int:
    """The number of steps in Algorithm 1's round t. Round 0 is the training on L_0."""
    steps, epochs = (cfg.round_steps, cfg.round_epochs) if t else (cfg.steps, cfg.epochs)
    return (epochs or 0) * math.ceil(slices / cfg.batch) if steps is None else steps


def learning_rate(cfg: Config, progress: float, merits: Sequence[float]) -> float:
    """Constant on ISIC. On RSNA, a tenth for each time that validation has stalled."""
    stalls = sum(0 < cfg.lr_patience == since_best(merits[: n + 1]) for n in range(len(merits)))
    return float(cfg.lr * (1 - (1 - cfg.lr_end) * progress) * 0.1 ** min(stalls, 2))


def train(cfg: Config, run: Run, net: Net, t: int, labelled: data.Batches) -> None:
    """Round t's training. Round 0 is on L_0; later ones fine-tune on all that has a label."""
    count, epoch = (
        schedule(cfg, t, len(labelled.images)),
        math.ceil(len(labelled.images) / cfg.batch),
    )
    adam = cfg.optimizer == "adam"
    optimizer = Adam(parameter_groups(net), fused=True) if adam else Muon(net, 0.01)

    def merit() -> float:
        """Minus the validation loss."""
        val = run.scans["val"]
        outputs = each_case(net, val, val.cases)
        return -sum(head_loss(cfg, logits, val.labels[name]).item() for name, logits in outputs)

    # RSNA watches validation after each epoch, and keeps the best. ISIC keeps the last weights.
    every, keep = (epoch, merit) if cfg.patience or cfg.lr_patience else (max(1, count // 2), None)
    net.train()
    for step in run.steps(f"round {t}", count, net, [net, optimizer], every, keep, cfg.patience):
        if isinstance(net, DSUNet):
            X, Y = labelled.sample(cfg.batch)  # (B, channels, H, W) and (B, H, W)
            L = deep_loss(cfg, net.heads(data.jitter(X, cfg.jitter)), Y)  # Eq. 2
        else:
            L = ensemble_loss(cfg, net, labelled)

        set_rate(optimizer, learning_rate(cfg, step / count, run.merits))
        optimizer.zero_grad()
        L.backward()
        optimizer.step()
        run.log(L=L)
    net.eval()


def query(cfg: Config, net: Net, oracle: Oracle) -> Query:
    """Algorithm 1's choice: score what is left of the pool, and choose for both labellers."""
    if cfg.strategy != "dsal" or isinstance(net, Committee):
        return baseline_query(cfg, net, oracle.pool, oracle.unlabelled())
    scores = survey(net, oracle.pool, oracle.unlabelled())
    chosen = select(cfg, scores, cfg.query_empty and oracle.all_have_foreground())
    if cfg.shortlist > 1:  # ours
        chosen |= from_shortlists(cfg, net, oracle.pool, chosen["strong"], chosen["weak"])
    return chosen | {"scores": oracle.graded(scores)}


def active_learning(cfg: Config, run: Run, net: Net, oracle: Oracle) -> None:
    """Algorithm 1. `run.once` stores a result, so that a resumed run need not work it out again."""
    if cfg.strategy == "full":
        oracle.ask(0, {"strong": oracle.unlabelled()}, net)
    train(cfg, run, net, 0, oracle.training_set({}))
    oracle.record(0, net, {}, {})
    for t in range(1, cfg.rounds + 1):
        if oracle.exhausted(t) and cfg.strategy != "full":
            return note(f"the pool has run out, so round {t - 1} is the last.")
        chosen = run.once(f"query {t}", query, cfg, net, oracle)
        # The strong labeller's cases leave the pool for good.
        if not oracle.ask(t, chosen, net):
            return None  # a person has work to do
        # The weak labeller's cases stay in it, and are chosen afresh in the next round.
        weak = oracle.unlabelled(among=chosen["weak"]) if t >= cfg.weak_from else []
        views = run.flips if cfg.weak_views else "none"  # ours, as is weak_share
        crfs = []
        if weak and uses_crf(cfg):
            crfs = run.once("CRF search", fit_weak_labeller, cfg, net, run.scans["val"], views)
        pseudo = run.once(f"weak labels {t}", weak_labels, net, oracle.pool, weak, crfs, views)
        train(cfg, run, net, t, oracle.training_set(pseudo, cfg.weak_share))
        oracle.record(t, net, chosen, pseudo)


def uses_crf(cfg: Config) -> bool:
    return cfg.crf and cfg.strategy == "dsal" and cfg.k_weak > 0 and cfg.rounds >= cfg.weak_from


# What is ours ------------------------------------------------------------------------------------


def spread(features: Tensor, k: int) -> list[int]:
    """Of N cases' features (N, D), the most typical case in each of k clusters, by k-means."""
    f = F.normalize(features - features.mean(dim=0)).cpu()
    centres = f[torch.randperm(len(f))[:k]]
    for _ in range(20):
        nearest = torch.cdist(f, centres).argmin(dim=1, keepdim=True)
        centres = centres.scatter_reduce(0, nearest.expand_as(f), f, "mean", include_self=False)
    return sorted(optimize.linear_sum_assignment(torch.cdist(centres, f))[1].tolist())


def from_shortlists(
    cfg: Config, net: DSUNet, pool: Scans, strong: list[str], weak: list[str]
) -> Query:
    """Queries that the encoder finds unlike each other, and pseudo-labels by lot.

    The very least certain cases are often alike, and the very surest have little to teach.
    """
    if len(strong) > cfg.k_strong:
        deepest = each_case(lambda x: net.trunk.encode(x)[-1].float(), pool, strong)
        features = torch.stack([maps.mean(dim=(0, 2, 3)) for _, maps in deepest])
        strong = [strong[n] for n in spread(features, cfg.k_strong)]
    weak = [weak[n] for n in torch.randperm(len(weak))]
    # K_weak here counts slices: a short round could not use so many whole volumes.
    taken = np.cumsum([0, *(len(pool.images[pool.rows[name]]) for name in weak)])
    return dict(strong=strong, weak=weak[: np.searchsorted(taken, cfg.k_weak)])


# The baselines -----------------------------------------------------------------------------------


def make_network(cfg: Config, channels: int, classes: int) -> Net:
    """The DS U-Net that Algorithm 1 trains or, for the ensemble baselines, T_e = 3 of them."""
    design: dict[str, Any] = dict(channels=channels, classes=classes, width=cfg.width)
    design |= dict(batch_norm=cfg.batch_norm, smooth=cfg.smooth_heads)
    design |= dict(fold=cfg.fold, encoder=cfg.encoder)
    return Committee(3, **design) if cfg.strategy.startswith("ensemble") else DSUNet(**design)


def ensemble_loss(cfg: Config, committee: Committee, labelled: data.Batches) -> Tensor:
    """The members share nothing, not even a batch."""
    losses = []
    for net in committee.members:
        X, Y = labelled.sample(cfg.batch)
        losses.append(deep_loss(cfg, net.heads(data.jitter(X, cfg.jitter)), Y))
    return torch.stack(losses).sum()


# Each of these gives the uncertainty of every pixel, (D, H, W). A case's score is the mean.


def entropy(P: Tensor) -> Tensor:
    return torch.special.entr(P).sum(dim=-3)


def entropy_of_mean(net: Net, x: Tensor) -> Tensor:
    """With one network this is plain entropy (our addition); with three, ensemble-S."""
    return entropy(net(x).softmax(dim=1))


def jensen_shannon(net: Committee, x: Tensor) -> Tensor:
    """Ensemble-JS: the entropy of the mean, less the mean of the entropies."""
    P = torch.stack([member(x).softmax(dim=1) for member in net.members])
    return entropy(P.mean(dim=0)) - entropy(P).mean(dim=0)


def dropout_variance(net: Net, x: Tensor) -> Tensor:
    """MC dropout: the variance of P over T_m = 10 passes."""
    with dropout_on(net):
        P = torch.stack([net(x).softmax(dim=1) for _ in range(10)])
    return (P - P.mean(dim=0)).square().mean(dim=0).sum(dim=1)


def variance_far_from_contour(net: Net, x: Tensor) -> Tensor:
    """CEAL: every network doubts at a contour, so weight the variance by the distance from it."""
    distances = []
    for mask in net(x).max(dim=1).indices.cpu().numpy():
        contour = ndimage.morphological_gradient(mask, 3) > 0
        distances.append(ndimage.distance_transform_edt(~contour) if contour.any() else mask * 0)
    return dropout_variance(net, x) * torch.from_numpy(np.array(distances, "f")).to(x.device)


UNCERTAINTY: dict[str, Callable[[Any, Tensor], Tensor]] = {
    "entropy": entropy_of_mean,
    "ensemble-s": entropy_of_mean,
    "ensemble-js": jensen_shannon,
    "mc-dropout": dropout_variance,
    "ceal": variance_far_from_contour,
}


def baseline_query(cfg: Config, net: Net, pool: Scans, names: list[str]) -> Query:
    shuffled = [names[i] for i in torch.randperm(len(names)).tolist()]
    if cfg.strategy not in UNCERTAINTY:  # random, or full with nothing left to ask
        return dict(strong=shuffled[: cfg.k_strong], weak=[])
    maps = each_case(lambda x: UNCERTAINTY[cfg.strategy](net, x), pool, names)
    scores = {name: float(uncertainty.mean()) for name, uncertainty in maps}
    ranked = sorted(names, key=lambda name: -scores[name])
    if cfg.strategy != "ceal":
        return dict(strong=ranked[: cfg.k_strong], weak=[])
    # No detection, most uncertain and random, as 10 : 10 : 15 of 35, or 3 : 3 : 4 of 10.
    masks = each_case(lambda x: net(x).max(dim=1).indices, pool, names)
    found = {name: mask.any() for name, mask in masks}
    empty, detected = [n for n in shuffled if not found[n]], [n for n in ranked if found[n]]
    share = 3 * cfg.k_strong // 10
    strong = list(dict.fromkeys(empty[:share] + detected[:share] + shuffled))[: cfg.k_strong]
    weak = [name for name in reversed(detected) if name not in strong]
    return dict(strong=strong, weak=weak[: cfg.k_weak])


# The command -------------------------------------------------------------------------------------


@torch.no_grad()
def all_masks(net: Net, image: Tensor, crfs: Sequence[CRF]) -> list[np.ndarray]:
    """For a figure: one slice's mask from each head, then from the weak labeller."""
    heads = (net if isinstance(net, DSUNet) else net.members[0]).heads(image[None])
    refined = [majority_vote(opinions(*crf_inputs(net, image[None]), crfs))[0]] if crfs else []
    return [logits[0].argmax(dim=0).cpu().numpy() for logits in heads] + refined


@short_errors()
def main(argv: Sequence[str] | None = None) -> None:
    cfg = parse(Config, presets.dsal, argv)
    if cfg.predict is not None:
        return predict(cfg)
    if cfg.oracle == "human" and (cfg.data in data.NAMED or cfg.strategy == "full"):
        raise InputError("--oracle human needs --data FOLDER, and not --strategy full.")
    if uses_crf(cfg) and not importlib.util.find_spec("pydensecrf"):
        raise InputError(
            'the CRFs need a C++ compiler and this: pip install "cython>=3" setuptools wheel && '
            "pip install --no-build-isolation pydensecrf2 (or add --no-crf to do without them)"
        )
    if cfg.oracle == "human" and first_queue(cfg, spread):
        return None

    with start(__file__, cfg, data.active) as run:
        net = run.place(make_network(cfg, run.channels, run.classes))
        run.initialise(net)
        oracle = Person(run) if cfg.oracle == "human" else Oracle(run)
        labels = [oracle.slices() + t * cfg.k_strong for t in range(cfg.rounds + 1)]
        run.planned = sum(schedule(cfg, t, slices) for t, slices in enumerate(labels))
        active_learning(cfg, run, net, oracle)

        crfs, examples = run.recall("CRF search") or [], run.examples(net)
        plots.dsal_rounds(run.out, oracle.rounds, oracle.queries, cfg.bins)
        plots.dsal_heads(run.out, examples, [all_masks(net, one[1], crfs) for one in examples])
        plots.summary(run.out, examples)
        oracle.finish(net, crfs=crfs)


if __name__ == "__main__":
    main()
