"""A user's folder: pairing, patients, their own lists, and what is refused."""

import collections
import itertools
import math
import re
import shutil
import unicodedata
from pathlib import Path

import nibabel
import numpy as np
import pytest
from PIL import Image

import dsal
import sadt
from support import (
    pairing,
)
from support.conftest import (
    cases_of,
    folder,
    loaded,
    paint,
    refusal,
    same_weights,
    save,
    scan,
    table,
    train,
)
from support.files import InputError


def test_a_messy_folder_trains_like_a_clean_one():
    folder(root="clean"), folder()
    for n, ending in enumerate(["_mask.png", "_segmentation.PNG", "_gt.png"]):
        Path(f"own/masks/c0{n}.png").rename(f"own/masks/c0{n}{ending}")
    Path("own/images/c04.png").unlink()
    save("own/images/more/c04.BMP", Image.fromarray(scan(4)[0]).convert("RGB"))
    for junk in (".DS_Store", "._c00.png", "Thumbs.db", "LICENSE.txt", "c00_superpixels.png"):
        Path("own/images", junk).write_text("junk"), Path("own/masks", junk).write_text("junk")
    train(sadt, "--data", "clean", out="a"), train(sadt, "--data", "own", out="b")
    assert same_weights("a", "b")


def test_mixed_sizes_modes_and_names_and_text_stays_text():
    folder()
    for name, pixels in {
        "=1+1 $a_$": paint(scan(70)[0], (1, 0, 0)),
        "é v1.2": np.full((90, 33), 7, np.uint8),
    }.items():
        save(f"own/images/{unicodedata.normalize('NFD', name)}.png", pixels)
        save(f"own/masks/{name}.png", np.ones(pixels.shape[:2], np.uint8))
    Path("own/test.list").write_bytes("\ufeffé v1.2\r\n\r\nimages\\=1+1 $a_$.png \r\n".encode())
    assert math.isfinite(train(sadt, "--data", "own")["test"]["dice"])
    tested = {row["case"] for row in table("out/cases.csv") if row["split"] == "test"}
    assert tested == {"'=1+1 $a_$", "é v1.2"}


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])


