"""Where a network starts, if not from chance: ImageNet's encoder, or the model of --init."""

import itertools
import re
from pathlib import Path
from typing import Any

from torch import Tensor, nn

import unet
from support import stored
from support.files import InputError, note
from support.flags import flag

PUBLISHED = "timm/convnext_atto.d2_in1k"
DESIGN = ("width", "fold", "encoder", "batch_norm")  # the settings that shape a network


def imagenet() -> dict[str, Tensor]:
    """The published weights under unet.ConvNeXt's names. They are downloaded once."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    try:
        published = load_file(hf_hub_download(PUBLISHED, "model.safetensors"))
    except Exception as error:  # each layer of the client has its own
        raise InputError(
            f"Cannot fetch the pretrained encoder, {PUBLISHED} (15 MB), from huggingface.co "
            f"({type(error).__name__}). Connect once, or add --encoder scratch."
        ) from error
    weights = {}
    for name, tensor in published.items():
        name = re.sub(r"stages\.(\d)\.(\w+)", r"\2.\1", name.replace("stem", "downsample.0"))
        if not name.startswith("head"):  # its 1 x 1 convolutions are our linear layers
            weights[name.replace("mlp.", "")] = tensor.squeeze() if "mlp" in name else tensor
    return weights


def model_at(path: str) -> Path:
    """--init names a model, or its run folder."""
    found = Path(path).expanduser()
    found = found / "model.pt" if found.is_dir() else found
    if not found.is_file():
        raise InputError(f"--init needs a stored model, and there is none at {found}.")
    return found


class Start:
    """It is read before the data, so that a run that cannot start leaves nothing behind."""

    def __init__(self, cfg: Any) -> None:
        self.init, self.seen = cfg.init, set[str]()  # what that model was trained on
        if not cfg.init:
            self.weights = [imagenet()] if cfg.encoder == "imagenet" else []
            return
        net, _ = stored.load_model(path := model_at(cfg.init), "cpu")
        self.weights = [member.state_dict() for member in _members(net)]
        if (seen := stored.seen_by(path)) is None:
            note(
                f"{path} does not say what it was trained on. If on these scans, scores flatter it."
            )
        self.seen = seen or set()
        design = {"batch_norm": True} | _members(net)[0].arguments
        for key in sorted({*DESIGN} & vars(cfg).keys()):
            if key in cfg.given and getattr(cfg, key) != design[key]:
                raise InputError(f"{path} has {flag(key)} {design[key]}. Leave that flag out.")
            setattr(cfg, key, design[key])

    def apply(self, net: nn.Module) -> None:
        """Every weight that has its name and shape is taken. So other classes get a new head."""
        if not self.init:
            for part in net.modules():
                if isinstance(part, unet.ConvNeXt):
                    part.load_state_dict(self.weights[0])
            return
        for member, weights in zip(_members(net), itertools.cycle(self.weights)):
            own = member.state_dict()
            fits = {n: x for n, x in weights.items() if n in own and own[n].shape == x.shape}
            member.load_state_dict(fits, strict=False)
        print(f"Start:   {self.init} gives {len(fits)} of the network's {len(own)} tensors")


def _members(net: Any) -> list[Any]:
    return net.members if isinstance(net, unet.Committee) else [net]
