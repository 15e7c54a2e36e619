"""Write a copy of this project in which the papers' equations are left for a student to fill in.

    python course/assignment.py DEST

Each function named below keeps its signature and docstring. course/sheet.md becomes the README.
"""

import ast
import shutil
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BLANKS = {
    "sadt.py": [
        "ema_update",
        "bidirectional",
        "entropy_filter",
        "partial_loss",
        "contrastive_loss",
    ],
    "dsal.py": ["deep_loss", "mean_dsc", "confidence", "confidence_threshold", "majority_vote"],
}
COPIED = "*.py *.toml .python-version requirements.txt support/*.py docs/*.md docs/*.png".split()


def blanked(source: str, names: list[str]) -> str:
    lines = source.splitlines(keepends=True)
    functions = {n.name: n for n in ast.parse(source).body if isinstance(n, ast.FunctionDef)}
    for function in sorted((functions[name] for name in names), key=lambda f: -f.lineno):
        body = slice(function.body[0].end_lineno, function.end_lineno)  # all after the docstring
        lines[body] = ["    raise NotImplementedError\n"]
    return "".join(lines)


def write(destination: Path) -> None:
    if destination.exists() and (destination.is_file() or any(destination.iterdir())):
        sys.exit(f"Error: {destination} is not empty, and may hold a student's work.")
    for path in [path for pattern in COPIED for path in ROOT.glob(pattern)]:
        if not path.match("support/test_*") and path.name not in ("conftest.py", "answers.md"):
            copy = destination / path.relative_to(ROOT)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
    for name, functions in BLANKS.items():
        source = (ROOT / name).read_text(encoding="utf-8")
        (destination / name).write_text(blanked(source, functions), encoding="utf-8")
    sheet = (ROOT / "course/sheet.md").read_text(encoding="utf-8")
    (destination / "README.md").write_text(sheet.replace("](../", "]("), encoding="utf-8")
    print(f"Wrote {destination}. Its README.md is the sheet.")


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    write(Path(sys.argv[1]).expanduser())