def oversized(path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((4000, 4000, 900))
    Path(path).write_bytes(header.binaryblock + bytes(4))


FAULTS = {
    "c15.png; is it truncated": lambda: cut(Path("own/images/c15.png")),
    "v.nii.gz; is it truncated": lambda: cut(
        save("own/images/v.nii.gz", np.random.rand(4, 40, 40))
    ),
    "stray.png has no image": lambda: save("own/masks/stray.png", scan(0)[1]),
    "c01.png is 40 x 48, but its image": lambda: save("own/masks/c01.png", scan(0)[1].T),
    "both belong to case 'c02'": lambda: save("own/images/c02.jpg", scan(0)[0]),
    "both belong to case 'c03'": lambda: save("own/masks/c03_mask.png", scan(0)[1]),
    "holds no mask": lambda: shutil.rmtree("own/masks"),
    "limit of 64 classes": lambda: save(
        "own/masks/c01.png", np.arange(1920, dtype="u2").reshape(40, 48)
    ),
    "past the limit of 64 megapixels": lambda: oversized("own/images/big.nii"),
    "t.nii has four dimensions": lambda: save("own/images/t.nii", np.zeros((2, 3, 8, 8))),
    "c01.png holds fractions": lambda: save(
        "own/masks/c01.png", scan(0)[1] / np.float32(2), format="TIFF"
    ),
    "names 'c99'": lambda: Path("own/val.list").write_text("c99"),
    "not UTF-8": lambda: Path("own/val.list").write_text("c01", encoding="utf-16"),
    "in both val.list and test.list": lambda: [
        Path(f"own/{s}.list").write_text("c01") for s in ("val", "test")
    ],
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_bad_folder_is_refused_before_training(message):
    folder(), FAULTS[message]()
    assert message in refusal(sadt, "--data", "own")
    assert not Path("runs").exists()


def test_splits_are_stable_as_masks_are_added():
    before = cases_of(folder(labelled=30, unlabelled=0))
    after = cases_of(folder(labelled=60, unlabelled=0, root="elsewhere", kind="nii"))
    assert before.items() <= after.items() and set(before.values()) == {"train", "val", "test"}


def test_lists_override_the_splits_and_keep_unlisted_cases_out():
    root = folder()
    for split, cases in dict(train="c00 c01 c02 c15", val="c03", test="c04 c16").items():
        (root / f"{split}.list").write_text("\n".join(cases.split()))
    assert cases_of() == dict.fromkeys("c00 c01 c02 c15".split(), "train") | dict(
        c03="val", c04="test"
    )


@pytest.mark.parametrize("script", [sadt, dsal])
def test_five_labelled_cases_are_enough(script, capsys):
    results = train(script, "--data", folder(labelled=5))
    assert results["test"] is None and math.isfinite(results["val"]["dice"])
    assert "too few labelled cases to hold out a test set" in capsys.readouterr().err


def test_flips_are_off_for_a_folder_with_several_classes(capsys):
    train(sadt, "--data", folder(), out="one")
    assert "flips all" in capsys.readouterr().out
    for n in (1, 2):
        save(f"own/masks/c0{n}.png", 128 * scan(n)[1])
    train(sadt, "--data", "own", out="two")
    assert "flips none" in capsys.readouterr().out


def touch(*names, root="own"):
    for name in names:
        save(
            f"{root}/{name}",
            np.random.default_rng([*name.encode()]).integers(2, size=(8, 8), dtype="u1"),
        )


def pairs():
    return {c.name: [m.name for m in c.masks] for c in pairing.cases_in(Path("own"))}


@pytest.mark.parametrize(
    "image, mask",
    [
        ("images/c{}.png", "masks/c{}-seg.png"),
        ("images/{}_training.tif", "masks/{}_manual1.gif"),
        ("images/image{}.png", "masks/mask{}.png"),
        ("images/volume-{}.png", "labels/segmentation-{}.png"),
        ("imagesTr/c_{}_0000.png", "labelsTr/c_{}.png"),
        ("images/p{}/scan.png", "masks/p{}/scan.png"),
        ("images/p{}/scan.png", "masks/p{}/truth.png"),
        ("benign/benign ({}).png", "benign/benign ({})_mask.png"),
        ("images/c{}.png", "images/c{}_mask.png"),
    ],
)
def test_a_mask_finds_its_image_by_what_their_names_share(image, mask):
    touch(*(image.format(n) for n in (1, 2, 11, 12, 21)), *(mask.format(n) for n in (1, 11, 21)))
    found = {case.image: case.masks for case in pairing.cases_in(Path("own"))}
    assert found == {
        Path("own", image.format(n)): (Path("own", mask.format(n)),) * (n % 2)
        for n in (1, 2, 11, 12, 21)
    }


@pytest.mark.parametrize(
    "names, message",
    [
        ("images/c1_0000 images/c1_0001 masks/c1", "c1_0001.png is a second channel"),
        ("images/c1 masks/c1_liver masks/c1_tumour", "both belong to case 'c1'"),
        ("images/c1 masks/c1_class_1 masks/c1_class_2", "both belong to case 'c1'"),
        ("images/ct_1 images/mr_1 images/ct_2 masks/seg_1 masks/seg_2", "fits both"),
        ("images/p1_s1 images/p1_s8 masks/p1_s1 masks/p1_s9", "p1_s9.png has no image"),
        ("images/c1 images/c2 masks/c1 masks/c2_3", "c2_3.png has no image"),
    ],
)
def test_a_doubtful_pair_is_refused(names, message):
    touch(*(f"{name}.png" for name in names.split()))
    with pytest.raises(InputError, match=message):
        pairs()


def test_the_numbered_masks_of_one_image_are_joined():
    folder(5, 0), Path("own/masks/c03.png").rename("own/masks/c03_mask.png")
    save("own/masks/c03_mask_1.png", scan(50)[1] > 0)
    shutil.copy("own/masks/c03_mask.png", "own/images")
    found = loaded("own", "--size", 80, 96)[0]
    assert len(found.cases) == 5
    assert np.array_equal(found.labels["c03"][0, ::2, ::2], scan(3)[1] | scan(50)[1])


@pytest.mark.parametrize(
    "name, words",
    [
        ("patient{p:02}_slice{n}", []),
        ("P{p}S{n}", []),
        ("study2019-{p:03}-{n}", []),
        ("{name}_frame{n}", []),
        ("{name}/image{p}{n}", []),
        ("{name}/{n}", []),
        ("{n}_of_{name}", ["--groups", "of_(.*)"]),
    ],
)
def test_a_patient_is_in_one_split_and_their_unlabelled_scans_too(name, words):
    names = {
        (p, n): name.format(p=p, n=n, name=3 * chr(97 + p)) for p in range(20) for n in range(4)
    }
    touch(*(f"images/{name}.png" for name in names.values()))
    touch(*(f"masks/{name}.png" for (_, n), name in names.items() if n))
    found = cases_of("own", *words)
    splits = collections.defaultdict(list)
    for (p, _), name in names.items():
        splits[p].append(found.get(name) or found.get(name.rpartition("/")[2]))
    kinds = {("train",) * 4, (None, *["val"] * 3), (None, *["test"] * 3)}
    assert set(map(tuple, splits.values())) == kinds
    assert len(cases_of("own", "--groups", "none")) == 80


def test_folders_of_a_diagnosis_are_not_patients_and_too_few_patients_are_named():
    for n, kind in itertools.product(range(30), ("images", "masks")):
        touch(f"{kind}/{['benign', 'malignant'][n % 2]}/ISIC_{n:04}.png")
        touch(f"{kind}/p{n % 2}_slice{n}.png", root="two")
    assert cases_of() == cases_of("own", "--groups", "none")
    assert "2 patient(s)" in (message := refusal(sadt, "--data", "two")) and "--groups" in message


def test_equal_images_share_a_split_or_are_named():
    folder(30, 0)
    for path in [*Path("own").rglob("*.png")]:
        shutil.copy(path, path.with_name(f"copy of {path.name}"))
    found = cases_of()
    assert all(found[f"copy of c{n:02}"] == found[f"c{n:02}"] for n in range(30))
    tested = next(name for name in found if found[name] == "test")
    save("own/images/other.bmp", scan(int(tested[-2:]))[0])
    assert re.search(r"other\.bmp.*are the same image", refusal(sadt, "--data", "own"))


@pytest.mark.parametrize("name", ["Test.list", "test.list.txt", "TEST.txt", "test_ids.txt"])
def test_a_list_counts_however_it_is_named(name):
    (folder() / name).write_text("c01\r\nc02.png\r\n")
    assert {name for name, split in cases_of().items() if split == "test"} == {"c01", "c02"}
    Path("own/val.csv").write_text("c03")
    assert "val.csv may name held-out cases" in refusal(sadt, "--data", "own")


@pytest.mark.parametrize("place", ["{kind}/{split}", "{split}/{kind}"])
def test_subfolders_named_after_splits_are_kept(place):
    wanted = {f"c{n}": ["train", "train", "Validation", "TEST"][n % 4] for n in range(20)}
    for kind, (name, split) in itertools.product(("images", "masks"), wanted.items()):
        touch(f"{place.format(kind=kind, split=split)}/{name}.png")
    assert cases_of() == {name: s.lower().removesuffix("idation") for name, s in wanted.items()}


def test_a_train_list_of_labelled_cases_keeps_the_unlabelled_images():
    (folder() / "train.list").write_text("\n".join(f"c0{n}" for n in range(6)))
    assert [cases_of()[f"c{n}"] for n in range(14, 18)] == ["train"] * 4


def test_validation_holds_foreground_or_nothing_is_claimed(capsys):
    folder(20, 0)
    val = [name for name, split in cases_of().items() if split == "val"]
    for name in val:
        save(f"own/masks/{name}.png", 0 * scan(0)[1])
    assert {name for name, split in cases_of().items() if split == "val"} > set(val)
    Path("own/val.list").write_text("\n".join(val))
    for script in (sadt, dsal):
        results = train(script, "--data", "own", out=script.__name__)
        assert results["val"] is None and "last weights" in capsys.readouterr().err
        assert results["scored"]["step"] == (5 if script is sadt else 2)
    assert [row["val_dice"] for row in results["rounds"]] == [None] * 3


def test_held_out_images_without_masks_are_left_out_and_a_test_set_is_drawn():
    touch(*(f"{kind}Tr/c{n}.png" for kind in ("images", "labels") for n in range(20)))
    touch("imagesTs/new.png")
    assert "new" not in cases_of() and "test" in cases_of().values()
