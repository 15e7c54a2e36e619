"""Time and peak memory of a whole run with no steps: checking, loading and scoring a folder.

python benchmarks/scale.py [COUNT...]    # 2000 and 20000 by default

The pictures are 1022 x 767, as many of ISIC's are, and every hundredth is 6748 x 4499.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from speed import ROOT, gigabytes, make_pictures

for count in map(int, sys.argv[1:] or (2000, 20_000)):
    with tempfile.TemporaryDirectory() as scratch:
        shapes = [(767, 1022) if n % 100 else (4499, 6748) for n in range(count)]
        make_pictures(Path(scratch, "scans"), shapes)
        flags = "--data scans --pretrain-steps 0 --steps 0 --groups none".split()
        began = time.perf_counter()
        child = subprocess.Popen(
            [sys.executable, ROOT / "sadt.py", *flags], cwd=scratch, stdout=subprocess.PIPE
        )
        child.stdout.readline()  # a run's first line comes once all is loaded
        loaded = time.perf_counter()
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            sys.exit(f"sadt.py failed on {count} images")
        print(
            f"{count} images: loading {loaded - began:.0f} s, "
            f"scoring {time.perf_counter() - loaded:.0f} s, peak {gigabytes(usage):.2f} GB"
        )
