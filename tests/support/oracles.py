"""Plain scalar textbook versions of the rules. They share no code with torchtd."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np


class Step(NamedTuple):
    state: int
    action: int
    reward: float
    next_state: int
    next_action: int
    terminated: bool
    truncated: bool
    prob: float = 1.0


def entry(table, state, action):
    return (state,) if table.ndim == 1 else (state, action)


def bootstrap(kind, table, step, allowed=None):
    if step.terminated:
        return 0.0
    if kind == "q":
        return best(table, step.next_state, allowed)
    return table[entry(table, step.next_state, step.next_action)]


def best(table, state, allowed):
    return max(table[state, action] for action in (allowed or {}).get(state) or range(table.shape[1]))


def lambda_rule(kind, table, steps, alpha, gamma, lam, replacing=False, update="step", allowed=None):
    """TD(λ) ("td"), Sarsa(λ) ("sarsa") or Watkins's Q(λ) ("q"), with dense traces. `alpha` may depend on the time."""
    table, z, pending = table.copy(), np.zeros_like(table), np.zeros_like(table)
    for time, step in enumerate(steps):
        here = entry(table, step.state, step.action)
        if kind == "q" and table[here] < best(table, step.state, allowed):
            z[:] = 0
        error = step.reward + gamma * bootstrap(kind, table, step, allowed) - table[here]
        z[here] = 1 if replacing else z[here] + 1
        target = table if update == "step" else pending
        target += (alpha(time) if callable(alpha) else alpha) * error * z
        z *= gamma * lam
        if step.terminated or step.truncated:
            z[:] = 0
            if update == "episode":
                table += pending
                pending[:] = 0
    return pending if update == "batch" else table


def returns_of(table, episode, gamma, first_visit):
    """(entry, return) for each visit that counts, from the last to the first."""
    value, entries = bootstrap("sarsa", table, episode[-1]), [entry(table, s.state, s.action) for s in episode]
    visits = []
    for time in reversed(range(len(episode))):
        value = episode[time].reward + gamma * value
        if not first_visit or entries.index(entries[time]) == time:
            visits.append((entries[time], value))
    return visits


def monte_carlo(table, steps, alpha, gamma, first_visit=False, update="step"):
    """Sutton & Barto's loop. `alpha=None` keeps every return and averages them."""
    table, episode, returns = table.copy(), [], defaultdict(list)
    for step in steps:
        episode.append(step)
        if step.terminated or step.truncated:
            seen = table if update == "step" else table.copy()
            for here, value in returns_of(table, episode, gamma, first_visit):
                returns[here].append(value)
                table[here] = np.mean(returns[here]) if alpha is None else table[here] + alpha * (value - seen[here])
            episode = []
    return table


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
