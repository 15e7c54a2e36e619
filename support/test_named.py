"""The named data sets: their layouts, splits and downloads."""

import gzip
import http.server
import io
import itertools
import json
import shutil
import threading
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

import data
import dsal
import sadt
from benchmarks import reproduce
from support import formats, scans
from support.conftest import CPU, config, refusal, save, scan, train
from support.files import Case


def made_up(count):
    return [Case(f"x{n}", Path("image"), (Path("mask"),), True) for n in range(count)]


@pytest.mark.parametrize("ratio, labelled", [(0.05, 91), (0.1, 181), (1, 1765)])
def test_isic_2018_split_of_sadt(ratio, labelled):
    splits = data.semi_supervised(config(sadt, "--data", "isic", "--ratio", ratio), made_up(2594))
    sizes = {split: len(cases) for split, cases in splits.items()}
    assert sizes == dict(labelled=labelled, unlabelled=1765 - labelled, val=50, test=779)
    assert len({case.name for cases in splits.values() for case in cases}) == 2594
    assert not any(case.masks for case in splits["unlabelled"])


@pytest.mark.parametrize(
    "source, total, sizes",
    [("isic2017", 2000, (540, 1000, 60, 400)), ("rsna", 189, (8, 129, 2, 50))],
)
def test_paper_splits_of_dsal(source, total, sizes, monkeypatch):
    monkeypatch.setattr(formats, "is_draft", lambda path: False)
    monkeypatch.setattr("support.folder.own_split", lambda *_: (set(), {}))
    splits = data.active(config(dsal, "--data", source), made_up(total))
    assert tuple(map(len, splits.values())) == sizes
    assert len({case.name for cases in splits.values() for case in cases}) == total


@pytest.fixture(scope="module")
def acdc(tmp_path_factory):
    """Both layouts, with the real download's quirks, and 2 slices of 8 x 10 to a frame."""
    root = tmp_path_factory.mktemp("acdc")
    (root / "h5/data/slices").mkdir(parents=True)
    for n, frame in itertools.product(range(1, 101), (1, 2)):
        image = np.random.default_rng([n, frame]).integers(5, 900, (2, 8, 10)).astype(np.int16)
        labels = (image % 4).astype(np.uint8)
        stem = f"{root}/nifti/database/training/patient{n:03}/patient{n:03}"
        number = 4 + 7 * (frame - 1) if n == 90 else frame**3
        save(f"{stem}_frame{number:02}.nii.gz", image)
        save(f"{stem}_frame{number:02}_gt.nii.gz", labels)
        Path(f"{stem}_4d.nii.gz").touch()
        with h5py.File(root / f"h5/data/patient{n:03}_frame0{frame}.h5", "w") as file:
            file["image"], file["label"] = (image - image.min()) / np.ptp(image), labels
        (root / f"h5/data/patient{n:03}_frame0{frame}_slice_1.h5").touch()
    twin = root / "nifti/database/training/patient099/patient099_frame01.nii"
    twin.write_bytes(gzip.decompress(twin.with_suffix(".nii.gz").read_bytes()))
    return root


