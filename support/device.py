"""Choosing a device, and putting networks and optimizers on it in the form that is fastest."""

import ctypes
import math
import platform
from typing import Any

import torch
from torch import Tensor, nn

import unet
from support.files import InputError, note


def choose_device(name: str) -> torch.device:
    """The device that --device names. `auto` is the first that works of CUDA, MPS and the CPU."""
    here = ["cuda", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
    here = here * torch.cuda.is_available() + ["mps"] * torch.backends.mps.is_available() + ["cpu"]
    if name not in (*here, "auto"):
        raise InputError(f"--device {name} is not available. Choose from: {', '.join(here)}.")
    device = torch.device(here[0] if name == "auto" else name)
    try:  # PyTorch also lists a card that is too old for its kernels
        torch.ones(1, device=device).sum().item()
    except RuntimeError as error:
        problem = f"this PyTorch cannot run on {device} ({str(error).splitlines()[0]})"
        if name != "auto":
            raise InputError(f"{problem}. Install a build that can, or use --device cpu.") from None
        note(f"{problem}, so the CPU is used.")
        return torch.device("cpu")
    if device.index is not None:
        torch.cuda.set_device(device)
    torch.backends.cudnn.benchmark = True
    return device


def has_bfloat16(device: torch.device) -> bool:
    """Only in hardware: emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def keep_freed_memory() -> None:
    """Or glibc would return each large tensor to the kernel, and every step fault it back in."""
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_max = -1, -4  # from malloc.h
        ctypes.CDLL(None).mallopt(m_mmap_max, 0)
        ctypes.CDLL(None).mallopt(m_trim_threshold, 2**31 - 1)


def place[Net: nn.Module](net: Net, device: torch.device, bfloat16: bool) -> Net:
    """Move a network to the device, channels-last (but for MPS, whose kernels gain nothing)."""
    layout = torch.contiguous_format if device.type == "mps" else torch.channels_last
    for module in net.modules():
        if isinstance(module, unet.Trunk):
            module.use_bfloat16, module.layout = bfloat16, layout
    return net.to(device, memory_format=layout)  # type: ignore[call-overload,no-any-return]


def restore(part: nn.Module | torch.optim.Optimizer, stored: dict[str, Any]) -> None:
    """Load a network's or an optimizer's state, which another device may have saved."""
    part.load_state_dict(stored)
    if isinstance(part, torch.optim.Optimizer):
        # A fused optimizer walks through memory, so each moment must lie as its weight does.
        for weight, state in part.state.items():
            for key, value in state.items():
                if torch.is_tensor(value) and value.shape == weight.shape:
                    state[key] = torch.empty_like(weight).copy_(value)


def inference_batch(images: Tensor) -> int:
    """The slices of one pass: what stays in a CPU's cache, or needs about 1 GB of a GPU."""
    return max(1, (2**18 if images.is_cpu else 2**20) // math.prod(images.shape[2:]))
