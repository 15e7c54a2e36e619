"""Whole runs: their steps, what they may see, and that nothing is lost."""

import itertools
import json
import math
import re
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import filelock
import numpy as np
import pytest
import torch
from PIL import Image

import dsal
import plots
import sadt
import unet
from support import files, processes, run, stored
from support.conftest import (
    HERE,
    SHORT,
    WITH_CRF,
    folder,
    label,
    needs_crf,
    refusal,
    same_weights,
    save,
    scan,
    table,
    train,
)
from support.files import InputError
from support.muon import Muon


@pytest.mark.parametrize("first, second", [(3, 5), (0, 2), (2, 0), (0, 0)])
def test_stages_take_exactly_their_steps(monkeypatch, first, second):
    stages, step = [], Muon.step

    def counted(self):
        stages.append(self.param_groups[0]["params"][-1].shape == (8,))  # no projector follows
        step(self)

    monkeypatch.setattr(Muon, "step", counted)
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
    words = ["--data", folder(labelled=20), "--ratio", 0.3]
    train(sadt, *words, out="a")
    cases = json.loads(Path("a/config.json").read_text())["cases"]
    for name in [*cases["unlabelled"], *cases["test"]]:
        if Path(f"own/masks/{name}.png").exists():
            save(f"own/masks/{name}.png", 255 * scan(99)[1])
    train(sadt, *words, out="b")
    assert same_weights("a", "b")


def test_a_batch_larger_than_the_data_and_no_time_for_no_unlabelled_images(monkeypatch):
    monkeypatch.setattr(sadt, "self_train", None)
    assert train(sadt, "--data", folder(6, 0), "--batch", 16)["labelled"] == 4


def test_the_log_shows_a_model_that_predicts_only_background(monkeypatch):
    forward = unet.UNet.forward
    bias = torch.tensor([50.0, 0])[:, None, None]
    monkeypatch.setattr(unet.UNet, "forward", lambda *arguments: forward(*arguments) + bias)
    results = train(sadt, "--data", folder())
    last = table("out/log.csv")[-1]
    assert [float(last[f"{k}_1"]) for k in ("predicted", "kept", "val_predicted")] == [0, 0, 0]
    assert float(last["predicted_0"]) == 1 and results["test"]["missed"] > 0


@needs_crf
def test_figures_of_both_methods(capsys):
    folder(24, 2)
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


