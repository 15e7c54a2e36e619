"""The optimizer of the short recipes."""

import torch
from torch import nn

import unet


class Muon(torch.optim.AdamW):
    """Muon (Jordan et al., 2024) for a network's inner convolutions, and AdamW for the rest.

    Muon steps along the momentum with all its singular values set to about 1, so weak directions
    are learnt as fast as strong ones. PyTorch's own takes no convolutions, and always works in
    bfloat16, which many CPUs only emulate.
    """

    RATE = 6.5  # Muon's learning rate, over AdamW's

    def __init__(self, net: nn.Module, weight_decay: float) -> None:
        super().__init__(unet.parameter_groups(net), weight_decay=weight_decay, fused=True)
        self.kernels = [
            (weight, torch.bfloat16 if trunk.use_bfloat16 else torch.float32)
            for trunk in net.modules()
            if isinstance(trunk, unet.Trunk)
            # Not the first layer, whose inputs are raw pixels, nor what is pretrained.
            for weight in unet.parameter_groups(trunk)[0]["params"][1:]
            if weight.ndim == 4
        ]

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        lr, decay = self.RATE * self.param_groups[0]["lr"], self.defaults["weight_decay"]
        for weight, precision in self.kernels:
            grad, weight.grad = weight.grad, None  # so AdamW passes it over
            assert grad is not None
            if not self.state[weight]:
                self.state[weight] = {"momentum": torch.zeros_like(weight), "step": torch.zeros(())}
            nesterov = grad.lerp_(self.state[weight]["momentum"].lerp_(grad, 0.1), 0.9)
            rows = weight.permute(0, 2, 3, 1)  # channels last, as it lies in memory
            X = nesterov.permute(0, 2, 3, 1).flatten(1).to(precision)
            X = X / (X.norm() + 1e-7)
            for _ in range(4):  # Newton-Schulz: X = a X + (b A + c A^2) X
                A = X @ X.T
                X = X.addmm(A.addmm(A, A, beta=-4.775, alpha=2.0315), X, beta=3.4445)
            rows.mul_(1 - lr * decay).sub_(X.view(rows.shape), alpha=lr)
        super().step()
