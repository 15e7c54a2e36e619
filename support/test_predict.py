"""--predict."""

import json
import shutil
from pathlib import Path

import h5py
import nibabel
import numpy as np
import pytest
import torch
from PIL import Image, PngImagePlugin
from scipy import ndimage

import dsal
import metrics
import sadt
from support import formats, scans, scoring
from support.conftest import LEARNS, disc, folder, save, scan, table, train
from support.masks import Legend
from support.windows import Windows


@pytest.mark.parametrize("script, kind", [(sadt, "png"), (dsal, "nii.gz")])
def test_predictions_reproduce_the_scores_from_the_model_alone(script, kind):
    words = [*LEARNS[script], "--views", "--one-region"]
    assert train(script, "--data", folder(kind=kind), *words)["test"]["dice"] > 60
    Path("alone").mkdir(), shutil.copy("out/model.pt", "alone")
    script.main(["--predict", "own/images", "--out", "alone", "--device", "cpu"])
    assert len(list(Path("alone/predictions").iterdir())) == 18
    for row in table("out/cases.csv"):
        paths = [f"{place}/{row['case']}.{kind}" for place in ("alone/predictions", "own/masks")]
        if kind == "png":
            pred, truth = (np.asarray(Image.open(path)) for path in paths)
        else:
            volume, original = map(nibabel.load, paths)
            assert np.array_equal(volume.affine, original.affine)
            assert volume.header.get_zooms() == (1.5, 2, 8)
            pred, truth = np.asarray(volume.dataobj), np.asarray(original.dataobj)
            in_mm = metrics.asd(pred > 0, truth > 0, (1.5, 2, 8))
            assert in_mm == pytest.approx(float(row["asd_mm"]))
        assert set(np.unique(pred)) <= set(np.unique(truth))
        assert 100 * metrics.dice(pred > 0, truth > 0) == pytest.approx(float(row["dice"]))


def test_a_mask_that_differs_is_never_replaced_and_a_draft_is_not_truth(capsys):
    train(sadt, "--data", folder(), *LEARNS[sadt])
    sadt.main("--predict own --out out".split()), sadt.main("--predict own --out out".split())
    corrected = save("out/predictions/c03.png", 255 * scan(77)[1]).read_bytes()
    Path("out/predictions/c04.png").unlink()
    with pytest.raises(SystemExit, match="1 mask.*c03.png, differ"):
        sadt.main("--predict own --out out".split())
    assert Path("out/predictions/c03.png").read_bytes() == corrected
    assert Path("out/predictions/c04.png").exists()
    shutil.copy("out/predictions/c15.png", "own/masks")
    train(sadt, "--data", "own", out="again")
    assert "c15" in json.loads(Path("again/config.json").read_text())["cases"]["unlabelled"]
    assert "accepted.list" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["png", "nii.gz", "h5"])
def test_a_draft_is_known_until_its_content_changes_whatever_the_header(kind):
    def resave(change):
        if kind == "png":
            picture, text = Image.open(path), PngImagePlugin.PngInfo()
            for item in picture.text.items():
                text.add_text(*item)
            Image.fromarray(change(np.asarray(picture))).save(path, pnginfo=text, optimize=True)
        elif kind == "h5":
            with h5py.File(path, "r+") as file:
                file["label"][...] = change(file["label"][()])
        else:
            old = nibabel.load(path)
            new = nibabel.Nifti1Image(change(np.asarray(old.dataobj)), old.affine, old.header)
            nibabel.save(new, path, dtype=np.int16)

    source, path = Path(f"scan.{kind}"), Path(f"mask.{kind}")
    if kind != "h5":
        save(source, scan(0)[0])
    Legend([0, 1]).write(scan(0)[1][None], source, path)
    resave(lambda mask: mask)
    assert formats.is_draft(path)
    resave(lambda mask: 2 * mask)
    assert not formats.is_draft(path)


def test_a_flag_works_or_is_refused(monkeypatch):
    def predict(*words):
        shutil.rmtree("out/predictions", ignore_errors=True)
        sadt.main(["--predict", "two.png", "--out", "~/out", *words])
        return np.asarray(Image.open("out/predictions/two.png"))

    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(Path.cwd()))
    train(sadt, "--data", folder(), *LEARNS[sadt])
    discs = disc(centre=(11, 11), radius=8) | disc(centre=(27, 34), radius=10)
    save("two.png", np.uint8(scan(0)[0] % 60 + 150 * discs))
    assert (
        ndimage.label(predict())[1]
        > 1
        == ndimage.label(predict("--one-region"), np.ones((3, 3)))[1]
    )
    assert np.array_equal(predict(), predict("--data", "own", "--size", "32", "--views"))
    assert not np.array_equal(predict(), predict("--no-views"))
    for words in ["--size", "64"], ["--steps", "1"]:
        with pytest.raises(SystemExit, match=f"{words[0]} is fixed by training"):
            predict(*words)


def test_a_deep_volume_of_many_classes_holds_only_a_few_batches_of_probabilities(monkeypatch):
    alive, most, enlarge = [], [], scoring.enlarge
    monkeypatch.setattr(scoring, "enlarge", lambda *a: (alive.pop(), enlarge(*a))[1])
    monkeypatch.setattr(scoring, "inference_batch", lambda images: 2)

    def net(x):
        alive.append(1), most.append(len(alive))
        return torch.cat([-x, x], dim=1)

    images, encoding = torch.randn(99, 1, 8, 8), scans.Encoding((8, 8), "min-max", 1, None)
    ((_, mask),) = scoring.segment(
        net, encoding, [("", images, Windows((8, 8), (8, 8)), (99, 8, 8))]
    )
    assert np.array_equal(mask, images[:, 0] > 0) and max(most) <= 4
