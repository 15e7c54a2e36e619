"""A user's folder into "train", "val" and "test": their own lists, and no patient in two splits."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from support import files, formats
from support.files import Case, InputError, Splits, note
from support.masks import marks_something

SPLITS = {
    word: split
    for split, words in {
        "train": "train training",
        "val": "val valid validation imagesva",
        "test": "test testing imagests",
    }.items()
    for word in words.split()
}
VAL, TEST = 0.15, 0.2  # their shares of the cases
SLICE = r"(?<=[^\W_])(?=[-_ .]*(slice|frame)[-_ ]?\d)"
AFTER_A_PATIENT = rf"(?<=\d)(?=[\W_]+[^\W_]|[a-z]+\d+$)|{SLICE}"  # where p01_s3 and p01s3 part


def _subfolders(case: Case, root: Path) -> tuple[str, ...]:
    return case.image.relative_to(root).parts[:-1] if case.image else ()


# The user's lists --------------------------------------------------------------------------------


def read_list(path: Path, cases: Sequence[Case]) -> list[str]:
    """The cases that a list names, one to a line, with or without folders and extension."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    names = {files.stem(mask): case.name for case in cases for mask in case.masks}
    names |= {case.name: case.name for case in cases}
    found = []
    for line in unicodedata.normalize("NFC", text).splitlines():
        if entry := line.strip().strip('"'):
            *folders, last = entry.replace("\\", "/").split("/")
            ends = [last, files.stem(Path(last))]
            tails = ("/".join([*folders[n:], e]) for n in range(len(folders) + 1) for e in ends)
            if not (name := next((names[tail] for tail in tails if tail in names), None)):
                raise InputError(f"{path} names {entry!r}, which is not among the images.")
            found.append(name)
    return found


def own_split(cases: Sequence[Case], root: Path) -> tuple[set[str], dict[str, str]]:
    """The splits that list files or subfolders fix, and the split of each case that they name."""
    sources: list[tuple[str, str, Sequence[str]]] = []
    for path in sorted(path for path in root.glob("[!.]*") if path.is_file()):
        for split in {SPLITS[w] for w in re.findall("[a-z]+", path.name.lower()) if w in SPLITS}:
            if (root / f"{split}.list").exists() and not path.samefile(root / f"{split}.list"):
                continue
            if path.suffix.lower() in (".list", ".lst", ".txt", ""):
                sources.append((path.name, split, read_list(path, cases)))
            elif split != "train" and path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".json"):
                raise InputError(
                    f"{path} may name held-out cases, but is not read. Write them into "
                    f"{split}.list, one to a line, or move the file away."
                )
    inside = defaultdict(list)
    for case in cases:
        for part in _subfolders(case, root):
            inside[part].append(case.name)
    for part, members in inside.items():
        if part.lower() in SPLITS and len(members) < len(cases):  # all in one is no split
            sources.append((f"{part}/", SPLITS[part.lower()], members))
    listed: dict[str, tuple[str, str]] = {}
    for source, split, names in sorted(sources, key=lambda one: one[1] == "test"):
        for name in names:
            if listed.setdefault(name, (split, source))[0] != split:
                raise InputError(f"'{name}' is in both {listed[name][1]} and {source}.")
    drawn = {case.name for case in cases if case.labelled}  # nnU-Net's imagesTs has no masks
    fixed = {split for source, split, names in sources if source[-1] != "/" or drawn & {*names}}
    return fixed, {name: one[0] for name, one in listed.items()}


def set_aside_by_us(cases: Sequence[Case], root: Path, splits: Splits) -> set[str]:
    """The cases of "val" and "test" that the user's own split did not keep from training."""
    fixed, listed = own_split(cases, root)
    return {
        case.name
        for split in ("val", "test")
        for case in splits[split]
        if listed.get(case.name) == "train" or not fixed & {"train", split}
    }


