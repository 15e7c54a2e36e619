"""All the work that needs an NVIDIA GPU, most urgent first. Run it again, and it resumes.

    python benchmarks/gpu.py                # every stage
    python benchmarks/gpu.py tests speed    # only these

What a stage printed is kept in runs/gpu/STAGE.txt once it has passed, and it is then skipped.
The data sets must lie in datasets/.
"""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
STAGES = {
    "tests": "-m pytest -q -k cuda support/test_device.py",
    "speed": "benchmarks/speed.py --device cuda --compile --sizes large --together",
    "acdc5": "benchmarks/reproduce.py paper5-* --compile --jobs 2",
    "acdc10": "benchmarks/reproduce.py paper10-* --compile --jobs 2",
    "isic": "benchmarks/reproduce.py paper-* --jobs 3",
}


def main(stages: list[str]) -> None:
    if not set(stages) <= set(STAGES):
        sys.exit(f"{__doc__}\nThe stages: {', '.join(STAGES)}.")
    # In a child, so that this process holds none of the GPU's memory.
    if subprocess.call([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]):
        sys.exit("Error: PyTorch finds no CUDA device.")
    for stage in stages or STAGES:
        record = ROOT / f"runs/gpu/{stage}.txt"
        if not record.exists():
            print(f"{stage}: python {STAGES[stage]}", flush=True)
            command = [sys.executable, *STAGES[stage].split()]
            child = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE)
            if child.returncode:
                sys.stdout.buffer.write(child.stdout)
                sys.exit(f"Error: the stage '{stage}' failed.")
            record.parent.mkdir(parents=True, exist_ok=True)
            record.write_bytes(child.stdout)
        sys.stdout.buffer.write(record.read_bytes())


if __name__ == "__main__":
    main(sys.argv[1:])
