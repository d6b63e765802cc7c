"""Gymnasium, which is optional."""

from torchtd.errors import TorchTDError

__all__ = ["gymnasium"]


class NoGymnasium(TorchTDError, ImportError):
    """The optional package is not installed."""


try:
    import gymnasium
except ModuleNotFoundError as error:
    raise NoGymnasium("this needs Gymnasium: pip install 'gymnasium>=1.1'") from error
