"""One learner's network as a module that stands alone."""

from torch import Tensor, nn

from torchtd.features.box import from_0_to_1
from torchtd.features.running import standardised


class Exported(nn.Module):
    """Takes a batch of observations to values, [n, action or 1], with the scaling that `module` was trained under.

    Args:
        one_hot: The number of observations, or 0 if they are not made one-hot.
        corners: The bounds that become -1 and 1, if any.
        statistics: Those of running inputs, or an empty tensor. They no longer change.
        keeps_whole: Whether `module` takes whole numbers as they are.
    """

    corners: Tensor | None
    statistics: Tensor

    def __init__(
        self, module: nn.Module, one_hot: int, corners: Tensor | None, statistics: Tensor, keeps_whole: bool
    ) -> None:
        super().__init__()
        self.module, self.one_hot, self.keeps_whole = module, one_hot, keeps_whole
        self.register_buffer("corners", corners)
        self.register_buffer("statistics", statistics)

    def forward(self, obs: Tensor) -> Tensor:
        inputs = nn.functional.one_hot(obs.long(), self.one_hot) if self.one_hot else obs
        if self.corners is not None:
            inputs = 2 * from_0_to_1(inputs.reshape(obs.shape[0], -1), self.corners) - 1
        if inputs.is_floating_point() or not self.keeps_whole:
            inputs = (inputs[:, None] if inputs.dim() == 1 else inputs).to(self.statistics.dtype)
        if self.statistics.numel():
            inputs = standardised(inputs[None], self.statistics[None])[0]
        return self.module(inputs).reshape(obs.shape[0], -1)
