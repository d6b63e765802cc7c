"""An environment and a rule of your own, in plain torch. Both run on the fused engine."""

from dataclasses import dataclass

import torch

import torchtd as td


@dataclass(frozen=True)
class SlipperyGrid(td.Environment):
    """Walk from one corner of a square to the other. A move sometimes goes astray."""

    size: int = 7
    slip: float = 0.1  # a float field can be swept, and arrives as a tensor with one entry an environment
    n_actions = 4

    @property
    def n_observations(self):
        return self.size**2

    def reset(self, noise):
        return torch.stack([noise.full(0), noise.full(0)], dim=1)

    def step(self, position, action, noise):
        action = torch.where(noise.uniform("slip") < self.slip, noise.integer(4, "astray"), action)
        moves = torch.tensor([[0, 1], [1, 0], [0, -1], [-1, 0]], device=action.device)
        position = (position + moves[action]).clamp(0, self.size - 1)
        return position, -1.0, (position == self.size - 1).all(dim=1)

    def observation(self, position):
        return position[:, 0] * self.size + position[:, 1]


@dataclass(frozen=True)
class SurpriseSarsa(td.Rule):
    """Sarsa(λ) that bootstraps less where its errors have been large: λ(s) = u(s) / (u(s) + trust)."""

    trust: float = 1.0
    control = True
    on_policy = True

    def memory(self, new):
        return {"trace": new.trace("replacing"), "surprise": new.weights(init=1.0, per_action=False)}

    def update(self, t, values, trace, surprise):
        error = t.reward + t.discount * values.read(t.next_obs, t.next_action) - values.read(t.obs, t.action)
        here, there = surprise.read(t.obs), surprise.read(t.next_obs)
        trace.mark(t.obs, t.action)
        trace.update(by=self.alpha * error, decay=self.gamma * there / (there + self.trust))
        surprise.add(t.obs, by=0.1 * (error.abs() - here))


if __name__ == "__main__":
    env = SlipperyGrid(slip=td.Sweep([0.0, 0.2]))
    rule = SurpriseSarsa(alpha=0.2, trust=td.Sweep([0.1, 1.0, 10.0]))
    result = td.train(env, rule, seeds=100, episodes=500, engine="fused")
    print(result.curves["return"].mean(["seed", "episode"]).to_pandas())
