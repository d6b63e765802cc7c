"""Sweep Watkins's Q(λ) on the racetrack: 600 learners in one batch."""

import matplotlib.pyplot as plt

import torchtd as td

env = td.envs.Racetrack()
rule = td.QLearning(alpha=td.Sweep([0.1, 0.3, 0.5]), lam=td.Sweep([0.0, 0.9]), gamma=0.99)
result = td.train(env, rule, policy=td.EpsilonGreedy(0.1), seeds=100, steps=50_000)

print(td.analysis.table(result).to_string(index=False))
td.plot.curves(result)
plt.show()
