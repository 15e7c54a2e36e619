"""The files of a run folder, in every released format."""

import io
import json
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import unet
from support import files
from support.device import place
from support.files import InputError
from support.masks import Legend
from support.scans import Encoding

# config.json, results.json, checkpoint.pt and model.pt each carry it. It also rises with a release
# that changes a method's code, since that renames the default folder: see identity._begun.
FORMAT = 5
# Format 1 did not record which settings a flag had given. Any might have been, but these, whose
# defaults have changed since.
MOVED = {
    "paper": "patch patches beta_0",
    "fast": "patch patches zoom jitter pretrain_steps steps round_steps norm k_weak weak_from "
    "bins crf size",
    "demo": "patch patches beta_0 batch pretrain_steps steps dropout zoom jitter filter_per_class "
    "pool_regions one_pair lambda_sup lambda_d lambda_s views one_region grey batch_norm flips "
    "rotate lr loss dice_per_image query_empty optimizer ema width initial size round_steps",
}


def save(content: dict[str, Any], path: Path) -> None:
    content, buffer = content | {"format": FORMAT}, io.BytesIO()
    if path.suffix == ".json":
        buffer.write(json.dumps(content, indent=1).encode())
    else:  # not straight to the disk: torch.save would turn a full one into a RuntimeError
        torch.save(content, buffer)
    with files.atomic(path) as partial:
        partial.write_bytes(buffer.getbuffer())


def load(path: Path) -> dict[str, Any]:
    with files.reading(path):
        if path.suffix == ".json":
            content = json.loads(path.read_bytes())
        else:
            content = torch.load(path, map_location="cpu", weights_only=True)
        if content.get("format") not in range(1, FORMAT + 1):
            raise InputError(
                f"{path} has format {content.get('format')}, but this version reads up to {FORMAT}."
            )
    return dict(content)


def load_config(out: Path) -> dict[str, Any]:
    config = load(out / "config.json")
    if config["format"] == 1:
        settings = config["settings"]
        config["given"] = sorted(settings.keys() - MOVED[settings["preset"]].split())
        settings["groups"] = "none"
        if config["script"] == "sadt":
            settings.setdefault("cross_batch", False)
    return config


def load_checkpoint(path: Path, settings: dict[str, Any]) -> dict[str, Any]:
    state = load(path)
    stage = state["stage"] or {}
    if state["format"] == 1 and not settings.get("strategy", "ensemble").startswith("ensemble"):
        for weights in filter(None, [state["weights"], stage.get("best"), *stage.get("parts", ())]):
            for name in [name for name in weights if name.startswith("registered.0.")]:
                weights[name.removeprefix("registered.0.")] = weights.pop(name)  # a committee of 1
    if settings.get("method") == "supervised" and len(stage.get("parts", ())) == 4:
        student, _, _, optimizer = stage["parts"]  # format 1 kept idle teachers and projectors
        del optimizer["param_groups"][0]["params"][-8:]
        weights = {n.removeprefix("unet."): x for n, x in student.items() if n.startswith("unet.")}
        stage["parts"] = [weights, optimizer]
    return state


def encoding_of(stored: dict[str, Any]) -> Encoding:
    stored = stored | {"legend": Legend(**stored["legend"])}
    return Encoding(**stored)


def weights_of(net: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.to("cpu", copy=True) for name, tensor in net.state_dict().items()}


def save_model(net: nn.Module, encoding: Encoding, path: Path, seen: Iterable[str] = ()) -> None:
    """`seen`: the checksums of the images that it was trained on."""
    network = {"network": type(net).__name__, "arguments": net.arguments, "seen": sorted(seen)}
    save(network | {"weights": weights_of(net), "encoding": asdict(encoding)}, path)


def load_model(path: Path, device: torch.device | str) -> tuple[nn.Module, Encoding]:
    stored = load(path)
    kinds = {kind.__name__: kind for kind in (unet.UNet, unet.DSUNet, unet.Committee)}
    with files.reading(path):
        net = kinds[stored["network"]](**stored["arguments"])
        net.load_state_dict(stored["weights"])
    return place(net, torch.device(device), bfloat16=False).eval(), encoding_of(stored["encoding"])


def seen_by(path: Path) -> set[str] | None:
    """What a model was trained on. Before format 3 only its run folder knew, if that is there."""
    if (seen := load(path).get("seen")) is not None:
        return set(seen)
    if not path.with_name("config.json").exists():
        return None
    cases = load_config(path.parent)["cases"]
    trained = (cases[split] for split in cases.keys() - {"val", "test"})
    return {sums.partition(" ")[0] or name for one in trained for name, sums in one.items()}
