"""Plain scalar versions of what torchtd computes. They share no code with it."""

from typing import NamedTuple

import numpy as np

from tests.support import textbook


class Step(NamedTuple):
    state: int
    action: int
    reward: float
    next_state: int
    next_action: int
    terminated: bool
    truncated: bool
    prob: float = 1.0


def in_table(table, steps, rule, update="step", allowed=None):
    """What one environment's steps make of a table. `update="batch"` gives the summed increments instead."""
    learner = textbook.Learner(np.eye(len(table)), table.shape[1] if table.ndim == 2 else 0, table, allowed)
    found = textbook.learn(learner, lambda env: rule, [[step] for step in steps], update)
    return found["w"] if update == "batch" else learner.w


def lambda_rule(kind, table, steps, alpha, gamma, lam, replacing=False, update="step", allowed=None):
    rule = textbook.traced(kind, alpha, gamma, lam, "replacing" if replacing else "accumulating")
    return in_table(table, steps, rule, update, allowed)


def monte_carlo(table, steps, alpha, gamma, first_visit=False, update="step"):
    return in_table(table, steps, textbook.monte_carlo(alpha, gamma, "first" if first_visit else "every"), update)


def splitmix64(state):
    """The generator as its authors give it."""
    while True:
        state = z = (state + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ (z >> 27)) * 0x94D049BB133111EB % 2**64
        yield z ^ (z >> 31)


def dense_model(mdp):
    """P[state, action, next state] without the terminating transitions, and the expected R[state, action]."""
    actions = max(mdp.n_actions, 1)
    moves, rewards = np.zeros((mdp.n_states, actions, mdp.n_states)), np.zeros((mdp.n_states, actions))
    for row, (state, chance) in enumerate(zip(mdp.state, mdp.probability, strict=True)):
        action = mdp.action[row] if mdp.n_actions else 0
        rewards[state, action] += chance * mdp.reward[row]
        moves[state, action, mdp.next_state[row]] += chance * (not mdp.terminated[row])
    return moves, rewards
