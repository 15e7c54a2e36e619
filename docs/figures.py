"""Draw the lessons' pictures, from short runs on ACDC and ISIC 2017, which must lie in datasets/.

python docs/figures.py    # about 25 minutes, or under one once the runs are in runs/figures/
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parent
sys.path.insert(0, str(DOCS.parent))

import data  # noqa: E402
import dsal  # noqa: E402
import plots  # noqa: E402
import sadt  # noqa: E402
from benchmarks.reproduce import READING  # noqa: E402
from metrics import IGNORE, mean_dice  # noqa: E402
from plots import key_to, painted, panels  # noqa: E402
from support import scans  # noqa: E402
from support.stored import load_model  # noqa: E402

CPU = torch.device("cpu")
HEART = ("right ventricle", "myocardium", "left ventricle")
SADT_RUNS = {
    "Labels alone": "--method supervised",
    "BCP": "--method bcp",
    "SADT without Eq. 6": "--lambda-d 0 --lambda-s 0",
    "SADT": "",
}
ACTIVE = "--data isic2017 --preset fast --rounds 3 --steps 300 --round-steps 100 --no-smooth-heads"
DSAL_RUNS = {
    "Random": "--strategy random",
    "Entropy": "--strategy entropy",
    "DSAL": "--weak-from 3",
}
STRONG_CRF = dict(zip(dsal.SEARCH_SPACE, (3, 3, 30, 15, 8, 0.05, 5), strict=True))


def folder(title: str) -> Path:
    return Path("runs/figures", title.lower().replace(" ", "-"))


def trained(script, common: str, runs: dict[str, str], test_share: float):
    """Each run's network, and the test cases at their size."""
    nets = {}
    for title, flags in runs.items():
        script.main([*common.split(), *flags.split(), "--out", str(folder(title))])
        nets[title], encoding = load_model(folder(title) / "model.pt", CPU)
    cfg = script.Config(data=common.split()[1], size=encoding.size)
    test = {"test": data.split(cfg, data.find(cfg), test_share)["test"]}
    return nets, scans.load(cfg, test, CPU, encoding)[0]["test"]


