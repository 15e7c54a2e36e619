"""The networks: SADT's U-Net and DSAL's deeply supervised U-Net, on one shared trunk.

Shapes: B images, C classes, H x W pixels. Every network takes float images and returns float32
logits, whatever precision it works in.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from support.compiling import fusable

PRETRAINED_RATE = 0.1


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


class ChannelNorm(nn.LayerNorm):
    """LayerNorm over each pixel's channels."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class ConvNeXtBlock(nn.Module):
    """x + gamma MLP(LayerNorm(a 7 x 7 convolution of each channel alone))."""

    def __init__(self, w: int) -> None:
        super().__init__()
        # It stays as published: on a CPU, its gradient would take as long as all the rest.
        self.conv_dw = nn.Conv2d(w, w, 7, padding=3, groups=w).requires_grad_(False)
        self.norm = nn.LayerNorm(w, eps=1e-6)
        self.fc1, self.fc2 = nn.Linear(w, 4 * w), nn.Linear(4 * w, w)
        self.gamma = nn.Parameter(torch.ones(w))

    def forward(self, x: Tensor) -> Tensor:
        y = self.fc2(F.gelu(self.fc1(self.norm(self.conv_dw(x).movedim(1, -1)))))
        return x + (y * self.gamma.to(y.dtype)).movedim(-1, 1)