@pytest.mark.parametrize(("steps", "sides"), [(8, [64, 80, 96, 112]), (1, [112]), (0, [112])])
def test_images_grow_and_the_model_is_chosen_at_the_last_size(steps, sides, monkeypatch):
    seen, states = [], []

    def validate(net, val, encoding):  # each score is worse than the one before
        seen.append(val.images.shape[-1])
        states.append(stored.weights_of(net))
        assert all(labels.shape[-1] == seen[-1] for labels in val.labels.values())
        return {"val_dice": -len(seen)}

    monkeypatch.setattr(run, "validate", validate)
    loop = run.Run.steps
    monkeypatch.setattr(run.Run, "steps", lambda *a, **named: loop(*a, every=1, **named))
    train(sadt, "--data", folder(), "--size", 112, "--grow", "--steps", steps)
    assert seen[:3] == [sides[0]] * 3 and seen[3:] == [*np.repeat(sides, steps // len(sides))]
    first = seen.index(112, 3 if steps else 0)
    scored = json.loads(Path("out/results.json").read_text())["scored"]
    assert scored == dict(
        stage="self-training" if steps else "pre-training", step=first + 1 - 3 * (steps > 0)
    )
    assert torch.equal(
        torch.load("out/model.pt")["weights"]["head.bias"], states[first]["head.bias"]
    )


# Nothing lost ------------------------------------------------------------------------------------


@pytest.mark.parametrize("script", [sadt, dsal])
def test_interrupted_at_every_checkpoint_a_run_ends_the_same(script, monkeypatch):
    own = ["--weak-from", 1, "--initial", 5] if script is dsal else ["--size", 64, "--grow"]
    words = ["--data", folder(), *own]
    whole = train(script, *words, out="whole")
    original = run.Run.save

    def save_and_stop(self):
        original(self)
        raise KeyboardInterrupt

    monkeypatch.setattr(run.Run, "save", save_and_stop)
    stops = 0
    while stops < 30:
        try:
            pieced = train(script, *words, out="pieced")
            break
        except SystemExit as stop:
            stops += 1
            assert stop.code == 130
    assert stops > 8 and pieced["test"] == whole["test"] and same_weights("whole", "pieced")
    logs = [[row | {"seconds": 0} for row in table(f"{o}/log.csv")] for o in ("whole", "pieced")]
    assert logs[0] == logs[1]


def test_after_kill_9_the_same_command_ends_the_same(monkeypatch):
    words = ["--data", str(folder()), "--steps", "60"]
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    command = [sys.executable, HERE / "sadt.py", *SHORT[sadt], *words, "--out", "killed"]
    log = Path("killed/log.csv")
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as child:
        while child.poll() is None and not (log.exists() and "self-training" in log.read_text()):
            time.sleep(0.01)
        child.kill()
    assert log.exists() and not Path("killed/results.json").exists()
    train(sadt, *words, out="killed"), train(sadt, *words, out="whole")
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
    words = [*SHORT[sadt], "--data", str(folder())]
    sadt.main(words), sadt.main(words), sadt.main([*words, "--tau", "0.4"])
    label(15), sadt.main(words)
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
    with pytest.raises(InputError, match="Cannot write"), files.atomic(Path("model.pt")) as partial:
        partial.write_text("half")
        raise OSError
    assert [path.read_text() for path in Path().iterdir()] == ["old"]
    torch.save({"format": stored.FORMAT + 1}, "model.pt")
    assert f"this version reads up to {stored.FORMAT}" in refusal(
        sadt, "--predict", save("x.png", scan(0)[0]), "--out", "."
    )


def test_a_second_process_is_refused_and_a_lost_model_is_written_again():
    train(sadt, "--data", folder())
    Path("out/model.pt").rename("model.pt")
    with filelock.FileLock("out/.lock"):
        assert "another process" in refusal(sadt, "--data", "own", "--out", "out")
    train(sadt, "--data", "own")
    assert same_weights("out", ".")


def test_an_edited_script_starts_a_run_of_its_own_but_carries_a_named_one_on(monkeypatch, capsys):
    words = [*SHORT[sadt], "--data", str(folder())]
    sadt.main(words), train(sadt, "--data", "own")
    Path("sadt.py").write_text("# edited")
    monkeypatch.setattr(sadt, "__file__", "sadt.py")
    sadt.main(words)
    assert len(list(Path("runs").iterdir())) == 2 and "changed" not in capsys.readouterr().err
    train(sadt, "--data", "own")
    assert "the code has changed" in capsys.readouterr().err


def test_a_log_that_is_open_in_excel_does_not_stop_the_run(monkeypatch, capsys):
    def replace(self, target, original=Path.replace):
        if target.name == "log.csv":
            raise PermissionError(13, "Access is denied")
        return original(self, target)

    monkeypatch.setattr(Path, "replace", replace)
    assert train(sadt, "--data", folder())["finished"]
    assert "log.csv is not up to date" in capsys.readouterr().err


def test_only_runs_on_the_same_data_are_pooled(capsys):
    folder(), folder(root="copy"), folder(root="other")
    save("other/masks/c01.png", 255 * scan(99)[1])
    for seed, root in enumerate(["own", "copy", "other"]):
        train(sadt, "--data", root, "--seed", seed, out=f"runs/{seed}")
    plots.main(["runs/*/"])
    assert re.findall(r"(\d) run\(s\)", capsys.readouterr().out) == ["2", "1"]


@pytest.mark.parametrize("allowed, voxels, used", [(1, 1, 1), (64, 1, 8), (64, 2**28, 2)])
def test_threads_keep_to_the_users_limit_and_to_memory(allowed, voxels, used, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: allowed)
    together = threading.Barrier(used, timeout=20)
    work = lambda _: (together.wait(), threading.get_ident())[1]  # noqa: E731
    assert len(set(files.in_threads(work, range(64), voxels))) == used


def test_jobs_come_back_from_other_processes_in_order(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert processes.in_processes(pow, [(n, 2) for n in range(40)]) == [n * n for n in range(40)]