def test_acdc_is_split_by_patient_and_every_layout_agrees(acdc):
    shutil.copytree(acdc / "nifti", "nested"), shutil.copytree(acdc / "h5", "sliced")
    for path in [*Path("nested").rglob("patient038_frame*")]:
        home = path.with_suffix("")
        home.mkdir()
        (home / "DCM03-OH-AL_V2.nii").write_bytes(gzip.decompress(path.read_bytes()))
        path.unlink()
    for path in Path("sliced/data").glob("patient038_frame??.h5"):
        with h5py.File(path) as whole:
            for z in range(2):
                with h5py.File(f"sliced/data/{path.stem}_slice_{z + 1}.h5", "w") as file:
                    file["image"], file["label"] = whole["image"][z], whole["label"][z]
        path.unlink()
    found = []
    for root in (acdc / "nifti", acdc / "h5", "nested", "sliced"):
        cfg = config(sadt, "--data", "acdc", "--root", root, "--ratio", 0.05, "--size", 32)
        splits = data.semi_supervised(cfg, data.find(cfg))
        patients = {s: {int(case.name[7:10]) for case in cases} for s, cases in splits.items()}
        assert patients["labelled"] == {99, 38, 50}
        assert [len(p) for p in patients.values()] == [3, 67, 10, 20]
        assert set().union(*patients.values()) == set(range(1, 101))
        found.append(scans.load(cfg, {s: cases[:6] for s, cases in splits.items()}, CPU)[0])
        assert found[-1]["unlabelled"].labels == {}
    for first, *others in zip(*(one.values() for one in found), strict=True):
        for other in others:
            assert torch.allclose(first.images, other.images, atol=1e-3)
            assert all(map(torch.equal, first.labels.values(), other.labels.values()))


def isic_archives():
    for name, ending in zip(
        data.ISIC_FOLDERS["isic2017"], (".jpg", "_segmentation.png"), strict=True
    ):
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w") as archive:
            for n in range(12):
                pixels = scan(n)[0] if ending == ".jpg" else 255 * scan(n)[1]
                archive.write(save(f"made/x{ending}", pixels), f"{name}/ISIC_{n:07}{ending}")
            archive.writestr(f"{name}/ISIC_0000000_superpixels.png", "not a scan")
            archive.writestr(f"{name}/metadata.csv", "image_id")
        yield name, content.getvalue()


@pytest.mark.parametrize("says_length", [True, False])
def test_a_cut_download_never_passes_for_a_whole_one(monkeypatch, says_length):
    archives, asked = dict(isic_archives()), []

    class Host(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path[1:])
            content = archives[asked[-1]]
            self.send_response(200)
            self.send_header("Content-Type", "text/html" if len(asked) == 1 else "application/zip")
            if says_length:
                self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content[:-200] if len(asked) == 3 else content)

    with http.server.HTTPServer(("127.0.0.1", 0), Host) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        addresses = {name: f"http://127.0.0.1:{server.server_port}/{name}" for name in archives}
        monkeypatch.setitem(data.ARCHIVES, "isic2017", addresses)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert "a web page" in refusal(sadt, "--data", "isic2017", "--download")
        assert "cut short" in refusal(sadt, "--data", "isic2017", "--download")
        truths = data.ISIC_FOLDERS["isic2017"][1]  # as a kill -9 while unpacking would leave it
        for n in range(5):
            name = f".partial-{truths}/content/{truths}/ISIC_{n:07}_segmentation.png"
            save(f"datasets/isic2017/{name}", scan(n)[1])
        assert "--download" in refusal(sadt, "--data", "isic2017")
        assert train(sadt, "--data", "isic2017", "--download", "--ratio", 0.5)["labelled"] == 4
        server.shutdown()
    images, truths = archives
    assert asked == [images, images, truths, truths]


def test_plain_dice_is_that_of_the_same_training_with_one_view_and_every_region(acdc, monkeypatch):
    shutil.copytree(acdc / "h5", "datasets/acdc")
    monkeypatch.setattr(reproduce, "ROOT", Path()), monkeypatch.setattr(reproduce, "SCORES", Path())
    words = "--data acdc --preset fast --method supervised --no-grow".split()
    fast = train(sadt, *words)["test"]["dice"]
    plain = train(sadt, *words, "--no-views", "--no-one-region", out="plain")
    reproduce.keep("acdc", Path("out"))
    kept = json.loads(Path("acdc.json").read_text())
    assert kept["plain"]["dice"] == pytest.approx(plain["test"]["dice"]) != fast
    assert kept["plain_val"]["dice"] == pytest.approx(plain["val"]["dice"])
    patients = [scores[0] for scores in kept["patients"].values()]
    assert len(patients) == 20 and np.mean(patients) == pytest.approx(fast, abs=0.01)