def without_drafts(
    cases: Sequence[Case], root: Path, counted: Iterable[str] = (), untagged: Sequence[str] = (),
    quiet: bool = False,
) -> list[Case]:  # fmt: skip
    """Hide each mask that is as a model drew it: by its tag, or format 1's "NAME CHECKSUM"."""
    lists = [
        path for path in root.glob("*") if re.fullmatch(r"accepted\.list(\.txt)?", path.name, re.I)
    ]
    accepted = {name for path in lists for name in read_list(path, cases)}.union(counted)
    drafts = {
        case.name: case.masks[0]
        for case in cases
        if case.labelled and case.name not in accepted
        if formats.is_draft(case.masks[0])
        or (untagged and f"{case.name} {files.checksum(*case.masks)}" in untagged)
    }
    if drafts and not quiet:
        note(
            f"{len(drafts)} mask(s), such as {min(drafts.values())}, are mere copies of drafts "
            f"and do not count. To accept one as it is, name it in {root / 'accepted.list'}."
        )
    return [case.hidden() if case.name in drafts else case for case in cases]


# Patients ----------------------------------------------------------------------------------------


def _patients(cases: Sequence[Case], root: Path) -> list[tuple[str, str]]:
    """Each case's name with every sign of its patient: a subfolder, or the start of its name."""
    signs, deep = [], any("/" in case.name for case in cases)
    folders = {
        case.name: [p for p in _subfolders(case, root) if p.lower() not in SPLITS] for case in cases
    }
    for depth in range(1, max(map(len, folders.values())) + 1):
        found = {name: "/".join(f[:depth]) for name, f in folders.items() if len(f) >= depth}
        kinds = set(found.values())
        # A few folders with plain names, such as benign and malignant, are not patients.
        numbered = all(re.search(r"\d", kind) for kind in kinds)
        lowest = all(len(f) <= depth for f in folders.values())
        if len(kinds) >= 5 or (len(kinds) > 1 and (numbered or (deep and lowest))):
            signs = list(found.items())
            break
    if deep and signs:  # equal names in two patients' folders say nothing
        return signs
    common = len(os.path.commonprefix([case.name for case in cases]))
    for name in folders:
        cuts = [m.start() for m in re.finditer(AFTER_A_PATIENT, name, re.I) if m.start() > common]
        cuts += [m.start() for m in re.finditer(SLICE, name, re.I)]
        signs.append((name, name[: min(cuts, default=len(name))].lower() + "*"))
    return signs


def groups(cases: Sequence[Case], root: Path, rule: str) -> list[list[Case]]:
    """The cases that must share a split, by --groups: one patient's, and equal files."""
    signs = _patients(cases, root) if rule == "auto" else []
    if rule not in ("auto", "none"):
        for case in cases:
            path = "/".join([*_subfolders(case, root)[1:], case.name.rpartition("/")[2]])
            try:
                match = re.search(rule, path)
            except re.error as error:
                raise InputError(f"--groups {rule} is no regular expression: {error}.") from None
            if not match:
                raise InputError(f"--groups {rule} finds no patient in '{path}'.")
            signs.append((case.name, match[1] if match.lastindex else match[0]))
    if rule != "none":
        sizes = {case: case.image.stat().st_size for case in cases if case.image}
        counts = Counter(sizes.values())
        signs += [(c.name, files.checksum(c.image)) for c, n in sizes.items() if counts[n] > 1]
    joined, first = DisjointSet(case.name for case in cases), dict[str, str]()
    for name, sign in signs:
        joined.merge(name, first.setdefault(sign, name))
    found = defaultdict(list)
    for case in cases:
        found[joined[case.name]].append(case)
    return list(found.values())


# The split ---------------------------------------------------------------------------------------


def labelled_enough(cases: Sequence[Case], root: Path) -> list[Case]:
    cases = without_drafts(cases, root)
    if (count := sum(case.labelled for case in cases)) < 3:
        raise InputError(
            f"{root} holds {count or 'no'} mask(s). Label five or more images first: the mask of "
            "images/x.jpg is masks/x.png."
        )
    return cases


