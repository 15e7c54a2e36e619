"""Cases and their files: finding them, reading many at once, and writing without loss."""

import csv
import glob
import hashlib
import os
import sys
import unicodedata
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff")
NIFTI = (".nii.gz", ".nii")
FORMATS = (*PICTURES, *NIFTI, ".h5")
CLUTTER = ("", ".txt", ".csv", ".md", ".db", ".ini", ".json", ".cfg", ".list")
SLICES = "_slice_*.h5"  # a path that ends so stands for a volume that has a file to each slice


class InputError(Exception):
    """Something that the user can put right. It is shown without a traceback."""


def note(message: str) -> None:
    tqdm.write(f"Note: {message}", file=sys.stderr)


@dataclass(frozen=True)
class Case:
    """One picture or one volume. Its arrays are (D, H, W), with D = 1 for a picture."""

    name: str
    image: Path | None  # None for a synthetic case
    masks: tuple[Path, ...]  # several are joined
    labelled: bool

    def hidden(self) -> "Case":
        return replace(self, masks=(), labelled=False)

    def lot(self, seed: int) -> float:
        """A number in [0, 1) that depends on the name alone, not on which other cases exist."""
        return int.from_bytes(hashlib.sha256(f"{seed} {self.name}".encode()).digest()[:6]) / 2**48


Splits = dict[str, list[Case]]


def extension(path: Path) -> str:
    return ".nii.gz" if path.name.lower().endswith(".nii.gz") else path.suffix.lower()


def stem(path: Path) -> str:
    """The name without folder or format. NFC, as macOS spells accents its own way."""
    name = path.name[: -len(extension(path))] if extension(path) in FORMATS else path.name
    return unicodedata.normalize("NFC", name)


def scans_in(folder: Path, quiet: bool = False) -> list[Path]:
    """Every picture and volume below `folder`."""
    found, unknown = [], []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        for path in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
            if extension(path) not in FORMATS:
                unknown += [] if extension(path) in CLUTTER else [path]
            elif not stem(path).endswith("_4d" if extension(path) in NIFTI else "_superpixels"):
                found.append(path)
    if unknown and not quiet:
        note(f"skipped {len(unknown)} file(s) of a format that is not read, such as {unknown[0]}")
    return found


def parts(path: Path) -> list[Path]:
    if not path.name.endswith(SLICES):
        return [path]
    found = path.parent.glob(glob.escape(path.name.removesuffix(SLICES)) + SLICES)
    return sorted(found, key=lambda part: (len(part.name), part.name))


def checksum(*paths: Path | None) -> str:
    digest = hashlib.sha1()
    for part in (part for path in paths if path for part in parts(path)):
        with part.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()[:16] if any(paths) else ""


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Each decoder has its own exceptions for a damaged file, and few of them name it."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"Cannot read {path}; is it truncated or damaged? ({error})") from error


def in_threads[T, U](work: Callable[[T], U], items: Iterable[T], voxels: int = 1) -> Iterator[U]:
    """`map` on as many threads as PyTorch may use, and fewer if an item has so many `voxels`."""
    threads = min(torch.get_num_threads(), 8, max(2, 2**27 // voxels))
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[U]] = deque()
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 2 * threads:  # only a few ahead, so that results do not pile up
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def progress[T](items: Iterable[T], title: str, total: int) -> Iterable[T]:
    return tqdm(items, title, total, leave=False, unit="case", delay=1)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Write to the path yielded; `path` then changes all at once, or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{os.getpid()}-{path.name}")
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        partial.unlink(missing_ok=True)


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]], may_wait: bool = False) -> None:
    """`may_wait`: it will be written again, so Excel's lock on it need not stop the run."""

    def cell(value: Any) -> Any:
        if isinstance(value, str) and value.lstrip().startswith(tuple("=+-@")):
            return f"'{value}"  # or a spreadsheet would run a file's name as a formula
        return float(f"{value:.7g}") if isinstance(value, float) else value

    columns = list(dict.fromkeys(column for row in rows for column in row))
    try:
        with atomic(path) as partial, partial.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, columns)
            writer.writeheader()
            writer.writerows({key: cell(value) for key, value in row.items()} for row in rows)
    except InputError as error:
        if not (may_wait and isinstance(error.__cause__, PermissionError)):
            raise
        note(f"{path} is not up to date, as another program holds it open.")
