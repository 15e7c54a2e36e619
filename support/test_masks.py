"""Masks as users save them, and what their values mean."""

import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFilter
from scipy import ndimage

import dsal
import metrics
import sadt
from metrics import IGNORE
from support import formats, masks
from support.conftest import (
    LEARNS,
    disc,
    folder,
    loaded,
    paint,
    refusal,
    save,
    scan,
    three_classes,
    train,
    with_palette,
)
from support.files import Case, InputError
from support.masks import Legend


def as_classes(*paths):
    found = [masks.read_mask(Case("", p, (p,), True), formats.measure(p)) for p in paths]
    legend = Legend.of(found)
    assert not any(mask.blurred for mask in found)
    return legend, [legend.classes(mask)[0] for mask in found]


def white(mask):
    return Image.fromarray(255 * mask)


def grey_rim(mask):
    return (255 * mask + 100 * (ndimage.binary_dilation(mask) & (mask == 0))).astype(np.uint8)


BINARY_MASKS = {
    "ones.png": lambda m: m,
    "white.bmp": white,
    "white.gif": white,
    "one-bit.png": lambda m: m > 0,
    "one-bit.tif": lambda m: m > 0,
    "sixteen-bit.png": lambda m: m.astype(np.uint16) * 65535,
    "float.tif": lambda m: m.astype(np.float32),
    "palette.png": lambda m: with_palette(m, [(0, 0, 0), (128, 0, 0)]),
    "reversed-palette.png": lambda m: with_palette(1 - m, [(255, 255, 255), (0, 0, 0)]),
    "colourless-palette.png": lambda m: with_palette(m, [(0, 0, 0), (0, 0, 0)]),
    "rgb.png": lambda m: white(m).convert("RGB"),
    "rgba.png": lambda m: white(m).convert("RGBA"),
    "red.png": lambda m: paint(m, (255, 0, 0)),
    "red-on-white.png": lambda m: 255 - paint(m, (0, 255, 255)),
    "clear-layer.png": lambda m: paint(m, (0, 0, 0, 255)) + np.uint8([255, 255, 255, 0]),
    "black-on-clear.png": lambda m: paint(m, (0, 0, 0, 255)),
    "grey-rim.png": grey_rim,
    "white.jpg": white,
    "rgb.JPEG": lambda m: white(m).convert("RGB"),
}
SMOOTHED_MASKS = {
    "blurred.png": lambda m: white(m).filter(ImageFilter.GaussianBlur(1.5)),
    "lanczos.png": lambda m: white(m).resize((133, 111)).resize((48, 40), Image.Resampling.LANCZOS),
    "red.jpg": lambda m: paint(m, (255, 0, 0)),
}


@pytest.mark.parametrize("name", BINARY_MASKS | SMOOTHED_MASKS)
def test_binary_masks_in_every_form(name):
    truths = [scan(0)[1], scan(1)[1], 0 * scan(0)[1]]
    form = (BINARY_MASKS | SMOOTHED_MASKS)[name]
    legend, found = as_classes(*(save(f"{n}{name}", form(m)) for n, m in enumerate(truths)))
    assert len(legend.values) == 2
    for mask, truth in zip(found, truths, strict=True):
        if name in SMOOTHED_MASKS:  # smoothing moves the edge itself a little
            assert metrics.dice(mask, truth) > 0.97
        else:
            assert np.array_equal(mask, truth)


def test_binary_masks_in_mixed_forms(capsys):
    truth = scan(0)[1]
    names = ["ones.png", "white.jpg", "one-bit.png", "rgba.png", "grey-rim.png"]
    legend, found = as_classes(*(save(name, BINARY_MASKS[name](truth)) for name in names))
    assert legend.values == [0, 255] and all(np.array_equal(mask, truth) for mask in found)
    assert "grey-rim.png" in capsys.readouterr().err


COLOURS = np.uint8([(0, 0, 0), (0, 0, 255), (0, 255, 0), (255, 0, 0)])
CLASS_MASKS = {
    "indices": lambda m: m,
    "grey levels": lambda m: 85 * m,
    "colours": lambda m: COLOURS[m],
    "palette": lambda m: with_palette(m, COLOURS[[0, 3, 2, 1]]),
}


@pytest.mark.parametrize("form", CLASS_MASKS)
def test_a_class_keeps_its_meaning_and_comes_back_as_it_was_saved(form):
    truths = [three_classes(), three_classes(wall=1), 3 * (three_classes() == 3).astype(np.uint8)]
    paths = [save(f"{n}.png", CLASS_MASKS[form](m)) for n, m in enumerate(truths)]
    legend, found = as_classes(*paths)
    assert all(map(np.array_equal, found, truths))
    legend.write(truths[0][None], paths[0], written := Path("out.png"))
    assert np.array_equal(Image.open(written), Image.open(paths[0]))


@pytest.mark.parametrize("form", ["indices", "grey levels", "colours"])
def test_several_classes_as_jpeg_are_refused(form):
    with pytest.raises(InputError, match=r"x\.jpg.*ambiguous"):
        as_classes(save("x.jpg", CLASS_MASKS[form](three_classes(wall=7))))


