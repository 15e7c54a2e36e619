"""Draw the lessons' pictures, from the two demos and the methods' own functions.

python docs/figures.py    # about 2 minutes, or seconds once runs/sadt and runs/dsal exist
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import torch

DOCS = Path(__file__).resolve().parent
sys.path.insert(0, str(DOCS.parent))

import data  # noqa: E402
import dsal  # noqa: E402
import sadt  # noqa: E402
from metrics import IGNORE  # noqa: E402
from plots import painted, panels  # noqa: E402
from support.stored import load_model  # noqa: E402

CPU = torch.device("cpu")


def hearts(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Images that neither demo has seen, and their labels."""
    images, labels = zip(
        *(data.synthetic_heart(f"lesson-{n}", (64, 64)) for n in range(count)), strict=True
    )
    return torch.from_numpy(np.array(images, "f"))[:, None], torch.from_numpy(np.array(labels))


def filters(X: torch.Tensor, probs: torch.Tensor) -> None:
    Y_hat, H = probs.argmax(dim=1).byte(), sadt.entropy(probs)
    masks = {f"beta_t = {beta:.0%}": sadt.entropy_filter(probs, beta) for beta in (0.2, 0.1, 0.02)}
    masks["20% of each class"] = sadt.entropy_filter_per_class(probs, 0.2)
    kept = {title: Y_hat.masked_fill(~M_filter, IGNORE) for title, M_filter in masks.items()}
    rows = [
        {"pseudo-labels": painted(X[n], Y_hat[n]), "entropy": H[n].numpy()}
        | {title: painted(X[n], Y[n]) for title, Y in kept.items()}
        for n in range(2)
    ]
    panels(DOCS / "filter.png", rows, ["", ""])


def contrast(X: torch.Tensor, Y: torch.Tensor, shallow: torch.Tensor) -> None:
    pixel = torch.arange(Y.numel()).view(1, 1, *Y.shape[1:])
    where, f, labels = sadt.sample_patches([pixel, shallow], Y, h=16, count=1)
    inside = torch.isin(pixel, where.long())[0]
    order = labels[0].argsort(stable=True)
    unit = torch.nn.functional.normalize(f[0, order], dim=1)
    row = {
        "a patch with a boundary": painted(X[0] * (0.35 + 0.65 * inside), Y[0] * inside[0]),
        "its 256 pixels": painted(X[0][inside].view(1, 16, 16), labels.view(16, 16)),
        "Omega_p (white), by class": (labels[0, order, None] == labels[0, order]).numpy(),
        "cos(f_i, f_j), trained": (unit @ unit.T).numpy(),
    }
    panels(DOCS / "contrast.png", [row], [""])


def pool(shallow: torch.Tensor) -> None:
    f = shallow.flatten(2).mT  # one whole map as one patch
    versions = {"features": f} | {p.__name__: p(f, 0.4) for p in sadt.POOL}
    channels = f[0].mean(dim=0).topk(3).indices.tolist()
    rows = [
        {title: g[0, :, c].view(shallow.shape[2:]).numpy() for title, g in versions.items()}
        for c in channels
    ]
    panels(DOCS / "pool.png", rows, [f"channel {c}" for c in channels])


def crfs(X: torch.Tensor, Y: torch.Tensor, probs: torch.Tensor, centre: dsal.CRF) -> None:
    settings = {
        "the search's centre": centre,
        "spatial weight 10": centre | dict(spatial_weight=10, spatial_sigma=5, floor=0.1),
        "bilateral weight 10": centre | dict(bilateral_weight=10, bilateral_sigma=10, floor=0.1),
    }
    rows = [
        {"the network": painted(x, P.argmax(axis=0))}
        | {title: painted(x, dsal.dense_crf(x, P, crf)) for title, crf in settings.items()}
        | {"truth": painted(x, y)}
        for x, y, P in zip(X.numpy(), Y, probs.numpy(), strict=True)
    ]
    panels(DOCS / "crf.png", rows, [""] * len(rows))


def main() -> None:
    for script, names in {sadt: "step predictions", dsal: "heads criterion confidence"}.items():
        out = Path("runs", script.__name__)
        script.main(["--out", str(out)])
        for name in names.split():
            shutil.copy(out / f"{name}.png", DOCS)
    torch.manual_seed(0)
    X, Y = hearts(6)
    with torch.no_grad():
        logits, _, shallow = load_model(Path("runs/sadt/model.pt"), CPU)[0].features(X)
        filters(X, logits.softmax(dim=1))
        contrast(X[:1], Y[:1], shallow[:1])
        pool(shallow[:1])
        Z = (X - X.mean(dim=(2, 3), keepdim=True)) / X.std(dim=(2, 3), keepdim=True)
        probs = load_model(Path("runs/dsal/model.pt"), CPU)[0](Z).softmax(dim=1)
    centre = json.loads(Path("runs/dsal/results.json").read_bytes())["crfs"][0]
    crfs(X[:2], Y[:2], probs[:2], centre)


if __name__ == "__main__":
    main()
