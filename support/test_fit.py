"""What a run takes from a user's data: its size, windows in millimetres, and its steps."""

import json
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

import dsal
import sadt
from support import fit, run, scoring
from support.conftest import LEARNS, config, disc, folder, refusal, save, scan, table, train
from support.formats import Geometry
from support.masks import REST, Mask
from support.windows import Windows

sides = st.tuples(st.integers(1, 70), st.integers(1, 70))


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(sides, st.tuples(st.integers(8, 40), st.integers(8, 40)))
def test_windows_cover_a_slice_and_join_to_it_again(size, crop):
    windows, slices = Windows(size, crop), torch.rand(2, 3, *size)
    cut = windows.cut(slices)
    assert cut.shape == (2 * len(windows), 3, *crop)
    assert torch.allclose(windows.join(cut), slices, atol=1e-5)


def test_where_windows_overlap_each_leads_near_its_middle():
    row = Windows((8, 14), (8, 8)).join(torch.arange(2.0).view(2, 1, 1, 1).expand(2, 1, 8, 8))[
        0, 0, 4
    ]
    assert row[:6].eq(0).all() and row[8:].eq(1).all() and 0 < row[6] < 0.5 < row[7] < 1


def test_thickness_is_that_of_the_thinnest_class_that_counts():
    codes = np.zeros((1, 100, 100), np.uint8)
    codes[0, 10:14], codes[0, 50:90] = 2, 1
    assert fit.thickness(Mask(Path(), codes, [0, 1, 2]), None) == pytest.approx(0.04)
    assert fit.thickness(Mask(Path(), codes, [0, 1, REST]), [0, 1]) > 0.2  # an ignored outline
    assert fit.thickness(Mask(Path(), 0 * codes, [0]), None) == np.inf


@pytest.mark.parametrize(
    "shape, count, thickness, size, crop",
    [
        ((1, 600, 600), 50, 0.2, (176, 176), None),  # large structures: shrunk, and seen whole
        ((1, 640, 480), 20, 0.005, (640, 480), (fit.WINDOW,) * 2),  # thin ones: never shrunk
        ((1, 800, 800), 20, 0.02, (400, 400), (fit.WINDOW,) * 2),
        ((30, 48, 32), 200, 0.1, (96, 64), None),  # a small image is doubled
        ((512, 512, 512), 8, 0.005, (256, 256), None),  # all must fit in memory
    ],
)
def test_the_size_keeps_what_is_thin(shape, count, thickness, size, crop):
    assert fit.size([Geometry(shape)] * count, [thickness, np.inf], 176) == size
    assert fit.crop(size, None) == crop


@pytest.mark.parametrize("depth, sigma", [(1, 1.5), (3, 1.5), (20, 0.7), (20, 0.1)])
def test_blending_a_few_slices_at_a_time_is_a_gaussian_filter(depth, sigma):
    probs = torch.rand(depth, 2, 4, 5)
    found = torch.cat([*scoring.blended(probs.split(3), sigma)])
    expected = ndimage.gaussian_filter1d(probs, sigma, 0, mode="nearest", truncate=2.5)
    assert np.allclose(found / found.sum(), expected / expected.sum(), rtol=1e-4)


@pytest.mark.parametrize("slices, mm", [(0, 0), (1, 0.4), (5, 2), (18, 2 * fit.BLEND)])
def test_the_blend_is_narrow_enough_to_keep_the_shallowest_class(slices, mm):
    codes = np.zeros((20, 8, 8), np.uint8)
    codes[1 : 1 + slices, 2:6, 2:6] = 1
    mask, grid = Mask(Path(), codes, np.unique(codes).tolist()), Geometry(codes.shape, (2, 1, 1))
    assert fit.blend(mask, grid, None) == pytest.approx(mm)
    probs = torch.eye(2)[torch.from_numpy(codes).long()].movedim(-1, 1)
    assert np.array_equal(torch.cat([*scoring.blended([probs], mm / 2)]).argmax(dim=1), codes)


