"""--predict: segment a file or a folder, from model.pt alone."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from support import files, formats, identity, pairing, stored
from support.device import choose_device
from support.files import Case, InputError, note
from support.flags import Settings, flag
from support.scans import Encoding
from support.scoring import segment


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
    folder = out / "predictions"
    if any(folder.resolve() in path.resolve().parents for path in paths.values()):
        raise InputError(f"The masks go to {folder}, so the scans must lie elsewhere.")
    device = choose_device(cfg.device)
    net, encoding = stored.load_model(out / "model.pt", device)
    encoding = _with_flags(encoding, cfg, out)
    grids = {name: formats.measure(path).arranged(encoding.axes) for name, path in paths.items()}
    sizes = {name: encoding.size_for(grid) for name, grid in grids.items()}
    if odd := [name for name, size in sizes.items() if size != encoding.size]:
        note(
            f"{len(odd)} scan(s), such as {paths[odd[0]]}, cover another field than those in "
            "training, and are seen at their scale."
        )

    def read(name: str) -> tuple[str, Tensor]:
        return name, encoding.tensor(encoding.read(paths[name], grids[name], sizes[name]))

    def padded(x: Tensor) -> Tensor:
        """A network has only seen organs well inside an image of its size."""
        sides = x.shape[2:]
        h, w = (max(own, n + -n % 16) - n for own, n in zip(encoding.size, sides, strict=True))
        logits = net(F.pad(x, (w // 2, w - w // 2, h // 2, h - h // 2)) if h or w else x)
        return logits.narrow(2, h // 2, sides[0]).narrow(3, w // 2, sides[1])

    def write(item: tuple[str, np.ndarray]) -> Path | None:
        name, mask = item
        path = folder / formats.mask_name(name, paths[name])
        written = encoding.legend.write(
            grids[name].turn_back(encoding.tidy(mask)), paths[name], path
        )
        return None if written else path

    voxels = max(math.prod(grid.shape) for grid in grids.values())
    scans = files.in_threads(read, paths, voxels)
    masks = segment(
        padded, encoding, ((n, images.to(device), grids[n].shape) for n, images in scans)
    )
    done = files.progress(files.in_threads(write, masks, voxels), "predicting", len(paths))
    kept = [path for path in done if path]
    print(f"Wrote {len(paths) - len(kept)} mask(s) to {folder}")
    if kept:
        raise InputError(
            f"{len(kept)} mask(s) that are there already, such as {kept[0]}, differ from the new "
            "ones and were left as they are. Move them away, and run this again."
        )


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
    works = {"device", "one_region", *["views"] * (cfg.views == (encoding.views != "none"))}
    for key in sorted(cfg.given & settings.keys() - works):
        if settings[key] != trained.get(key):
            raise InputError(f"{flag(key)} is fixed by training, and cannot go with --predict.")
    return encoding
