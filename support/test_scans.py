"""Images as users save them: formats, orientation, scale and intensity."""

import gzip
import re
import zlib
from pathlib import Path

import h5py
import nibabel
import numpy as np
import pytest
import torch
from PIL import Image

import metrics
import sadt
from support import formats, scans
from support.conftest import folder, loaded, refusal, save, scan, train, with_palette


def read(path):
    encoding = scans.Encoding((32, 32), "min-max", 1, None, axes="RAS", robust=True)
    return encoding.read(path, formats.measure(path).arranged("RAS"), (32, 32))


def rotated_with_exif(pixels):
    picture = Image.fromarray(np.rot90(pixels))
    exif = picture.getexif()
    exif[0x0112] = 6
    return picture, {"exif": exif}


IMAGES = {
    "x.bmp": lambda p: (p, {}),
    "blue.png": lambda p: (with_palette(p, [(0, 0, level) for level in range(256)]), {}),
    "x.gif": lambda p: (p, {}),
    "x.TIF": lambda p: (p, {}),
    "x.jpg": lambda p: (p, {"quality": 100}),
    "rgb.png": lambda p: (Image.fromarray(p).convert("RGB"), {}),
    "rgba.png": lambda p: (Image.fromarray(p).convert("RGBA"), {}),
    "sixteen.png": lambda p: (p.astype(np.uint16) * 257, {}),
    "twelve.tif": lambda p: (p.astype(np.uint16) * 16, {}),
    "turned.png": rotated_with_exif,
    "turned.tif": rotated_with_exif,
    "turned.jpg": lambda p: (rotated_with_exif(p)[0], rotated_with_exif(p)[1] | {"quality": 100}),
    "float.nii": lambda p: (p[None].astype(np.float32) / 9 - 4, {}),
    "flat.nii.gz": lambda p: (p.astype(np.int16), {}),
    "one-frame.nii.gz": lambda p: (p[None, None], {}),
}


@pytest.mark.parametrize("name", IMAGES)
def test_images_in_every_form(name):
    clean = read(save("clean.png", scan(0)[0]))
    content, options = IMAGES[name](scan(0)[0])
    path = save(name, content, **options)
    assert formats.measure(path).shape == (1, 40, 48)
    found = read(path)
    assert found.shape == clean.shape
    assert np.allclose(found, clean, atol=0.03 if "jpg" in name else 1e-3)


def ct(n):
    """A body with a left and a right organ, 120 HU above their surround, (x, y, z)."""
    rng, (x, y, _) = np.random.default_rng(n), np.indices((40, 48, 4))
    mask = np.zeros(x.shape, np.uint8)
    for value, centre in (1, 12), (2, 28):
        mask[np.hypot(x - centre, y - rng.uniform(18, 30)) < 5] = value
    body = np.where(np.hypot(x - 20, y - 24) < 18, 30 + 120 * (mask > 0), -1000)
    return np.int16(body + rng.normal(0, 15, x.shape)), mask


def volume(path, voxels, axes="RAS", origin=0.0, thickness=5):
    affine = nibabel.affines.from_matvec(np.diag([1.0, 1, thickness]), [origin, 0, 0])
    turn = nibabel.orientations.axcodes2ornt
    turn = nibabel.orientations.ornt_transform(turn("RAS"), turn(axes))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(voxels, affine).as_reoriented(turn), path)
    return Path(path)


def ct_folder(root="own", image_axes=("RAS",), mask_axes=("RAS",), **options):
    for n in range(6):
        volume(f"{root}/images/c{n}.nii", ct(n)[0], image_axes[n % len(image_axes)], **options)
        volume(f"{root}/masks/c{n}.nii", ct(n)[1], mask_axes[n % len(mask_axes)], **options)
    return root


@pytest.mark.parametrize("thickness", [1, 5])
def test_the_tensors_are_the_same_however_images_and_masks_are_stored(thickness):
    plain = loaded(ct_folder("plain", thickness=thickness))[0]
    axes = ("RAS", "LAS", "RAS", "ASR", "RAS", "IPL"), ("LPS", "ASR", "RAS")
    mixed, encoding = loaded(ct_folder("mixed", *axes, thickness=thickness))
    assert encoding.axes == "RAS" and torch.equal(plain.images, mixed.images)
    assert all(map(torch.equal, plain.labels.values(), mixed.labels.values()))


def test_a_volume_is_cut_across_its_thick_slices_or_its_lone_plane():
    found, encoding = loaded(ct_folder("own", ["SRA"], ["SRA"]))
    assert encoding.axes == "RAS" and len(found.images) == 6 * 4
    path = Path("plane.nii")
    nibabel.save(nibabel.Nifti1Image(scan(0)[0][None], np.eye(4)), path)
    assert formats.measure(path).arranged("RAS").shape == (1, 48, 40)


