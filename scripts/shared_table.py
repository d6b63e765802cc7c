"""Let 4,096 racetracks feed one table, and compare its greedy policy with the optimum."""

import torchtd as td

env = td.envs.Racetrack()
result = td.train(env, td.QLearning(alpha=0.5), envs=4096, steps=5_000)

print(f"greedy return {result.greedy_return().item():.2f}")
print(f"optimum       {td.solve(env, gamma=1.0).start_value:.2f}")
