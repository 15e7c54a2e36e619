"""Point each of the lessons' links at the line where its function now starts."""

import re
from pathlib import Path

DOCS = Path(__file__).resolve().parent

for name in ("sadt", "dsal"):
    lines = (DOCS.parent / f"{name}.py").read_text(encoding="utf-8").splitlines()
    page = (DOCS / f"{name}.md").read_text(encoding="utf-8")
    for n, line in enumerate(lines, start=1):
        if match := re.match(r"def (\w+)", line):
            link = f"[`{match[1]}`](../{name}.py"
            page = re.sub(re.escape(link) + r"[^)]*", f"{link}#L{n}", page)
    (DOCS / f"{name}.md").write_text(page, encoding="utf-8")