def test_a_prediction_is_the_same_however_its_scan_is_stored_spiked_or_padded():
    words = "--size 48 --no-fold --pretrain-steps 120 --steps 0 --width 4 --lr 0.01 --rotate 0"
    train(sadt, "--data", ct_folder(), *words.split(), "--zoom", 0, "--jitter", 0)
    voxels, truth = ct(99)
    metal, outside = voxels.copy(), np.hypot(*(np.indices(voxels.shape)[:2] - 22)) > 24
    metal[20, 10, 0] = 3071
    forms = {axes: (voxels, axes) for axes in ("RAS", "LAS", "ASR", "IPL")}
    forms |= {"metal": (metal,), "padded": (np.int16(np.where(outside, -3024, voxels)),)}
    forms["wider"] = (np.pad(voxels, [(0, 40), (0, 48), (0, 0)], constant_values=-1000),)
    forms["cropped"] = (voxels[:, :40],)
    for name, form in forms.items():
        volume(f"new/{name}.nii.gz", *form)
    Path("new/unzipped.nii.gz").write_bytes(gzip.decompress(Path("new/RAS.nii.gz").read_bytes()))
    sadt.main("--predict new --out out".split())
    found = {}
    for name in [*forms, "unzipped"]:
        mask = nibabel.load(f"out/predictions/{name}.nii.gz")
        assert name not in forms or np.allclose(
            mask.affine, nibabel.load(f"new/{name}.nii.gz").affine
        )
        found[name] = np.asarray(nibabel.as_closest_canonical(mask).dataobj)[:40, :48]
    plain = found["RAS"]
    assert metrics.mean_dice(plain, truth) > 0.8
    assert metrics.dice(found.pop("wider") > 0, plain > 0) > 0.6  # left and right show by place
    assert metrics.mean_dice(found.pop("cropped"), plain[:, :40]) > 0.8
    for name, mask in found.items():
        assert metrics.mean_dice(mask, plain) >= (0.98 if name in ("metal", "padded") else 1), name


def test_a_scan_of_another_field_is_seen_at_the_scale_of_training():
    encoding = loaded(ct_folder())[1]
    sizes = {(4, 50, 42): (48, 48), (4, 96, 80): (96, 96), (4, 36, 40): (36, 48)}
    for shape, size in sizes.items():
        assert encoding.windows(formats.Geometry(shape, (5, 1, 1))).size == size
    assert encoding.windows(formats.Geometry((4, 96, 80), (5, 0.5, 0.5))).size == (48, 48)


@pytest.mark.parametrize("norm", ["min-max", "z-score"])
def test_a_spike_or_padding_moves_no_other_voxel_of_an_mri(norm):
    mri = np.stack([scan(n)[0] for n in range(8)]).astype(np.int16)
    spiked = mri.copy()
    spiked[0, 5, 5], spiked[1] = 30_000, -2000
    encoding = scans.Encoding((32, 32), norm, 1, None, robust=True)
    paths = save("a.nii", mri), save("b.nii", spiked)
    a, b = (encoding.read(path, formats.measure(path), (32, 32))[2:] for path in paths)
    assert np.abs(a - b).max() < 0.03 * np.ptp(a)


def test_ct_tissue_keeps_its_levels_in_bfloat16():
    found, encoding = loaded(ct_folder())
    assert np.mean(encoding.window) == pytest.approx(150, abs=10)
    tissue = found.images[:4, 0][found.labels["c0"] > 0]
    assert len(tissue.bfloat16().unique()) > 60


def test_a_mask_on_another_grid_is_refused_but_rounding_is_not():
    volume(f"{ct_folder()}/masks/c3.nii", ct(3)[1], origin=0.01)
    loaded()
    for fault in dict(origin=1), dict(thickness=7):
        volume("own/masks/c3.nii", ct(3)[1], "LAS", **fault)
        assert re.search(r"c3\.nii.*different grids", refusal(sadt, "--data", "own"))


def sixteen_bit_rgb(path):
    def chunk(kind, content):
        return len(content).to_bytes(4) + kind + content + zlib.crc32(kind + content).to_bytes(4)

    rows = (np.repeat(scan(0)[0], 3, axis=1) * np.uint16(16)).astype(">u2")
    header = (48).to_bytes(4) + (40).to_bytes(4) + bytes([16, 2, 0, 0, 0])
    content = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", content) + chunk(b"IEND", b"")
    Path(path).write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)


def half_turned(path):
    picture = Image.fromarray(scan(1)[0])
    exif = picture.getexif()
    exif[0x0112] = 3
    save(path, picture, exif=exif)


def colour_h5(path):
    with h5py.File(path, "w") as file:
        file["image"] = np.zeros((40, 48, 3), np.uint8)


def float64_tiff(path):
    save(path, scan(0)[0].astype(np.float32))
    tag = b"\x02\x01\x03\x00\x01\x00\x00\x00"  # BitsPerSample
    Path(path).write_bytes(Path(path).read_bytes().replace(tag + b"\x20", tag + b"\x40"))


RARE = {
    "x.png": (sixteen_bit_rgb, "16-bit RGB"),
    "c01.png": (half_turned, "only the image has an EXIF tag"),
    "x.h5": (colour_h5, "in colour"),
    "x.tif": (float64_tiff, "TIFF of 64-bit numbers"),
    "x.nii": (lambda p: save(p, np.zeros((2, 8, 8), [(c, "u1") for c in "RGB"])), "colour or"),
}


@pytest.mark.parametrize("name", RARE)
def test_a_rare_form_gets_a_true_refusal(name):
    write, cause = RARE[name]
    write(folder() / "images" / name)
    message = refusal(sadt, "--data", "own")
    assert name in message and cause in message
