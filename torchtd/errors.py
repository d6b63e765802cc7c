"""The errors that a user can cause. The command line prints them as one line."""


class TorchTDError(Exception):
    """Base of every error that torchtd raises on purpose."""


class SettingError(TorchTDError, ValueError):
    """A setting or an input is not valid."""


class OutOfRange(TorchTDError, IndexError):
    """An environment or a rule produced an index outside its table."""


class NeverTerminates(TorchTDError, ValueError):
    """A value or an episode is undefined because the policy never reaches the end."""


class NotSaved(TorchTDError):
    """A run finished but could not be written. Its `result` is whole, and `td.save` can try another folder."""

    def __init__(self, message: str, result: object) -> None:
        super().__init__(message)
        self.result = result


class CannotFuse(TorchTDError):
    """The fused engine cannot lower this step."""


class TorchTDWarning(UserWarning):
    """Something that the user should know, where the result is still right."""
