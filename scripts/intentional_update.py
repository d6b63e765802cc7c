"""An optimiser of your own: the intentional update (arXiv 2604.19033), in place of streaming Q(λ)'s ObGD.

It sizes each step so that it removes a set share, alpha, of the TD error.
"""

from dataclasses import dataclass

import torchtd as td


@dataclass(frozen=True)
class Intentional(td.Optimizer):
    decay: float = 0.999  # of each weight's mean squared gradient
    error_decay: float = 0.9998  # of the mean squared error
    most: float = 20.0  # the largest error, in units of its root mean square

    def memory(self, new):
        biases = {name: new.number() for name in ("square_bias", "reach_bias", "error_bias")}
        return {"square": new.vector(), "reach": new.number(), "error": new.number(1.0), **biases}

    def step(self, u, square, reach, error, square_bias, reach_bias, error_bias):
        def unbiased(slot, bias, value, decay):
            return slot.average(value, decay) / bias.average(1.0, decay)

        g, z = u.gradient, u.trace
        scale = unbiased(square, square_bias, g * g, self.decay).sqrt() + 1e-8
        sigma = unbiased(reach, reach_bias, (g * g / scale).sum(1, keepdim=True), u.decay)
        limit = self.most * unbiased(error, error_bias, u.error * u.error, self.error_decay).sqrt()
        length = (sigma * (z * z / scale).sum(1, keepdim=True)).sqrt().clamp(min=1e-8)
        return u.alpha * u.error.clamp(-limit, limit) / length * z / scale


if __name__ == "__main__":
    rule = td.StreamQ(alpha=0.25)
    result = td.train(td.envs.CartPole(), rule, optimizer=Intentional(), seeds=10, steps=100_000, engine="fused")
    print(f"median greedy return: {result.greedy_return().median().item():.0f}")
