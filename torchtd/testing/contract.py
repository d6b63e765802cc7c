import contextlib
from collections.abc import Iterator

from torchtd.errors import SettingError, TorchTDError


class BrokenContract(SettingError, AssertionError):
    """A class does not do what its protocol asks."""


@contextlib.contextmanager
def checking(subject: object) -> Iterator[None]:
    """Report each of torchtd's errors as a fault of `subject`. Any other error keeps its own traceback."""
    try:
        yield
    except (TorchTDError, NotImplementedError) as error:
        raise BrokenContract(f"{type(subject).__name__}: {error}") from error
    except RuntimeError as error:
        if "Boolean value of Tensor" not in str(error):
            raise
        raise BrokenContract(
            f"{type(subject).__name__}: a Python condition tests a tensor, and inside a step each float field is one "
            "too: use torch.where, & and |"
        ) from error
