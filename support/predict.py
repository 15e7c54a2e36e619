"""--predict: segment a file or a folder from model.pt alone, and score it if it has masks."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import Tensor

from support import files, folder, formats, identity, pairing, stored
from support.device import choose_device
from support.files import Case, InputError, note
from support.flags import Settings, flag
from support.scans import Encoding
from support.scoring import Row, average, print_table, score_file, segment


def predict(cfg: Settings) -> None:
    source, out = (Path(path or "").expanduser() for path in (cfg.predict, cfg.out))
    if not cfg.out or not (out / "model.pt").is_file():
        lost = " Its training command writes that again." * (out / "checkpoint.pt").exists()
        raise InputError(f"--predict needs --out RUN, a run folder that holds model.pt.{lost}")
    if source.is_dir():
        cases = pairing.cases_in(source, labelled=False)
    else:
        readable = source.is_file() and files.extension(source) in files.FORMATS
        cases = [Case(files.stem(source), source, (), False)] * readable
    paths = {case.name: case.image for case in cases if case.image}
    if not paths:
        raise InputError(f"No scans at {source}. These are read: {' '.join(files.FORMATS)}.")
    target = out / "predictions"
    if any(target.resolve() in path.resolve().parents for path in paths.values()):
        raise InputError(f"The masks go to {target}, so the scans must lie elsewhere.")
    device = choose_device(cfg.device)
    net, encoding = stored.load_model(out / "model.pt", device)
    encoding = _with_flags(encoding, cfg, out)
    grids = {name: formats.measure(path).arranged(encoding.axes) for name, path in paths.items()}
    windows = {name: encoding.windows(grid) for name, grid in grids.items()}
    odd = [name for name in paths if windows[name].size != encoding.size]
    if odd and not encoding.crop:
        note(
            f"{len(odd)} scan(s), such as {paths[odd[0]]}, cover another field than those in "
            "training, and are seen at their scale."
        )
    problems: list[InputError] = []  # a bad mask costs the scores, but no prediction
    labelled = {}
    with _collected(problems):
        found = folder.without_drafts(pairing.cases_in(source), source) if source.is_dir() else []
        labelled = {case.name: case for case in found if case.labelled}

    def read(name: str) -> tuple[str, Tensor]:
        image = encoding.read(paths[name], grids[name], windows[name].size)
        return name, windows[name].cut(encoding.tensor(image))

    def write(item: tuple[str, np.ndarray]) -> tuple[Path | None, list[Row]]:
        name, mask, rows = item[0], encoding.tidy(item[1]), []
        path = target / formats.mask_name(name, paths[name])
        written = encoding.legend.write(grids[name].turn_back(mask), paths[name], path)
        if name in labelled and not problems:
            with _collected(problems):
                formats.check_headers(labelled[name], encoding.axes is not None, tags=True)
                rows = score_file(mask, labelled[name], grids[name], encoding.legend, full=True)
        return None if written else path, rows

    voxels = max(math.prod(grid.shape) for grid in grids.values())
    scans = files.in_threads(read, paths, voxels)
    masks = segment(
        net, encoding, ((n, images.to(device), windows[n], grids[n].shape) for n, images in scans)
    )
    done = [*files.progress(files.in_threads(write, masks, voxels), "predicting", len(paths))]
    kept = [path for path, _ in done if path]
    print(f"Wrote {len(paths) - len(kept)} mask(s) to {target}")
    if problems:
        note(f"nothing is scored. {problems[0]}")
    elif rows := [row for _, rows in done for row in rows]:
        _report(rows, paths, stored.seen_by(out / "model.pt"), target / "cases.csv")
    if kept:
        raise InputError(
            f"{len(kept)} mask(s) that are there already, such as {kept[0]}, differ from the new "
            "ones and were left as they are. Move them away, and run this again."
        )


@contextmanager
def _collected(problems: list[InputError]) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        problems.append(error)


def _report(rows: list[Row], paths: dict[str, Path], seen: set[str] | None, path: Path) -> None:
    """The mean is over the images that the model never saw, with or without a mask."""
    if seen is None:
        return note("nothing is scored. This older model needs its config.json beside it for that.")
    names = dict.fromkeys(row["case"] for row in rows)
    trained = {name: files.checksum(paths[name]) in seen for name in names}
    files.write_csv(path, [row | {"trained_on": int(trained[row["case"]])} for row in rows])
    if left_out := [name for name in names if trained[name]]:
        shown = ", ".join(left_out[:20]) + ", ..." * (len(left_out) > 20)
        print(f"The model trained on {len(left_out)} case(s), which are left out: {shown}")
    if new := [row for row in rows if not trained[row["case"]]]:
        print_table({"new": average(new)})
    print(f"\nThat is {len(names) - len(left_out)} new case(s), by model.pt. Each case: {path}")


def _with_flags(encoding: Encoding, cfg: Settings, out: Path) -> Encoding:
    """A flag takes effect, or only repeats how the model was trained, or is refused."""
    trained = {"size": list(encoding.size)}
    if (out / "config.json").exists():
        trained |= stored.load_config(out)["settings"]
    settings = identity.settings_of(cfg)
    if "one_region" in cfg.given:
        encoding = replace(encoding, one_region=cfg.one_region)
    if "views" in cfg.given and not cfg.views:
        encoding = replace(encoding, views="none")
    if "blend" in cfg.given:
        encoding = replace(encoding, blend=cfg.blend)
    works = {
        "device",
        "one_region",
        "blend",
        *["views"] * (cfg.views == (encoding.views != "none")),
    }
    for key in sorted(cfg.given & settings.keys() - works):
        if settings[key] != trained.get(key):
            raise InputError(f"{flag(key)} is fixed by training, and cannot go with --predict.")
    return encoding
