"""Which files make a case: each image of a folder, with the masks that its name leads to."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from support import files, formats
from support.files import Case, InputError

MASK_AMONG_IMAGES = r"(.+?)[-_ .](mask|seg|segmentation|gt|label)([-_ ]\d+)?"
Words = tuple[str, ...]


def add(found: dict[str, Path], name: str, path: Path) -> None:
    other = found.setdefault(name, path)
    if other == path:
        return
    # A NIfTI file often lies beside its own unzipped copy.
    if {files.extension(other), files.extension(path)} == set(files.NIFTI):
        if np.array_equal(formats.voxels(other), formats.voxels(path), equal_nan=True):
            return
    raise InputError(f"{other} and {path} both belong to case '{name}'. Remove or rename one.")


def _folders(root: Path, kind: str) -> list[Path]:
    """ROOT/images itself or, failing that, the likes of imagesTr and train/images."""
    if (root / kind).is_dir():
        return [root / kind]
    found = sorted(path for pattern in ("[!.]*/", "[!.]*/*/") for path in root.glob(pattern))
    return [path for path in found if re.fullmatch(f"{kind}(tr|ts|va)?", path.name.lower())]


def cases_in(root: Path, labelled: bool = True) -> list[Case]:
    """The cases of a user's folder. With no images/, all that is not a mask is an image."""
    masks = _folders(root, "masks") or _folders(root, "labels")
    return pair(_folders(root, "images") or [root], masks, root, labelled)


def pair(
    image_folders: Sequence[Path], mask_folders: Sequence[Path], root: Path, labelled: bool = True
) -> list[Case]:
    """Unless `labelled`, the masks are only kept apart from the images."""

    def below(folders: Sequence[Path]) -> dict[Path, Path]:
        """Each file's place, as an image and its mask would share it."""
        return {
            path: (top.parent.relative_to(root) if top != root else Path()) / path.relative_to(top)
            for top in folders
            for path in files.scans_in(top)
        }

    mask_places = below(mask_folders)
    places = {path: at for path, at in below(image_folders).items() if path not in mask_places}
    homes = defaultdict(set)
    for path, at in places.items():
        homes[files.stem(path)].add(at.parent)
    deep = any(len(folders) > 1 for folders in homes.values())  # then the subfolder is in the name

    def named(found: dict[Path, Path]) -> dict[str, Path]:
        names: dict[str, Path] = {}
        for path, at in found.items():
            add(
                names, (at.parent / files.stem(path)).as_posix() if deep else files.stem(path), path
            )
        return dict(sorted(names.items()))

    images, masks = named(places), named(mask_places if labelled else {})
    for name in list(images):
        if (match := re.fullmatch(MASK_AMONG_IMAGES, name, re.I)) and match[1] in images:
            masks.setdefault(name, images.pop(name))
    owned = defaultdict(list)
    for name, owner in sorted(_owners(images, masks if labelled else {}).items()):
        owned[owner].append(name)
    for owner, (first, *others) in owned.items():
        for other in others:  # x_mask_1 adds to x_mask. Any other may be a class, or a rater.
            if first == owner or not re.fullmatch(rf"{re.escape(first)}[-_ ]\d+", other):
                raise InputError(
                    f"{masks[first]} and {masks[other]} both belong to case '{owner}'. Join them "
                    "into one mask, or remove one."
                )
    return [
        Case(name, path, tuple(masks[m] for m in owned.get(name, ())), name in owned)
        for name, path in images.items()
    ]


def _words(name: str) -> Words:
    return tuple(re.findall(r"\d+|[^\W\d_]+", name.lower()))


def _shared(names: Iterable[str], others: Iterable[str]) -> dict[str, Words]:
    """Each name without what only its own side says: 21_training and 21_manual1 both give 21."""
    words = {name: _words(name) for name in names}
    known = {word for other in others for word in _words(other)}
    ending = os.path.commonprefix([one[::-1] for one in words.values()])
    cut = max((n for n, word in enumerate(ending, 1) if word not in known), default=0)
    return {
        name: tuple(word for word in one[: len(one) - cut] if word in known or word.isdecimal())
        for name, one in words.items()
    }


def _owners(images: dict[str, Path], masks: dict[str, Path]) -> dict[str, str]:
    """Each mask's image: of the same name, or of a name that starts its own, or that it shares."""
    owners = {name: name for name in masks if name in images}
    if channels := {n: f"{n}_0000" for n in masks.keys() - owners if f"{n}_0000" in images}:
        for name, path in images.items():  # nnU-Net numbers a case's channels
            if re.search(r"_000[1-9]$", name):
                raise InputError(f"{path} is a second channel, but a case has one. Keep _0000.")
    owners |= channels
    if len(owners) == len(masks):
        return owners
    by_shared, keys = defaultdict(list), _shared(masks, images)
    for name, key in _shared(images, masks).items():
        by_shared[key].append(name)
    for name in sorted(masks.keys() - owners):
        starts = [name[: cut.start()] for cut in re.finditer(r"[-_ .]+[^\W\d_]", name)]
        found = [start for start in starts if start in images][-1:]
        found = found or (by_shared[keys[name]] if keys[name] else [])
        if len(found) != 1:
            problem = (
                f"fits both {images[found[0]]} and {images[found[1]]}" if found else "has no image"
            )
            raise InputError(
                f"The mask {masks[name]} {problem}. Name it as its image, or remove it."
            )
        owners[name] = found[0]
    return owners