class ConvNeXt(nn.Module):
    """ConvNeXt-Atto (Liu et al., 2022; Wightman): 3.4M weights, which support/weights.py loads."""

    WIDTHS, DEPTHS = (40, 80, 160, 320), (2, 2, 6, 2)

    def __init__(self, stride: int = 4) -> None:
        super().__init__()
        stem = nn.Conv2d(3, self.WIDTHS[0], 4, stride, padding=(4 - stride) // 2)
        self.downsample = nn.ModuleList([nn.Sequential(stem, ChannelNorm(self.WIDTHS[0], 1e-6))])
        for inputs, w in itertools.pairwise(self.WIDTHS):
            self.downsample.append(
                nn.Sequential(ChannelNorm(inputs, 1e-6), nn.Conv2d(inputs, w, 2, stride=2))
            )
        self.blocks = nn.ModuleList(
            nn.Sequential(*(ConvNeXtBlock(w) for _ in range(depth)))
            for w, depth in zip(self.WIDTHS, self.DEPTHS, strict=True)
        )

    def forward(self, x: Tensor) -> list[Tensor]:
        """Each stage's map, of grey or colour images that run from 0 to 1."""
        maps = [((x - 0.45) / 0.225).expand(-1, 3, -1, -1)]  # ImageNet's mean and spread
        for downsample, blocks in zip(self.downsample, self.blocks, strict=True):
            x = maps[-1]
            if x.shape[2] % 2 or x.shape[3] % 2:
                x = F.pad(x, (0, x.shape[3] % 2, 0, x.shape[2] % 2), mode="replicate")
            maps.append(blocks(downsample(x)))
        return maps[1:]


def parameter_groups(net: nn.Module) -> list[dict[str, Any]]:
    """For an optimizer: the new weights, and then any that are pretrained."""
    new, pretrained = (
        [weight for name, weight in net.named_parameters() if ("convnext" in name) == kind]
        for kind in (False, True)
    )
    return [{"params": group} for group in (new, pretrained) if group]


def set_rate(optimizer: torch.optim.Optimizer, lr: float) -> None:
    """Pretrained weights learn more slowly, or they would forget."""
    for group, share in zip(optimizer.param_groups, (1, PRETRAINED_RATE), strict=False):
        group["lr"] = lr * share


class Trunk(nn.Module):
    """Five levels down and four up. The width doubles as the resolution halves."""

    # support.device.place sets these two to what is fastest on the device.
    use_bfloat16 = False
    layout = torch.contiguous_format

    def __init__(
        self, channels: int, width: int, dropouts: Sequence[float], batch_norm: bool, light: bool,
        fold: bool, encoder: str,
    ) -> None:  # fmt: skip
        """`light` is DSAL's variant: plain ReLU, and nearest upsampling with no 1 x 1 layer.

        With `fold` (ours) it works at half the size, for a quarter of the arithmetic: each 2 x 2
        pixels enter as four channels. With the `imagenet` encoder (ours), a ConvNeXt takes the
        place of every level on the way down but the first.
        """
        super().__init__()
        self.side, slope = 2 if fold else 1, 0.0 if light else 0.01
        self.convnext = ConvNeXt(2 * self.side) if encoder == "imagenet" else None
        widths = [width * 2**level for level in range(5)]
        skips = [width, *ConvNeXt.WIDTHS] if self.convnext else widths
        inputs = [channels * self.side**2, *widths]
        self.down = nn.ModuleList(
            block(inputs[n], widths[n], dropouts[n], batch_norm, slope)
            for n in range(1 if self.convnext else 5)
        )
        self.enlarge, self.up, below = nn.ModuleList(), nn.ModuleList(), skips[-1]
        for w, skip in zip(widths[-2::-1], skips[-2::-1], strict=True):
            if light:
                self.enlarge.append(Upsample(scale_factor=2))
            else:
                smooth = Upsample(scale_factor=2, mode="bilinear", align_corners=True)
                self.enlarge.append(nn.Sequential(nn.Conv2d(below, w, 1), smooth))
            self.up.append(block(skip + (below if light else w), w, 0.0, batch_norm, slope))
            below = w

    def encode(self, image: Tensor) -> list[Tensor]:
        """The five maps on the way down."""
        image = image.to(torch.bfloat16 if self.use_bfloat16 else torch.float32)
        # With one channel both layouts look alike to `to`, which would then skip the change.
        x = F.pixel_unshuffle(image, self.side).clone(memory_format=self.layout)
        with self.precision(x):
            skips = []
            for level, down in enumerate(self.down):
                x = down(F.max_pool2d(x, 2, ceil_mode=True) if level else x)
                skips.append(x)
            for x in self.convnext(image) if self.convnext else ():  # these differ widely in scale
                skips.append(F.layer_norm(x.movedim(1, -1), x.shape[1:2]).movedim(-1, 1))
        return skips

    def forward(self, image: Tensor) -> list[Tensor]:
        """The decoder's maps at a quarter, a half and the whole of the size that it works at."""
        skips = self.encode(image)
        maps = [skips.pop()]
        with self.precision(image):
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
            logits = head(features)
        return (F.pixel_shuffle(logits, 2) if self.side == 2 else logits).contiguous().float()


class UNet(nn.Module):
    """The U-Net of SADT and BCP: 1.8M parameters at width 16.

    Folded, each 2 x 2 pixels leave as four sets of logits, so the mask keeps its resolution.
    """

    def __init__(
        self, channels: int, classes: int, width: int = 16, dropout: bool = True,
        fold: bool = False, encoder: str = "scratch",
    ) -> None:  # fmt: skip
        super().__init__()
        self.arguments: dict[str, Any] = dict(channels=channels, classes=classes, width=width)
        self.arguments |= dict(fold=fold, encoder=encoder)
        dropouts = [rate * dropout for rate in (0.05, 0.1, 0.2, 0.3, 0.5)]
        self.trunk = Trunk(channels, width, dropouts, True, False, fold, encoder)
        self.head = nn.Conv2d(width, classes * self.trunk.side**2, 3, padding=1)

    @fusable
    def features(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Logits (B, C, H, W), and the decoder's deep (4 width) and shallow (width) maps.

        A map is (B, H, W, channels), as it lies in memory, so that a slice's gradient does too.
        """
        deep, _, shallow = self.trunk(x)
        return self.trunk.logits(self.head, shallow), deep.movedim(1, 3), shallow.movedim(1, 3)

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
        fold: bool = False,
        encoder: str = "scratch",
    ) -> None:
        super().__init__()
        self.arguments: dict[str, Any] = dict(channels=channels, classes=classes, width=width)
        self.arguments |= dict(batch_norm=batch_norm, smooth=smooth, fold=fold, encoder=encoder)
        self.mode = "bilinear" if smooth else "nearest"
        self.trunk = Trunk(channels, width, (0, 0, 0, 0, 0.5), batch_norm, True, fold, encoder)
        outputs = classes * self.trunk.side**2
        self.classifiers = nn.ModuleList(nn.Conv2d(k * width, outputs, 1) for k in (4, 2, 1))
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
