"""Where the weights start, which masks they are trained on, and which cases may score them."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
from safetensors.torch import save_file

import dsal
import sadt
import unet
from support import run, stored
from support.conftest import (
    LEARNS,
    cases_of,
    folder,
    refusal,
    same_weights,
    save,
    scan,
    table,
    three_classes,
    train,
    weights,
)


@pytest.fixture
def hub(monkeypatch):
    """Random weights, named and shaped as the published file's are."""
    ours, published = unet.ConvNeXt().state_dict(), {"head.fc.bias": torch.zeros(1000)}
    for name, tensor in ours.items():
        kind, stage, rest = name.split(".", 2)
        name = (
            f"stem.{rest}"
            if (kind, stage) == ("downsample", "0")
            else f"stages.{stage}.{kind}.{rest}"
        )
        linear = ".fc" in name and tensor.ndim == 2
        published[name.replace(".fc", ".mlp.fc")] = tensor[..., None, None] if linear else tensor
    save_file(published, "published.safetensors")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_: "published.safetensors")
    return ours


def offline(*_):
    raise ConnectionError


@pytest.mark.parametrize("script", [sadt, dsal])
def test_the_encoder_is_loaded_learns_slowly_and_is_never_fetched_again(script, hub, monkeypatch):
    steps = ["--pretrain-steps", 0] if script is sadt else ["--rounds", 0]
    words = [
        "--data",
        folder(),
        "--encoder",
        "imagenet",
        "--size",
        48,
        "--lr",
        0.01,
        "--steps",
        1,
        *steps,
    ]
    train(script, *words)
    moved = {
        n: (weights("out")[f"trunk.convnext.{n}"] - x).abs().max()
        for n, x in hub.items()
        if "blocks.0.0" in n or "downsample.3" in n
    }
    assert 0 < max(moved.values()) < 1.1 * 0.01 * unet.PRETRAINED_RATE
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    Path("out/results.json").unlink()
    train(script, *words)
    script.main("--predict own/images/c00.png --out out".split())
    assert Path("out/predictions/c00.png").exists()


def test_offline_a_folder_is_told_what_to_do_and_leaves_nothing_in_the_way(monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    with pytest.raises(SystemExit, match="--encoder scratch"):
        sadt.main(["--data", str(folder()), "--out", "out"])
    assert train(sadt, "--data", "own")["finished"]


def test_spare_masks_are_trained_on_only_after_the_weights_that_they_score():
    words = ["--data", folder(), "--steps", 7, "--hold-out", 0.6]
    results = train(sadt, *words, out="a")
    assert results["labelled"] == 14 and results["by_scored_pt"] == ["val", "test"]
    assert (results["scored"]["step"], results["model"]["step"]) == (3, 7)
    held = next(name for name, split in cases_of().items() if split == "test")
    save(f"own/masks/{held}.png", 255 * scan(99)[1])
    train(sadt, *words, out="b")
    assert not same_weights("a", "b")
    for out in "ab":
        shutil.copy(f"{out}/scored.pt", f"{out}/model.pt")
    assert same_weights("a", "b")
    sadt.main("--predict own --out b".split())
    new = {r["case"]: r["dice"] for r in table("b/predictions/cases.csv") if r["trained_on"] == "0"}
    assert new == {row["case"]: row["dice"] for row in table("b/cases.csv")}


def test_a_run_stopped_after_it_took_the_spare_masks_ends_the_same(monkeypatch):
    words = ["--data", folder(), "--steps", 9, "--hold-out", 0.5]
    whole, keep = train(sadt, *words, out="whole"), run.Run.save

    def save_and_stop(self):
        keep(self)
        if self.state["released"]:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(run.Run, "save", save_and_stop)
        train(sadt, *words)
    assert train(sadt, *words)["test"] == whole["test"] and same_weights("out", "whole")


@pytest.mark.parametrize(
    "lists, labelled, early",
    [(["test"], 11, ["val"]), (["val"], 11, ["test"]), (["val", "test"], 8, None)],
)
def test_what_the_user_holds_out_is_never_trained_on(lists, labelled, early):
    folder()
    for n, split in enumerate(lists):
        Path(f"own/{split}.list").write_text("\n".join(f"c{3 * n + k:02}" for k in range(3)))
    results = train(sadt, "--data", "own", "--hold-out", 0.5)
    assert (results["labelled"], results.get("by_scored_pt")) == (labelled, early)


def test_predict_scores_new_cases_and_knows_a_trained_one_under_another_name(capsys):
    train(sadt, "--data", folder(), *LEARNS[sadt])
    trained = min(name for name, split in cases_of().items() if split == "train")
    for n in (50, 51):
        save(f"new/images/c{n}.png", scan(n)[0]), save(f"new/masks/c{n}.png", 255 * scan(n)[1])
    for kind in ("images", "masks"):
        shutil.copy(f"own/{kind}/{trained}.png", f"new/{kind}/=renamed.png")
    save("new/images/bare.png", scan(52)[0])
    Path("out/config.json").unlink(), capsys.readouterr()
    sadt.main("--predict new --out out".split())
    rows, printed = table("out/predictions/cases.csv"), capsys.readouterr().out
    assert [(r["case"], r["trained_on"]) for r in rows] == [
        ("'=renamed", "1"),
        ("c50", "0"),
        ("c51", "0"),
    ]
    assert "left out: =renamed" in printed and "95HD" in printed
    assert f"{(float(rows[1]['dice']) + float(rows[2]['dice'])) / 2:.2f}" in printed
    shutil.rmtree("out/predictions"), save("new/masks/c51.png", scan(51)[1][:20])
    sadt.main("--predict new --out out".split())
    assert "nothing is scored" in capsys.readouterr().err
    assert sorted(path.suffix for path in Path("out/predictions").iterdir()) == [".png"] * 4


@pytest.mark.parametrize("script", [sadt, dsal])
def test_init_keeps_all_but_the_head_when_the_classes_differ(script):
    train(sadt, "--data", folder(), "--width", 4, out="first")
    for n in range(6):
        save(f"more/images/{n}.png", scan(60 + n)[0]), save(f"more/masks/{n}.png", three_classes())
    words = "--data more --init first --size 32 --steps 0 --out out".split()
    script.main(
        [
            *words,
            "--pretrain-steps" if script is sadt else "--rounds",
            "0",
            *["--no-crf"] * (script is dsal),
        ]
    )
    assert len(stored.load_model(Path("out/model.pt"), "cpu")[1].legend.values) == 4
    before, after = weights("first"), weights("out")
    shared = [
        name for name in before if name.startswith("trunk" if script is sadt else "trunk.down")
    ]
    assert all(torch.equal(before[name], after[name]) for name in shared)
    assert "--width 4" in refusal(script, "--data", "more", "--init", "first")
    assert "none at nowhere" in refusal(script, "--data", "more", "--init", "nowhere")


def test_no_score_counts_what_the_model_of_init_was_trained_on(capsys):
    train(sadt, "--data", folder(), "--hold-out", 0.5, out="first")
    folder(40, 0)
    train(sadt, "--data", "own", "--init", "first/model.pt")
    held = json.loads(Path("out/config.json").read_text())["cases"]
    held = {*held["val"], *held["test"]}
    assert {row["case"] for row in table("out/cases.csv")} == {n for n in held if n >= "c18"} < held
    assert "No score counts them" in capsys.readouterr().err
    assert stored.seen_by(Path("first/model.pt")) < stored.seen_by(Path("out/model.pt"))
