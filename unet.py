"""The networks: SADT's U-Net and DSAL's deeply supervised U-Net, on one shared trunk.

Shapes: B images, C classes, H x W pixels. Every network takes float images and returns float32
logits, whatever precision it works in.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from support.compiling import fusable


class Dropout(nn.Dropout):
    """nn.Dropout with cheaper random numbers on a CPU, where PyTorch's take a sixth of a step."""

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p > 0 and x.is_cpu) or torch.compiler.is_compiling():
            return super().forward(x)
        # One 64-bit draw serves four elements. The seed is PyTorch's, so torch.manual_seed rules.
        words = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(x.numel() // 4 + 1)
        kept = words.view(np.uint16)[: x.numel()] >= round(self.p * 2**16)
        b, c, h, w = x.shape
        mask = torch.from_numpy(kept.view(np.uint8)).view(b, h, w, c).permute(0, 3, 1, 2)
        return x * mask.to(x.dtype).div_(1 - self.p)


@contextmanager
def dropout_on(net: nn.Module) -> Iterator[None]:
    """Within the block, a network in eval mode drops out. Its BatchNorm stays as it is."""
    layers = [layer.train() for layer in net.modules() if isinstance(layer, Dropout)]
    yield
    for layer in layers:
        layer.eval()


class Upsample(nn.Upsample):
    """nn.Upsample in its input's type. CUDA's autocast would double the largest maps to float32."""

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast("cuda", enabled=False):
            return bilinear(x) if x.is_cuda and self.mode == "bilinear" else super().forward(x)


def bilinear(x: Tensor) -> Tensor:
    """Twice the size, corners aligned, as a matrix product along each side.

    On a GPU, the backward pass of PyTorch's own adds every element atomically, four times.
    """

    def weights(n: int) -> Tensor:  # (2 n, n): how much of each old pixel a new one takes
        old, new = (
            torch.arange(n, device=x.device),
            torch.linspace(0, n - 1, 2 * n, device=x.device),
        )
        return (1 - (new[:, None] - old).abs()).clamp(min=0).to(x.dtype)

    b, c, h, w = x.shape
    wider = weights(w).expand(b * h, -1, -1).bmm(x.permute(0, 2, 3, 1).reshape(b * h, w, c))
    larger = weights(h).expand(b, -1, -1).bmm(wider.view(b, h, 2 * w * c))
    return larger.view(b, 2 * h, 2 * w, c).permute(0, 3, 1, 2)


def block(inputs: int, outputs: int, dropout: float, batch_norm: bool, slope: float) -> nn.Module:
    """Twice: a 3 x 3 convolution, BatchNorm and a (leaky) ReLU. Dropout sits between the two."""

    def layer(channels: int) -> list[nn.Module]:
        return [
            # BatchNorm subtracts the mean, so a bias before it would do nothing.
            nn.Conv2d(channels, outputs, 3, padding=1, bias=not batch_norm),
            nn.BatchNorm2d(outputs) if batch_norm else nn.Identity(),
            nn.LeakyReLU(slope, inplace=True),
        ]

    return nn.Sequential(*layer(inputs), Dropout(dropout), *layer(outputs))


class Trunk(nn.Module):
    """Five levels down and four up. The width doubles as the resolution halves."""

    # support.device.place sets these two to what is fastest on the device.
    use_bfloat16 = False
    layout = torch.contiguous_format

    def __init__(
        self, channels: int, width: int, dropouts: Sequence[float], batch_norm: bool, light: bool
    ) -> None:
        """`light` is DSAL's variant: plain ReLU, and nearest upsampling with no 1 x 1 layer."""
        super().__init__()
        widths = [width * 2**level for level in range(5)]
        slope = 0.0 if light else 0.01
        self.down = nn.ModuleList(
            block(inputs, outputs, dropout, batch_norm, slope)
            for inputs, outputs, dropout in zip([channels, *widths], widths, dropouts, strict=False)
        )
        self.enlarge, self.up = nn.ModuleList(), nn.ModuleList()
        for w in reversed(widths[:-1]):
            if light:
                self.enlarge.append(Upsample(scale_factor=2))
            else:
                smooth = Upsample(scale_factor=2, mode="bilinear", align_corners=True)
                self.enlarge.append(nn.Sequential(nn.Conv2d(2 * w, w, 1), smooth))
            self.up.append(block(3 * w if light else 2 * w, w, 0.0, batch_norm, slope))

    def forward(self, x: Tensor) -> list[Tensor]:
        """The decoder's maps at a quarter, a half and the whole of the input's size."""
        # With one channel both layouts look alike to `to`, which would then skip the change.
        x = x.to(torch.bfloat16 if self.use_bfloat16 else torch.float32)
        x = x.clone(memory_format=self.layout)
        with self.precision(x):
            skips = []
            for level, down in enumerate(self.down):
                x = down(F.max_pool2d(x, 2, ceil_mode=True) if level else x)
                skips.append(x)
            maps = [skips.pop()]
            for enlarge, up in zip(self.enlarge, self.up, strict=True):
                skip, larger = skips.pop(), enlarge(maps[-1])
                if larger.shape[2:] != skip.shape[2:]:  # an odd side was rounded up on the way down
                    larger = larger[:, :, : skip.shape[2], : skip.shape[3]]
                maps.append(up(torch.cat([skip, larger], dim=1)))
        return maps[-3:]

    def precision(self, x: Tensor) -> AbstractContextManager[object]:
        return torch.autocast(x.device.type, torch.bfloat16) if self.use_bfloat16 else nullcontext()

    def logits(self, head: nn.Module, features: Tensor) -> Tensor:
        """A head's output in float32, with one plane for each class: softmax is faster so."""
        with self.precision(features):
            return head(features).contiguous().float()


class UNet(nn.Module):
    """The U-Net of SADT and BCP: 1.8M parameters at width 16.

    With `fold` (ours) it works at half the size, for a quarter of the arithmetic. Each 2 x 2 pixels
    enter as four channels and leave as four sets of logits, so the mask keeps its resolution.
    """

    def __init__(
        self, channels: int, classes: int, width: int = 16, dropout: bool = True, fold: bool = False
    ) -> None:
        super().__init__()
        self.arguments = dict(channels=channels, classes=classes, width=width, fold=fold)
        self.side = 2 if fold else 1
        dropouts = [rate * dropout for rate in (0.05, 0.1, 0.2, 0.3, 0.5)]
        self.trunk = Trunk(channels * self.side**2, width, dropouts, batch_norm=True, light=False)
        self.head = nn.Conv2d(width, classes * self.side**2, 3, padding=1)

    @fusable
    def features(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Logits (B, C, H, W), and the decoder's deep (4 width) and shallow (width) maps."""
        deep, _, shallow = self.trunk(F.pixel_unshuffle(x, self.side))
        return F.pixel_shuffle(self.trunk.logits(self.head, shallow), self.side), deep, shallow

    def forward(self, x: Tensor) -> Tensor:
        return self.features(x)[0]


class DSUNet(nn.Module):
    """DSAL's DS U-Net: a light U-Net with a classifier on each of its last three decoder maps."""

    def __init__(
        self,
        channels: int,
        classes: int,
        width: int = 32,
        batch_norm: bool = False,
        smooth: bool = False,  # enlarge the lower two heads bilinearly, not in blocks
    ) -> None:
        super().__init__()
        self.arguments = dict(
            channels=channels, classes=classes, width=width, batch_norm=batch_norm, smooth=smooth
        )
        self.mode = "bilinear" if smooth else "nearest"
        self.trunk = Trunk(channels, width, (0, 0, 0, 0, 0.5), batch_norm, light=True)
        self.classifiers = nn.ModuleList(nn.Conv2d(k * width, classes, 1) for k in (4, 2, 1))
        for layer in self.trunk.modules():
            if isinstance(layer, nn.Conv2d) and layer.bias is not None:
                # Without BatchNorm, only He's initialisation carries a signal through 18 layers.
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
                nn.init.zeros_(layer.bias)

    @fusable
    def heads(self, x: Tensor) -> list[Tensor]:
        """Logits of the lower, middle and final classifiers, each (B, C, H, W)."""
        lower, middle, final = map(self.trunk.logits, self.classifiers, self.trunk(x))
        # A 1 x 1 classifier commutes with upsampling, so enlarge C maps, not 4 x width.
        size = final.shape[2:]
        lower, middle = (F.interpolate(logits, size, mode=self.mode) for logits in (lower, middle))
        return [lower, middle, final]

    def forward(self, x: Tensor) -> Tensor:
        return self.trunk.logits(self.classifiers[-1], self.trunk(x)[-1])


class Committee(nn.Module):
    """DS U-Nets that predict together, for DSAL's ensemble baselines."""

    def __init__(self, size: int, **member: Any) -> None:
        """`member`: the arguments of each DSUNet."""
        super().__init__()
        self.arguments = dict(size=size, **member)
        self.members = [DSUNet(**member) for _ in range(size)]
        self.registered = nn.ModuleList(self.members)

    def forward(self, x: Tensor) -> Tensor:
        """Logits whose softmax is the mean of the members' probabilities."""
        if len(self.members) == 1:
            return self.members[0](x)
        return torch.stack([net(x).log_softmax(dim=1) for net in self.members]).logsumexp(dim=0)
