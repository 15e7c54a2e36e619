"""The docs, and the tables that benchmarks/reproduce.py writes into them."""

import collections
import inspect
import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import dsal
import plots
import sadt
import test_all
from benchmarks import reproduce
from support.conftest import (
    HERE,
    LEARNS,
    SHORT,
    folder,
    table,
    train,
)


@pytest.mark.parametrize("script", [sadt, dsal])
def test_the_docs_name_functions_and_tests_that_exist(script):
    page = (HERE / "docs" / f"{script.__name__}.md").read_text(encoding="utf-8")
    rows = re.findall(r"\[`(\w+)`\]\(\.\./\w+\.py#L(\d+)\)", page)
    assert len(rows) > 8
    paths = [HERE / "test_all.py", *HERE.glob("support/test_*.py")]
    tests = "".join(path.read_text(encoding="utf-8") for path in paths)
    assert all(f"def {test}(" in tests for test in re.findall(r"`(test_\w+)`", page))
    lines = Path(script.__file__).read_text(encoding="utf-8").splitlines()
    for function, line in rows:
        assert lines[int(line) - 1].startswith(f"def {function}("), "run docs/links.py"


def test_the_lesson_shows_the_mean_field_that_is_tested():
    page = (HERE / "docs/dsal.md").read_text(encoding="utf-8")
    assert all(
        inspect.getsource(f) in page for f in (test_all.mean_field, test_all.gaussian_kernel)
    )


def test_the_docs_link_to_files_and_headings_that_exist():
    pages = [
        HERE / "README.md",
        HERE / "CHANGELOG.md",
        *HERE.glob("docs/*.md"),
        *HERE.glob("course/*.md"),
    ]
    text = {page: page.read_text(encoding="utf-8") for page in pages}
    links = [(p, *link) for p in pages for link in re.findall(r"]\(([\w./]*)#?([\w-]*)\)", text[p])]
    assert len(links) > 20
    for page, name, anchor in links:
        target = page.parent / name if name else page
        assert target.exists()
        if anchor and target in text:
            headings = re.findall(r"^#+ (.*)", text[target].lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_tables_in_the_docs_are_the_stored_scores_under_todays_presets():
    found = reproduce.finished()
    assert sum(map(len, found.values())) == len(list(reproduce.SCORES.glob("*.json"))) > 0
    assert reproduce.page(found) == reproduce.PAGE.read_text(encoding="utf-8")


def test_the_t_test_and_its_figures_pair_the_patients():
    bcp = np.random.default_rng(0).uniform(1, 90, (3, 4))
    found = collections.defaultdict(list)
    for method, seeds in dict(bcp=[bcp], sadt=[bcp, bcp + [[2], [4], [6]]]).items():
        found[f"acdc5-{method}"] = [{"patients": dict(enumerate(s.tolist()))} for s in seeds]
    # Mean gains of 1, 2 and 3: t = 2 sqrt(3). With 2 degrees of freedom p = 1 - t / sqrt(2 + t^2).
    assert list(reproduce.t_test(found))[1:] == [["5%, fast", *["+2.00 (p = 0.074)"] * 4]]
    plots.boxes(Path("boxes.png"), reproduce.pairs(found), reproduce.FOUR)
    assert np.std(Image.open("boxes.png")) > 5


def test_a_folder_run_is_scored_on_the_outside_cases_alone(monkeypatch):
    monkeypatch.setattr(reproduce, "ROOT", Path())
    folder(8, 0), folder(12, 0, "datasets/few/drive/test")  # the first 8 are the same images
    train(sadt, "--data", "own", *LEARNS[sadt])
    dice = reproduce.outside_dice(Path("out"), "drive")
    rows = table(Path("out/predictions/cases.csv"))
    new = [float(row["dice"]) for row in rows if row["trained_on"] == "0"]
    assert 4 <= len(new) < len(rows) and dice == pytest.approx(np.mean(new)) and dice > 0


def test_reproduce_skips_what_is_done_unless_its_settings_changed(monkeypatch):
    def call(words):
        command = f"sadt.py --data rsna --preset fast {' '.join(SHORT[sadt])} {words}"
        monkeypatch.setattr(reproduce, "RUNS", {"short-0": command})
        reproduce.main([])
        return Path("page.md").read_text(encoding="utf-8")

    def start(command, **_):
        started.append(sadt.main(command[2:]))

    folder(24, 0, "datasets/rsna"), Path("page.md").write_text("<!-- recipe -->\n<!-- end -->")
    started, places = [], dict(ROOT=Path(), SCORES=Path("scores"), PAGE=Path("page.md"))
    for name, path in places.items():
        monkeypatch.setattr(reproduce, name, path)
    monkeypatch.setattr(subprocess, "call", start)
    page = call("")
    (results,) = Path("runs/reproduce").glob("*/results.json")
    assert f"| None |  | 1 | {json.loads(results.read_text())['val']['dice']:.2f} |" in page
    assert call("") == page and len(started) == 1
    call("--lr 0.1")
    assert len(started) == 2 and reproduce.stored("short-0")["settings"]["lr"] == 0.1
