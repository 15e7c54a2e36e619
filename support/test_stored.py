"""What each release stored opens whole. The release itself writes it here, from the git history."""

import io
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import nibabel
import numpy as np
import pytest

import dsal
import plots
import sadt
from support import formats, identity, stored
from support.conftest import (
    HERE,
    LEARNS,
    SHORT,
    config,
    folder,
    label,
    same_weights,
    scan,
    table,
    train,
)

RELEASES = ("7799cbe", "7d94cc5", "5efd23b", "7b64c9c")  # formats 1 to 4
STOPPED = {
    "sadt": (sadt, "--preset paper --no-largest-component"),
    "supervised": (sadt, "--method supervised"),
    "dsal": (dsal, "--initial 5"),
    "ensemble": (dsal, "--initial 5 --strategy ensemble-s"),
}
# Runs each command, and stops those that are marked at their seventh checkpoint.
WRITER = """
import contextlib, itertools, json, sys
import dsal, plots, sadt
run = sys.modules[sadt.Run.__module__]
plots.summary = plots.sadt_step = plots.dsal_heads = plots.dsal_rounds = lambda *_: None
save = run.Run.save
for script, stop, words in json.loads(sys.argv[1]):
    saves = itertools.count(1)
    def save_and_stop(self):
        save(self)
        if stop and next(saves) == 7:
            raise KeyboardInterrupt
    run.Run.save = save_and_stop
    try:
        globals()[script].main(words)
    except SystemExit as error:
        assert error.code == 130, error.code
run.Run.steps = lambda *_, **__: sys.exit(0)
for script, words in json.loads(sys.argv[2]).items():  # with no flags, only config.json is written
    with contextlib.suppress(SystemExit):
        globals()[script].main([*words.split(), "--out", f"{script}-defaults"])
"""
DEFAULTS = {"sadt": "--data own", "dsal": "--data labelling --oracle human --no-crf"}
CAMPAIGN = [*SHORT[dsal], *"--data labelling --oracle human".split()]


@pytest.fixture(scope="module", params=RELEASES)
def released(request, tmp_path_factory):
    code, home = tmp_path_factory.mktemp("code"), tmp_path_factory.mktemp("stored")
    archive = shutil.which("git") and subprocess.run(
        ["git", "archive", "--format=zip", request.param], cwd=HERE, capture_output=True
    )
    if not archive or archive.returncode:
        pytest.skip("this copy has no git history")
    zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(code)
    folder(root=home / "own"), folder(5, 4, home / "labelling", "nii.gz")
    for n in range(4):  # today these are one patient, and would share a split
        for kind in ("images", "masks"):
            (home / f"own/{kind}/c0{n}.png").rename(home / f"own/{kind}/p1_slice{n}.png")
    voxels = np.stack([scan(50)[0]] * 3).T.astype(np.int16)
    voxels[3, 3, 0] = 400
    nibabel.save(nibabel.Nifti1Image(voxels, np.diag([-3.0, 1, 1, 1])), home / "new.nii")
    jobs = [
        (script.__name__, stop, [*SHORT[script], "--data", "own", *words.split(), *out])
        for name, (script, words) in STOPPED.items()
        for stop, out in ((False, ["--out", f"{name}-whole"]), (True, ["--out", name]))
    ]
    jobs += [("sadt", True, [*SHORT[sadt], "--data", "own"]), ("dsal", False, CAMPAIGN)]
    for script in (sadt, dsal):
        out = ["--out", f"{script.__name__}-model"]
        jobs.append(
            (script.__name__, False, [*SHORT[script], *LEARNS[script], "--data", "own", *out])
        )
        jobs.append((script.__name__, False, ["--predict", "new.nii", *out]))
    if request.param in RELEASES[:2]:
        newer = re.compile("--encoder scratch|--hold-out 1")  # those releases had no choice
        jobs = [(*job, newer.sub("", " ".join(words)).split()) for *job, words in jobs]
    environment = os.environ | {"PYTHONPATH": str(code), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", WRITER, json.dumps(jobs)]
    subprocess.run([*command, json.dumps(DEFAULTS)], cwd=home, env=environment, check=True)
    return home.rename(home.with_suffix(".moved"))  # or a copy would be another campaign


@pytest.fixture(autouse=True)
def a_copy(released, tmp_path):
    shutil.copytree(released, tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize("name", STOPPED)
def test_a_stopped_run_ends_as_the_release_would_have_ended_it(name):
    script, words = STOPPED[name]
    assert not Path(name, "results.json").exists()
    results = train(script, "--data", "own", *words.split(), out=name)
    assert results["test"] == json.loads(Path(f"{name}-whole/results.json").read_text())["test"]
    assert same_weights(name, f"{name}-whole")


def test_a_stopped_run_is_found_without_out():
    (out,) = Path("runs").glob("sadt-*")
    sadt.main([*SHORT[sadt], "--data", "own"])
    assert [*Path("runs").glob("sadt-*")] == [out] and (out / "results.json").exists()


@pytest.mark.parametrize("script", [sadt, dsal])
def test_a_folders_changed_defaults_do_not_make_it_another_run(script):
    name = script.__name__
    old, cfg = stored.load_config(Path(f"{name}-defaults")), config(script, *DEFAULTS[name].split())
    assert identity.differences(old, cfg, name) == []


def test_a_finished_run_is_reported_and_a_lost_option_is_named(capsys):
    path = Path("sadt-whole/config.json")
    path.write_text(path.read_text().replace('"settings": {', '"settings": {"old_trick": 3,'))
    train(sadt, "--data", "own", *STOPPED["sadt"][1].split(), out="sadt-whole")
    printed = capsys.readouterr()
    assert "finished" in printed.out and "--old-trick 3, which is now gone" in printed.err
    plots.main(["sadt-whole", "dsal-whole"])
    assert capsys.readouterr().out.count("1 run(s)") == 2


@pytest.mark.parametrize("script", [sadt, dsal])
def test_a_model_predicts_what_it_did(script):
    path = Path(f"{script.__name__}-model/predictions/new.nii")
    before = formats.voxels(path.rename("before.nii"))
    script.main(["--predict", "new.nii", "--out", str(path.parents[1])])
    assert before.any() and np.array_equal(formats.voxels(path), before)


def test_a_model_is_a_start_for_another_run():
    words = "--data own --init sadt-model --pretrain-steps 0 --steps 0 --out again".split()
    sadt.main([*words, "--size", "32", "--device", "cpu"])
    assert same_weights("again", "sadt-model")


def test_a_campaign_is_found_and_still_knows_its_drafts():
    (out,) = Path("runs").glob("dsal-*")
    first, second = table(out / "queue/round-1/queue.csv")
    (
        shutil.copy(first["draft"], "labelling/masks"),
        label(int(second["case"][1:]), "labelling", "nii.gz"),
    )
    dsal.main(CAMPAIGN)
    assert [*Path("runs").glob("dsal-*")] == [out]
    assert [row["labelled"] for row in table(out / "rounds.csv")] == ["15", "18"]