def painted_folder(paint_one):
    folder(12, 0)
    for n in range(12):
        save(f"own/masks/c{n:02}.png", np.uint8(paint_one(scan(n)[1], n)))


TOP = np.indices((40, 48))[0] < 3
DOUBTS = {  # how the masks are painted; then --classes, and the classes that are meant
    "255, not 1, is commonest": (lambda m, n: np.where(m, 1, 255), "255 1", lambda m, n: m),
    "pixels to ignore": (
        lambda m, n: np.where(TOP, 255, m),
        "0 1",
        lambda m, n: np.where(TOP, IGNORE, m),
    ),
    "c07.png alone": (lambda m, n: m * (1 + (n == 7)), "0 rest", lambda m, n: m),
    "numbered objects": (
        lambda m, n: m * (1 + np.indices(m.shape)[1] % (2 + n % 5)),
        "0,rest",
        lambda m, n: m,
    ),
    "255, not 0, is commonest": (
        lambda m, n: 255 - paint(m, (255, 255, 255)),
        "#ffffff #000000",
        lambda m, n: m,
    ),
}


@pytest.mark.parametrize("doubt", DOUBTS)
def test_doubtful_values_are_refused_by_both_scripts_until_classes_names_them(doubt):
    painting, classes, meant = DOUBTS[doubt]
    painted_folder(painting)
    for script, words in (sadt, ["--ratio", 0.2]), (dsal, ["--initial", 3]):
        message = refusal(script, "--data", "own", *words)
        assert doubt in message and "--classes" in message
    found, _ = loaded("own", "--classes", classes, "--size", 80, 96)
    for n in range(12):
        assert np.array_equal(found.labels[f"c{n:02}"][0, ::2, ::2], meant(scan(n)[1], n))


def test_classes_reach_the_predictions_and_a_typo_is_refused(capsys):
    painted_folder(lambda m, n: np.where(TOP, 9, np.where(m, 1, 255)))
    assert "never hold 2" in refusal(sadt, "--data", "own", "--classes", 255, 2)
    results = train(sadt, "--data", "own", "--classes", 255, 1, *LEARNS[sadt])
    assert re.search(r"255 \(8\d.*%\), 1 \(1\d.*%\), ignored \(6", capsys.readouterr().out)
    sadt.main("--predict own/images/c00.png --out out".split())
    mask = np.asarray(Image.open("out/predictions/c00.png"))
    assert set(np.unique(mask)) == {1, 255} and metrics.dice(mask == 1, scan(0)[1]) > 0.7
    assert results["test"]["dice"] > 70


def test_classes_may_name_a_palettes_indices_or_hundreds_of_objects():
    folder(5, 0, "palette"), folder(5, 0, "objects")
    for n in range(5):
        save(f"palette/masks/c0{n}.png", with_palette(three_classes(), COLOURS))
        save(f"objects/masks/c0{n}.png", scan(n)[1] * np.arange(1920, dtype="u2").reshape(40, 48))
    found = loaded("palette", "--classes", 0, 3, 1, "--size", 80, 96)[0].labels["c00"]
    assert np.array_equal(found[0, ::2, ::2], np.uint8([0, 2, IGNORE, 1])[three_classes()])
    found = loaded("objects", "--classes", 0, "rest", "--size", 80, 96)[0].labels["c00"]
    assert np.array_equal(found[0, ::2, ::2], scan(0)[1])


@pytest.mark.parametrize("quality", [60, 95])
def test_a_small_second_class_in_a_jpeg_is_not_taken_for_noise(quality):
    for n in range(5):
        mask = 255 * disc((300, 300), (150, 150), 100) + 128 * disc((300, 300), (20, 23 + n), 4)
        save(f"own/images/{n}.png", np.uint8(mask / 2 + n))
        save(f"own/masks/{n}.jpg", np.uint8(mask), quality=quality)
    assert "ambiguous" in refusal(sadt, "--data", "own")


def test_slices_that_were_not_drawn_are_named_and_then_ignored():
    for n in range(5):
        save(f"own/images/{n}.nii", np.stack([scan(n)[0]] * 7))
        save(f"own/masks/{n}.nii", np.stack([scan(n)[1] * (z % 3 == 1) for z in range(7)]))
    assert "--blank-slices ignore" in refusal(sadt, "--data", "own")
    for choice, blank in ("ignore", IGNORE), ("background", 0):
        labels = loaded("own", "--blank-slices", choice)[0].labels["0"]
        assert labels[[0, 2, 3, 5, 6]].unique().tolist() == [blank]
        assert labels[[1, 4]].unique().tolist() == [0, 1]


def test_masks_that_vanish_at_the_working_size_are_counted(capsys):
    def speck(n):
        save(f"own/masks/c{n:02}.png", 255 * disc(centre=(2, 1), radius=1).astype(np.uint8))

    folder(6, 0), speck(0)
    loaded("own", "--size", 32)
    assert "1 of 6 masks, such as own/masks/c00.png" in capsys.readouterr().err.replace("\\", "/")
    speck(1), speck(2), speck(3)
    assert "Raise --size" in refusal(sadt, "--data", "own")
