"""The device, the dtype and the modes of torch that a run uses."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import psutil
import torch

from torchtd.errors import SettingError

P = ParamSpec("P")
R = TypeVar("R")


def check_device(name: Any) -> torch.device:
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise SettingError(f"device must be a torch device such as 'cpu' or 'cuda', got {name!r}") from None
    if device.type == "cpu":
        return torch.device("cpu")
    present = torch.accelerator.current_accelerator(check_available=True)
    if present is None or present.type != device.type or (device.index or 0) >= torch.accelerator.device_count():
        has = (
            "only 'cpu'"
            if present is None
            else f"'cpu' and {torch.accelerator.device_count()} {present.type} device(s)"
        )
        raise SettingError(f"device '{device}' is not available: torch finds {has}")
    return device


def is_cuda(device: torch.device) -> bool:
    return device.type == "cuda"


def check_dtype(dtype: Any) -> torch.dtype:
    if dtype not in (torch.float32, torch.float64):
        raise SettingError(f"dtype must be torch.float32 or torch.float64, got {dtype!r}")
    return dtype


def plain_tensors(function: Callable[P, R]) -> Callable[P, R]:
    """Run without autograd, and outside inference mode, whose tensors cannot be checked for changes."""

    @functools.wraps(function)
    def cpu_by_default(*args: P.args, **kwargs: P.kwargs) -> R:
        # Naming a default device slows every call of torch, so it is done only to undo the user's.
        with contextlib.nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"):
            return function(*args, **kwargs)

    return torch.inference_mode(False)(torch.no_grad()(cpu_by_default))


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return (
            torch.cuda.mem_get_info(device)[0]
            + torch.cuda.memory_reserved(device)
            - torch.cuda.memory_allocated(device)
        )
    return psutil.virtual_memory().available


def readable(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e8 else f"{size / 1e6:,.1f} MB"
