"""Engines run a batch's step until none of its learners is running. They know no rule and no environment."""

import torch

from torchtd.engines.base import Engine, Miniature
from torchtd.engines.tensor import TensorEngine
from torchtd.errors import CannotFuse, warn
from torchtd.ops import devices

__all__ = ["ENGINES", "Engine", "make_engine"]

ENGINES = ("auto", "fused", "tensor")


def make_engine(name: str, miniature: Miniature, learners: int, envs: int, device: torch.device) -> Engine:
    """The engine for a batch of this size, whose form `miniature` shows."""
    if name == "tensor" or (name == "auto" and device.type not in ("cpu", "cuda")):
        return TensorEngine()
    try:
        return _fused(miniature, learners, envs, device)
    except CannotFuse as error:
        if name == "fused":
            raise CannotFuse(f"engine='fused' cannot run this step: {error}") from error
        if not miniature(2, 1).state.may_not_fuse:
            warn(f"using the slower tensor engine: {error}")
        return TensorEngine()


def _fused(miniature: Miniature, learners: int, envs: int, device: torch.device) -> Engine:
    """llvmlite is loaded only here."""
    if devices.is_cuda(device):
        from torchtd.engines.fused.cuda import CudaEngine

        return CudaEngine(miniature, envs)
    if device.type != "cpu":
        raise CannotFuse(f"it runs on 'cpu' and 'cuda', and not on '{device}'")
    from torchtd.engines.fused.cpu import CpuEngine

    return CpuEngine(miniature, learners, envs)
