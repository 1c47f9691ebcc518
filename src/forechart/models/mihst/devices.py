"""What MIHST does differently on a GPU: where it runs, in what precision, and with which kernels."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from forechart.notes.encoder import TextEncoder


def available_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def mixed_precision() -> str:
    """Return Accelerate's name for the precision to train in. A T4 or a V100 only emulates bfloat16, slowly."""
    if not torch.cuda.is_available():
        return "no"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def needs_deterministic_kernels(device: torch.device) -> bool:
    """Return whether the device's usual kernels add up in an order that changes from run to run."""
    return device.type == "cuda"


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    """Within the block, torch uses deterministic kernels, and raises a RuntimeError where it has none."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # torch 2.9 refuses matrix products without it
    was_on, only_warned = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)


def has_deterministic_kernels(device: torch.device, encoder: TextEncoder | None) -> bool:
    """Return whether there are such kernels for a matrix product, and for training this text encoder.

    The network uses only operations that have them, but the encoder is anyone's.
    """
    try:
        with deterministic_kernels():
            torch.mm(*torch.ones(2, 2, 2, device=device))
            if encoder:
                tokens = encoder.chunk(["Stable overnight."])[0][0].tokens
                encoder.pool(torch.tensor([tokens], device=device)).sum().backward()
    except RuntimeError:
        return False
    finally:
        if encoder:
            encoder.network.zero_grad()
    return True