def test_the_steps_fill_the_same_time():
    small, large = (config(sadt, "--data", "own", "--size", n) for n in (128, 272))
    assert fit.steps(small, True) == pytest.approx(4 * fit.steps(large, True), rel=0.2)
    alone = config(sadt, "--data", "own", "--size", 128, "--method", "supervised")
    assert fit.steps(alone, False) > 2 * fit.steps(alone, True)
    assert fit.steps(alone, False) > fit.steps(small, False) > fit.steps(small, True)


def volumes(spacings):
    """One disc of 30 mm in each, whatever its pixels."""
    for n, mm in enumerate(spacings):
        shape = (40 + 2 * n, 48)
        mask = np.stack([disc(shape, (20, 24), 15 / mm)] * 2).astype(np.uint8)
        image = (150 * mask + np.random.default_rng(n).integers(0, 60, mask.shape)).astype(np.int16)
        for kind, array in ("images", image), ("masks", mask):
            Path("own", kind).mkdir(parents=True, exist_ok=True)
            affine = np.diag([mm, mm, 8, 1])
            nibabel.save(nibabel.Nifti1Image(array.T, affine), f"own/{kind}/c{n}.nii")
    return "--data own --encoder scratch --width 2 --pretrain-steps 1 --steps 1 --out out".split()


def test_volumes_are_seen_at_one_scale_and_the_run_says_and_keeps_what_it_chose(
    capsys, monkeypatch
):
    words, areas, finish = volumes([1, 1.5, 2, 1, 1.5]), [], run.Run.finish

    def spy(self, *arguments, **named):
        areas.extend(int(y.sum()) for s in self.loaded.values() for y in s.labels.values())
        finish(self, *arguments, **named)

    monkeypatch.setattr(run.Run, "finish", spy)
    sadt.main(words)
    assert len(areas) == 5 and max(areas) < 1.05 * min(areas)
    chosen = json.loads(Path("out/config.json").read_text())["settings"]
    flags = "--size {} {} --crop {} {}".format(*chosen["size"], *chosen["crop"])
    assert f"Fitted:  {flags} --blend {chosen['blend']}, at" in capsys.readouterr().out
    monkeypatch.setattr(fit, "size", None)  # a stored run is not fitted again
    Path("out/results.json").unlink(), Path("out/checkpoint.pt").unlink()
    sadt.main(words)
    assert areas[5:] == areas[:5]


def test_figures_show_volumes_of_several_sizes():
    words = volumes([1, 1.5, 2, 1, 1.5, 1.2, 1.7])
    sadt.main(words)
    few = "--steps 1 --round-steps 1 --rounds 1 --initial 4 --out active".split()
    dsal.main([*words[:6], *few])
    assert Path("out/predictions.png").exists() and Path("active/heads.png").exists()


def test_a_spacing_in_other_units_is_named():
    with pytest.raises(SystemExit, match="'c3' is .* mm.*--size"):
        sadt.main(volumes([1, 1, 1, 1000, 1]))
    assert not Path("out").exists()


def test_a_run_in_windows_learns_counts_slices_and_predicts_what_it_scored():
    results = train(sadt, "--data", folder(), *LEARNS[sadt], "--size", 64, 80, "--crop", 32, 48)
    assert results["test"]["dice"] > 70 and results["labelled"] == 8
    sadt.main("--predict own --out out".split())
    predicted = {row["case"]: row["dice"] for row in table("out/predictions/cases.csv")}
    assert all(predicted[row["case"]] == row["dice"] for row in table("out/cases.csv"))
    assert "--crop takes" in refusal(sadt, "--crop", 20)


def test_rare_foreground_fills_its_share_of_the_batches(monkeypatch):
    folder(30, 0)
    for n in range(30):
        if n % 6:
            save(f"own/masks/c{n:02}.png", 0 * scan(n)[1])
    drawn = []
    monkeypatch.setattr(
        run.Run, "finish", lambda self, *_, **__: drawn.append(self.labelled.sample(400))
    )
    words = "--data own --encoder scratch --size 32 --width 2 --pretrain-steps 0 --steps 0"
    for share in (0, 0.5):
        sadt.main(f"{words} --foreground {share}".split())
    plain, raised = (float(Y.flatten(1).any(dim=1).float().mean()) for _, Y in drawn)
    assert plain < 0.3 and 0.4 < raised < 0.6