def around(picture: np.ndarray, truth: torch.Tensor, side: int = 48) -> np.ndarray:
    """A square window on the labelled part."""
    y, x = (truth.nonzero().float().mean(dim=0).long() - side // 2).clamp(0, len(truth) - side)
    return picture[y : y + side, x : x + side]


def methods(name, nets, X, Y, key, crop=lambda picture, truth: picture) -> None:
    """The cases that the last method finds easy, middling and hard: no picking by eye."""
    masks = {title: net(X).argmax(dim=1).numpy() for title, net in nets.items()}
    dice = {t: [*map(mean_dice, found, Y.numpy())] for t, found in masks.items()}
    ranked = np.argsort([*dice.values()][-1])
    chosen = {f"{p}th percentile": ranked[len(X) * p // 100] for p in (80, 50, 20)}
    rows = [
        {"Image": crop(painted(X[n]), Y[n]), "Truth": crop(painted(X[n], Y[n]), Y[n])}
        | {title: crop(painted(X[n], found[n]), Y[n]) for title, found in masks.items()}
        for n in chosen.values()
    ]
    panels(DOCS / name, rows, [*chosen], key)


def step(net, X, Y) -> None:
    probs = net(X[2:4]).softmax(dim=1)
    Y_hat, M_cut = sadt.pseudo_labels(probs, True), sadt.cut_mask(X, 2 / 3)
    Y_kept = Y_hat.masked_fill(~sadt.entropy_filter(probs, 0.02), IGNORE)
    pasted = sadt.bidirectional(X[:2], X[2:4], M_cut), sadt.bidirectional(Y[:2], Y_kept, M_cut)
    plots.sadt_step(DOCS, X[2:4], sadt.entropy(probs), *pasted, M_cut, Y_hat, Y_kept, HEART)


def filters(net, X, Y) -> None:
    probs = net(X).softmax(dim=1)
    Y_hat = sadt.pseudo_labels(probs, True)
    kept = {"Y_hat": Y_hat < IGNORE}
    kept |= {f"beta_t = {beta:.0%}": sadt.entropy_filter(probs, beta) for beta in (0.02, 0.05, 0.2)}
    kept["20% of each class (ours)"] = sadt.entropy_filter_per_class(probs, 0.2)
    row = {t: painted(X[0], Y_hat.masked_fill(~M, IGNORE)[0]) for t, M in kept.items()}
    key = key_to(Y, HEART) | {"filtered out": "#ff00ff"}
    panels(DOCS / "filter.png", [{t: around(p, Y[0]) for t, p in row.items()}], [""], key)


def embeddings(nets, X, Y) -> None:
    """The shallow map's pixels, 400 of each class, on their first two principal components."""
    figure = Figure((7.4, 3.7), layout="constrained")
    where = [(Y.flatten() == c).nonzero()[:, 0] for c in range(4)]
    chosen = torch.cat([pixels[torch.randperm(len(pixels))[:400]] for pixels in where])
    key = {"background": "#bbbbbb"} | key_to(Y, HEART)
    for ax, (title, net) in zip(figure.subplots(1, 2), nets.items(), strict=True):
        f = F.normalize(net.features(X)[2].flatten(0, 2)[chosen], dim=1)
        f = f - f.mean(dim=0)
        between = (
            f.view(4, 400, -1).mean(dim=1).square().sum(dim=1).mean() / f.square().sum(1).mean()
        )
        for points, (name, colour) in zip(
            (f @ f.svd().V[:, :2]).split(400), key.items(), strict=True
        ):
            ax.scatter(*points.T, s=5, color=colour, label=name)
        ax.set_title(f"{title}\n{between:.0%} of the variance lies between classes")
        ax.set(xlabel="first principal component", ylabel="second", xticks=[], yticks=[])
    figure.legend(
        *ax.get_legend_handles_labels(), loc="outside lower center", ncols=4, markerscale=3
    )
    figure.savefig(DOCS / "embeddings.png", dpi=110)


def crfs(net, X, Y) -> None:
    """The cases that one strong CRF helps most, and harms most."""
    images, P = dsal.crf_inputs(net, X)
    before, after = P.argmax(axis=1), dsal.opinions(images, P, [STRONG_CRF])[0]
    old, new = (100 * np.array([*map(mean_dice, masks, Y.numpy())]) for masks in (before, after))
    chosen = (new - old).argmax(), (new - old).argmin()
    rows = [
        {"Image": painted(X[n]), "Truth": painted(X[n], Y[n])}
        | {"The network": painted(X[n], before[n]), "After the CRF": painted(X[n], after[n])}
        for n in chosen
    ]
    names = [f"Dice {old[n]:.0f} to {new[n]:.0f}" for n in chosen]
    panels(DOCS / "crf.png", rows, names, key_to(Y, ["lesion"]))


def main() -> None:
    hearts, acdc = trained(sadt, READING, SADT_RUNS, 0)
    lesions, isic = trained(dsal, ACTIVE, DSAL_RUNS, 0.2)
    for name in ("heads", "criterion", "confidence"):
        shutil.copy(folder("DSAL") / f"{name}.png", DOCS)
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    X = torch.stack([acdc.of([n])[len(y) // 2] for n, y in acdc.labels.items()]).float()
    Y = torch.stack([y[len(y) // 2] for y in acdc.labels.values()])
    step(hearts["SADT"], X[::2], Y[::2])
    filters(hearts["SADT"], X[:12], Y[:12])
    embeddings({title: hearts[title] for title in [*SADT_RUNS][2:]}, X, Y)
    del hearts["SADT without Eq. 6"]
    methods("hearts.png", hearts, X, Y, key_to(Y, HEART), around)
    X, Y = isic.images[:200].float(), torch.cat([*isic.labels.values()])[:200]
    methods("lesions.png", lesions, X, Y, key_to(Y, ["lesion"]))
    crfs(lesions["DSAL"], X, Y)


if __name__ == "__main__":
    main()