def lots(cases: Sequence[Case], root: Path, seed: int, rule: str) -> tuple[list[Case], list[Case]]:
    """The cases that `split` will put in "val" and in "train" once they have masks, by lot.

    In "val", each stands for a group that has no mask yet.
    """
    fixed, listed = own_split(cases, root)
    val, train = [], []
    for group in sorted(groups(cases, root, rule), key=lambda group: group[0].lot(seed)):
        lot = group[0].lot(seed)
        drawn = "val" if lot < VAL else "train" if lot >= VAL + TEST else "test"
        named = {listed[case.name] for case in group if case.name in listed} or {drawn} - fixed
        val += group[:1] * (named == {"val"} and not any(case.labelled for case in group))
        train += group * (named == {"train"})
    return val, train


def split(cases: Sequence[Case], root: Path, seed: int, rule: str) -> Splits:
    """The user's own split first. Each other group's first name draws its lot."""
    fixed, listed = own_split(cases, root)
    cases = labelled_enough(cases, root)
    found = sorted(groups(cases, root, rule), key=lambda group: group[0].lot(seed))
    labelled = [group for group in found if any(case.labelled for case in group)]
    if len(found) < len(cases):
        large = max(found, key=len)
        example = f"such as '{large[0].name}' to '{large[-1].name}'"
        if len(labelled) < 3 and "val" not in fixed:
            raise InputError(
                f"The masks seem to come from {len(labelled)} patient(s), {example}, and 3 are "
                "needed to validate. If that is wrong, give --groups PATTERN or --groups none."
            )
        print(f"Groups:  {len(found)} patients or copies, each in one split, {example}")

    test = TEST if len(labelled) >= 10 else 0.0
    shares = {"val": VAL, "test": test, "train": 1 - VAL - test}
    shares = {split: share for split, share in shares.items() if split not in fixed}
    limits = np.cumsum(list(shares.values())) / (sum(shares.values()) or 1)
    only_listed = any(listed.get(case.name) == "train" and not case.labelled for case in cases)
    units: dict[str, list[list[Case]]] = {"train": [], "val": [], "test": []}
    for group in found:
        named = sorted({listed[case.name] for case in group if case.name in listed})
        if len(named) > 1:
            note(f"your own split puts the group of '{group[0].name}' in {' and '.join(named)}.")
        drawn = [s for s, limit in zip(shares, limits, strict=True) if group[0].lot(seed) < limit]
        if not any(case.labelled for case in group):
            drawn = [] if only_listed else ["train"]
        rest = named[0] if len(named) == 1 else drawn[0] if drawn and not named else None
        for split, chosen in units.items():
            if unit := [case for case in group if listed.get(case.name, rest) == split]:
                chosen.append(unit)

    def move(chosen: list[list[Case]], source: str, target: str) -> None:
        units[source] = [unit for unit in units[source] if unit not in chosen]
        units[target] += chosen

    # A handful of groups may all draw one split, and a few masks may all be blank.
    if not (train := [unit for unit in units["train"] if any(case.labelled for case in unit)]):
        move([] if fixed & {"train", "val"} else units["val"][1:], "val", "train")
    elif "val" not in fixed:
        if not units["val"]:  # 2 stay to train
            move(train[:-2][: max(2, round(VAL * len(train)))], "train", "val")
        if not any(marks_something(case) for unit in units["val"] for case in unit):
            drawn_on = [unit for unit in units["train"] if any(map(marks_something, unit))]
            move(drawn_on[:-1][: max(1, round(VAL * len(drawn_on)))], "train", "val")
        if first := next((u for u in units["val"] if any(map(marks_something, u))), None):
            units["val"].sort(key=lambda unit: unit is not first)  # DSAL may take only a few
        if "train" in fixed and any(listed.get(unit[0].name) for unit in units["val"]):
            note("there is no val.list, so the validation cases are taken from your training set.")
    splits = {
        split: [case for unit in chosen for case in unit if case.labelled or split == "train"]
        for split, chosen in units.items()
    }
    if unused := len(cases) - sum(map(len, splits.values())):
        note(f"{unused} case(s) are left out: in no list, or held out and without a mask.")
    for split in ("train", "val"):
        if not any(case.labelled for case in splits[split]):
            raise InputError(
                f"No case with a mask is left for '{split}'. Name one in {root / split}.list."
            )
    return splits
