"""What makes a run what it is: which folder a command belongs to, and which cases it has there."""

import copy
import hashlib
import io
import json
import re
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import data
from support import files, folder, stored, weights
from support.files import Case, InputError, Splits, note
from support.flags import Settings, flag

PLACES = ("root", "download", "out", "predict")  # settings that are no part of a run
FREE = ("rounds", "k_strong")  # and those that a campaign may change on its way
Config = dict[str, Any]  # the content of config.json
Divide = Callable[[Any, list[Case]], Splits]


def is_campaign(cfg: Settings) -> bool:
    """Whether a person adds masks between calls. The first call's splits then stay fixed."""
    return vars(cfg).get("oracle") == "human"


def settings_of(cfg: Settings) -> dict[str, Any]:
    settings = {key: value for key, value in asdict(cfg).items() if key not in PLACES}
    source = cfg.data if cfg.data in data.NAMED else "folder"
    return dict(json.loads(json.dumps(settings)), data=source)


def locate(
    script: Path, cfg: Settings, cases: list[Case], divide: Divide
) -> tuple[Path, Config, Splits]:
    """The run's folder, config and splits. If it exists, `cfg` takes on the settings it stored."""
    root = data.root_of(cfg).resolve()
    code = files.checksum(
        script, *(Path(data.__file__).with_stem(n) for n in ("data", "metrics", "unet"))
    )
    source = cfg.data if cfg.data in data.NAMED else re.sub(r"\W", "_", root.name)
    words = [script.stem, vars(cfg).get("method") or vars(cfg).get("strategy"), source, cfg.preset]
    label = "-".join(dict.fromkeys(map(str, words)))
    out = Path(cfg.out).expanduser() if cfg.out else _begun(label, script.stem, cfg, cases, divide)
    if out and (out / "config.json").exists():
        old = stored.load_config(out)
        splits = _reopen(out, old, script.stem, cfg, cases, divide)
        if old.get("code") != code:
            note(f"the code has changed since the run in {out} began.")
        return out, old, splits
    splits = divide(cfg, cases)
    config: Config = {"script": script.stem, "code": code, "settings": settings_of(cfg)}
    config["cases"] = _checksums(splits, cfg)
    if cfg.init:
        config["init"] = files.checksum(weights.model_at(cfg.init))
    if is_campaign(cfg):
        left_out = {case.name for case in cases}.difference(*config["cases"].values())
        config |= {"folder": str(root), "left_out": sorted(left_out)}
        # Validation grows from cases that are drawn now, before any model has an opinion of them.
        drawn = folder.lots(cases, data.root_of(cfg), cfg.split_seed, cfg.groups)[0]
        pool = {case.name for case in splits["pool"]}
        config["reserve"] = [c.name for c in drawn if c.name in pool][: min(60, len(pool) // 7)]
    digest = hashlib.sha256(json.dumps(config).encode()).hexdigest()[:8]
    out = outside(cfg, out or f"runs/{label}-{digest}")
    at_risk = [
        path for path in out.glob("[!.]*") if path.suffix in (".pt", ".csv", ".json", ".png")
    ]
    if at_risk and not (out / "config.json").exists():
        raise InputError(f"{out} holds other files. Give a new or empty folder as --out.")
    return out, config | {"given": sorted(cfg.given - {*PLACES})}, splits


def outside(cfg: Settings, out: Path | str) -> Path:
    root, out = data.root_of(cfg).resolve(), Path(out).expanduser()
    if cfg.data not in data.NAMED and out.resolve().is_relative_to(root):
        raise InputError(f"Nothing is written into {root}. Give an --out outside it.")
    return out


def _begun(
    label: str, script: str, cfg: Settings, cases: list[Case], divide: Divide
) -> Path | None:
    """This command's campaign, or its stopped run of an old format: no new hash leads there."""
    for out in sorted(path.parent for path in Path("runs").glob(f"{label}-*/config.json")):
        with suppress(InputError):  # a damaged neighbour is not ours
            old = stored.load_config(out)
            if differences(old, cfg, script):
                continue
            if is_campaign(cfg):
                home = Path(old.get("folder", out / "unknown"))
                if home.exists() and home.samefile(data.root_of(cfg)):
                    return out
                if not home.exists() and not _changes(old, _stored_split(old, cases, cfg), cfg):
                    return out
            elif old["format"] < stored.FORMAT and not (out / "results.json").exists():
                _adopt(old, then := copy.copy(cfg))
                with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
                    if not _changes(old, divide(then, cases), cfg):
                        return out
    return None


def _reopen(
    out: Path, old: Config, script: str, cfg: Settings, cases: list[Case], divide: Divide
) -> Splits:
    if not (changes := differences(old, cfg, script)):
        _adopt(old, cfg)
        for key in sorted(old["settings"].keys() - vars(cfg).keys()):
            note(f"this run was made with {flag(key)} {old['settings'][key]}, which is now gone.")
        # Today's rules might split an older run's cases in another way.
        frozen = is_campaign(cfg) or old["format"] < stored.FORMAT
        splits = _stored_split(old, cases, cfg) if frozen else divide(cfg, cases)
        if not (changes := _changes(old, splits, cfg)):
            return splits
    raise InputError(f"{out} holds another run: {'; '.join(changes)}. Give a new --out.")


def _settings_in(old: Config, cfg: Settings) -> dict[str, Any]:
    """A stored run's. One that did not exist then is off, as it is in `paper`."""
    return settings_of(type(cfg)()) | dict(old["settings"])


def differences(old: Config, cfg: Settings, script: str) -> list[str]:
    """How this command's flags differ from a stored run's. A changed default is no difference."""
    if old["script"] != script:
        return [f"it was made by {old['script']}"]
    flags = {*cfg.given, *old["given"], "data"} - {*FREE * is_campaign(cfg)}
    then = _settings_in(old, cfg)
    return [
        f"{flag(key)} was {then[key]} and is now {value}"
        for key, value in settings_of(cfg).items()
        if key in flags and then[key] != value
    ]


def _adopt(old: Config, cfg: Settings) -> None:
    kept = {"data", *cfg.given.intersection(FREE)}
    for key, value in _settings_in(old, cfg).items():
        if key in vars(cfg).keys() - kept:
            setattr(cfg, key, tuple(value) if value and key in ("size", "crop") else value)
    cfg.unsettled = frozenset()


def _checksums(splits: Splits, cfg: Settings) -> dict[str, dict[str, str]]:
    """Those of each case's image and masks. A campaign's masks may be corrected."""

    def both(case: Case) -> tuple[str, str]:
        masks = "" if is_campaign(cfg) else files.checksum(*case.masks)
        return case.name, f"{files.checksum(case.image)} {masks}"

    return {
        split: dict(files.progress(files.in_threads(both, cases), "checking", len(cases)))
        for split, cases in splits.items()
    }


def _changes(old: Config, splits: Splits, cfg: Settings) -> list[str]:
    before, now = (
        {name: (split, sums) for split in splits for name, sums in cases[split].items()}
        for cases in (old["cases"], _checksums(splits, cfg))
    )
    moved = [name for name in sorted(before | now) if before.get(name) != now.get(name)]
    return moved and [f"{len(moved)} case(s) were added, removed or changed, such as '{moved[0]}'"]


def _stored_split(old: Config, cases: list[Case], cfg: Settings) -> Splits:
    """A run's own split, of the cases that are still there. A campaign's pool is left to fill."""
    found = {case.name: case for case in cases}
    splits = {s: [found[n] for n in names if n in found] for s, names in old["cases"].items()}
    if "unlabelled" in splits:
        splits["unlabelled"] = [case.hidden() for case in splits["unlabelled"]]
    return {s: members for s, members in splits.items() if not (is_campaign(cfg) and s == "pool")}


def with_pool(
    frozen: Splits, cases: list[Case], cfg: Settings, old: Config, once: dict[str, Any]
) -> Splits:
    """A campaign's pool: all but its first masks and whatever belongs with a held-out case."""
    frozen = {split: members for split, members in frozen.items() if split != "pool"}
    root, first = data.root_of(cfg), {c.name: s for s, members in frozen.items() for c in members}
    if gone := [c.name for members in frozen.values() for c in members if not c.labelled]:
        raise InputError(f"The mask of '{gone[0]}' is gone. Put it back.")
    answers = [name for key, names in once.items() if key.startswith("answers") for name in names]
    reserve, (fixed, listed) = set(old.get("reserve", ())), folder.own_split(cases, root)
    used = {name: "val" if name in reserve else "labelled" for name in answers} | first
    for name, split in used.items():
        if listed.get(name, split) not in (split, "train"):
            raise InputError(
                f"'{name}' is listed for {listed[name]}, but this campaign has it as {split}. "
                "Take it off the list, or give a new --out."
            )
    held = {name for name, split in (listed | first).items() if split in ("val", "test")}
    if "train" in fixed:  # what the lists left out at first stays out, until it is listed
        known = {*old["cases"]["pool"], *used, *listed}
        held |= set(old.get("left_out", (case.name for case in cases))) - known
    for group in folder.groups(cases, root, cfg.groups):
        if any(case.name in held or case.name in reserve for case in group):
            others = {case.name for case in group if listed.get(case.name) != "train"}
            held |= others.difference(answers, reserve)
    if idle := {case.name for case in cases if case.labelled} & held - first.keys():
        note(f"{len(idle)} mask(s), such as that of '{min(idle)}', are held out, and not used.")
    untagged = [
        draft for key, drafts in once.items() if key.startswith("queue") for draft in drafts
    ]
    cases = folder.without_drafts(cases, root, used, untagged)
    return frozen | {"pool": [c for c in cases if c.name not in held and c.name not in first]}
