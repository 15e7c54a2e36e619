"""What a run says: at its start what it found and chose, and at its end the scores."""

from pathlib import Path
from typing import Any

import torch

from support.files import note
from support.scans import has_foreground
from support.scoring import print_table


def describe(run: Any) -> None:
    cfg, encoding = run.cfg, run.encoding
    sizes = (
        f"{split} {len(scans.cases)}"
        + f" ({scans.slices()} slices)" * (scans.slices() > len(scans.cases))
        for split, scans in run.scans.items()
    )
    print(f"Cases:   {', '.join(sizes)}")
    masks = run.scans["labelled"].labels.values()
    area = torch.stack([y.flatten().cpu().bincount(minlength=256) for y in masks]).sum(dim=0)
    area = 100 * area / area.sum()
    shares = [f"{name} ({area[c]:.3g}%)" for c, name in enumerate(encoding.legend.names())]
    shares += [f"ignored ({area[-1]:.3g}%)"] * bool(area[-1])
    print(f"Classes: {run.classes}, saved as {', '.join(shares)}")
    print(
        f"Setup:   preset {cfg.preset}, {run.channels} x {cfg.size[0]} x {cfg.size[1]}, flips "
        f"{run.flips}, encoder {cfg.encoder}, {run.device}, "
        f"{'bfloat16' if run.bfloat16 else 'float32'}"
    )
    chosen = (
        f"--{key} {' '.join(map(str, value)) if key in ('size', 'crop') else value}"
        for key in ("size", "crop", "blend", "steps")
        if key in cfg.unsettled and (value := getattr(cfg, key))
    )
    if flags := " ".join(chosen):
        scale = encoding.crop and encoding.fields and encoding.fields[1][0] / cfg.size[0]
        print(f"Fitted:  {flags}" + (f", at {scale:.2g} mm a pixel" if scale else ""))
    print(f"Folder:  {run.out}", flush=True)
    if not run.scans["test"].cases:
        note("too few labelled cases to hold out a test set; add masks, or write a test.list.")
    if not any(map(has_foreground, run.scans["val"].labels.values())):
        note(
            "no validation mask marks anything, so nothing can be measured there, "
            "and the last weights are kept."
        )
    if "unlabelled" in run.scans and not run.scans["unlabelled"].cases:
        note("no image is unlabelled, so all the time goes to training on the masks.")
    held = [run.scans["val"], run.scans["test"]]
    if seen := sum(len(split.cases) - len(run.ledger.new(split).cases) for split in held):
        note(f"the model of --init was trained on {seen} held-out case(s). No score counts them.")


def scores(results: dict[str, Any], out: Path) -> None:
    rows = {split: results[split] for split in ("val", "test") if results[split]}
    if results.get("pretrain"):
        scores = (f"{split} {dice:.2f}" for split, dice in results["pretrain"].items())
        print(f"\nDice % after pre-training alone: {', '.join(scores)}")
    if rows and "rounds" in results:
        split, key = ("test", "dice") if "test" in rows else ("val", "val_dice")
        print(f"\nround   labelled images   {split:>4} Dice %")
        for row in results["rounds"]:
            dice = "" if row[key] is None else f"{row[key]:14.2f}"
            print(f"{row['round']:5}{row['labelled']:18}{dice}")
    if rows:
        print_table(rows)
    early, scored = results.get("by_scored_pt"), results.get("scored") or {}
    weights = f"step {scored.get('step')} of {scored.get('stage')}"
    if "test" not in rows:
        chosen_on = rows and not early
        print(
            "There is no test score" + (", and validation's is optimistic." if chosen_on else ".")
        )
    if early:
        own = "".join(f", and it is what {split} scores" for split in rows if split not in early)
        print(
            f"\nScored on {' and '.join(early)}: scored.pt, the weights of {weights}."
            f"\nmodel.pt went on to the end, with those masks too{own}.",
            end="",
        )
    elif scored:
        print(f"\nThe weights are those of {weights}.", end="")
    print(f"\n{results['labelled']} labelled 2D images, {results['seconds']:.0f} s. Files: {out}")
