"""What --data, --preset and --method change in each script's defaults. A flag overrides it.

The lessons in docs/ give the reasons for `fast`.
"""

from typing import Any

import data


def _folder(cfg: Any, *unsettled: str) -> dict[str, Any]:
    """What `fast` adds for a user's own scans. With --size, each slice is seen whole."""
    fitted = [*unsettled, "blend", *["size", "crop"] * ("size" not in cfg.given)]
    return dict(encoder="imagenet", fold=True, foreground=0.5, unsettled=fitted)


def sadt(cfg: Any) -> dict[str, Any]:
    name = "isic2018" if cfg.data == "isic" else cfg.data
    values: dict[str, Any] = dict(data=name, largest_component=name in ("acdc", "synthetic"))
    if name not in data.NAMED:
        values |= dict(ratio=1.0)
    if name in data.ISIC_FOLDERS:  # Sec. 4.3; the size is UGCL's
        values |= dict(size=(224, 224), batch=16, pretrain_steps=2000, steps=6000)
    if cfg.preset == "demo":  # the paper, smaller and shorter
        values |= dict(size=(64, 64), width=8, batch=8, pretrain_steps=250, steps=600, ema=0.98)
        values |= dict(optimizer="muon", lr=6e-3, lr_end=0.02, weight_decay=0.01)
    if cfg.preset == "fast":
        values |= dict(size=(160, 160), fold=True, batch=12, pretrain_steps=500, steps=12_000)
        values |= dict(optimizer="muon", lr=3e-3, lr_end=0.02, weight_decay=0.01, ema=0.99)
        values |= dict(dropout=False, zoom=0.3, jitter=0.2, beta_0=0.2, filter_per_class=True)
        values |= dict(pool_regions=True, one_pair=True)
        values |= dict(lambda_sup=0.5, lambda_d=0.25, lambda_s=0.25)
        values |= dict(views=True, one_region=name == "acdc")
        if name == "acdc":  # the myocardium is a few pixels thick
            values |= dict(size=(224, 224), grow=True, steps=10_000)
        if name not in data.NAMED:
            values |= _folder(cfg, "steps") | dict(pretrain_steps=200, second_view=True)
            values |= dict(size=(176, 176))  # the least that support/fit.py gives a large image
            values |= dict(zoom=0.1, jitter=0.1)  # so few steps cannot learn from stronger changes
            if "ratio" not in cfg.given or cfg.ratio == 1:  # else few labels are the point
                values |= dict(hold_out=0.6)
    if cfg.method == "bcp":
        values |= dict(pretrain_on="mix", beta_0=0.0, lambda_sup=0.0, lambda_d=0.0, lambda_s=0.0)
        if cfg.preset == "paper":
            values |= dict(ema=0.99, lr_end=1.0, weight_decay=1e-4)
    if cfg.method == "supervised":
        values |= dict(pretrain_on="labelled")
    return values


def dsal(cfg: Any) -> dict[str, Any]:
    name = "isic2017" if cfg.data == "isic" else cfg.data
    values: dict[str, Any] = dict(data=name)
    if name == "rsna" and cfg.preset == "paper":
        values |= dict(size=(512, 512), norm="min-max", rotate=0.2, flips="horizontal")
        values |= dict(batch=2, epochs=150, round_epochs=150, lr=1e-4, patience=30, lr_patience=25)
    if name == "rsna":
        values |= dict(initial=10, rounds=12, k_strong=10, k_weak=10, bins=5, loss="cross-entropy")
    if cfg.preset == "demo":  # the paper, smaller and shorter
        values |= dict(size=(64, 64), width=8, batch=8, steps=300, round_steps=200)
        values |= dict(optimizer="muon", lr=3e-3, lr_end=0.02)
        values |= dict(rounds=4, k_strong=10, k_weak=10, weak_from=2, crf_trials=20)
        if name == "synthetic":
            values |= dict(initial=20)
    if cfg.preset == "fast":
        values |= dict(size=(128, 128), grey=False, width=16, batch_norm=True)
        values |= dict(flips="auto", rotate=20.0, zoom=0.1, batch=8, smooth_heads=True)
        values |= dict(optimizer="muon", lr=2e-3, lr_end=0.02, steps=2000, round_steps=400)
        values |= dict(loss="both", dice_per_image=name != "acdc")
        values |= dict(query_empty=True, k_strong=10, k_weak=10)
        if name in data.ISIC_FOLDERS:
            values |= dict(size=(96, 128), initial=40, k_strong=20, k_weak=20)
            values |= dict(steps=600, round_steps=200)
        if name not in data.NAMED:
            values |= _folder(cfg)
        if (cfg.encoder if "encoder" in cfg.given else values.get("encoder")) == "imagenet":
            values |= dict(fold=True, norm="min-max")
            if cfg.strategy == "dsal":
                values |= dict(shortlist=4, k_weak=200, weak_from=1, weak_share=0.5)
                values |= dict(weak_views=True, bins=1, crf=False)
            if name not in data.NAMED:  # a person is waiting
                values |= dict(steps=400, round_steps=100)
    # A flag for epochs overrides a preset's steps, which override the paper's epochs.
    for epochs, steps in ("epochs", "steps"), ("round_epochs", "round_steps"):
        if steps in values:
            values[steps if epochs in cfg.given else epochs] = None
    return values
