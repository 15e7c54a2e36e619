"""The assignment can be marked, and the notebook runs."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from course import assignment

ROOT = assignment.ROOT


def test_each_blank_fails_its_tests_and_the_solved_copy_passes(tmp_path):
    def mark():
        command = [sys.executable, "-m", "pytest", "test_all.py", "--tb=no", "-rf", "-q"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assignment.write(tmp_path)
    failed = re.findall(r"FAILED test_all.py::(\w+)", mark().stdout)
    steps = re.findall(r"\| `(\w+)` \| `\"?(.*?)\"?` \|", (tmp_path / "README.md").read_text())
    assert [name for name, _ in steps] == [
        *assignment.BLANKS["sadt.py"],
        *assignment.BLANKS["dsal.py"],
    ]
    for _, pattern in steps:
        assert all(any(word in test for test in failed) for word in pattern.split(" or "))
    assert not [*tmp_path.rglob("answers.md")]
    with pytest.raises(SystemExit, match="not empty"):
        assignment.write(tmp_path)
    for name in assignment.BLANKS:
        assert (tmp_path / name).read_text(encoding="utf-8").count("raise NotImplementedError") == 5
        shutil.copy(ROOT / name, tmp_path)
    assert mark().returncode == 0


def test_the_notebook_has_no_outputs_and_runs(tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.read(ROOT / "course/tour.ipynb", as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in cells)
    short = "'--steps 20 --size 32 --width 2'.split()"
    first = cells[0].source.replace("FLAGS = []", f"FLAGS = {short}")
    assert first != cells[0].source
    cells[0].source = first
    for cell in cells:
        cell.source = cell.source.replace(
            '"runs/tour-sadt", ', '"runs/tour-sadt", "--pretrain-steps=20", '
        )
        cell.source = cell.source.replace(
            '"--no-crf", ', '"--no-crf", "--round-steps=2", "--rounds=1", '
        )
    monkeypatch.setenv("PYTHONPATH", str(ROOT)), monkeypatch.setenv("OMP_NUM_THREADS", "1")
    nbclient.execute(notebook, cwd=tmp_path)
    assert json.dumps(notebook).count("image/png") >= 5
