"""Agents that learn from minibatches, in eager torch from their equations. They share no code with torchtd.

Each is given `steps[time][env]` and the rows of each minibatch, where a row is `env * room + time % room`.
"""

import copy

import torch


def as_tensors(steps):
    def column(values):
        return torch.tensor(values, dtype=None if isinstance(values[0], int) else torch.float64)

    return type(steps[0])(*map(column, zip(*steps, strict=True)))


def taken(values, action):
    return values[:, 0] if values.shape[1] == 1 else values[torch.arange(len(values)), action]


def descend(q, optimizer, obs, action, target, clip=None):
    """One step down the mean of ½δ²."""
    optimizer.zero_grad()
    (0.5 * (target - taken(q(obs), action)) ** 2).mean().backward()
    if clip:
        torch.nn.utils.clip_grad_norm_(q.parameters(), clip)
    optimizer.step()


def best(online, frozen, step):
    return frozen.amax(1)


def double(online, frozen, step):
    return taken(frozen, online.argmax(1))


def next_taken(online, frozen, step):
    return taken(frozen, step.next_action)


def expected(epsilon):
    return lambda online, frozen, step: (1 - epsilon) * frozen.amax(1) + epsilon * frozen.mean(1)


def replay(q, optimizer, steps, batches, bootstrap, *, gamma, buffer, every, warmup, refresh, tau):
    frozen, batches, room, held = copy.deepcopy(q), iter(batches), buffer // len(steps[0]), {}
    for count, step in enumerate(steps, 1):
        held |= {env * room + (count - 1) % room: one for env, one in enumerate(step)}
        if count >= warmup and count % every == 0:
            drawn = as_tensors([held[row] for row in next(batches)])
            with torch.no_grad():
                ahead = bootstrap(q(drawn.next_state), frozen(drawn.next_state), drawn)
            target = drawn.reward + gamma * ahead * ~drawn.terminated
            descend(q, optimizer, drawn.state, drawn.action, target)
        if count % refresh == 0:
            for old, new in zip(frozen.parameters(), q.parameters(), strict=True):
                old.data = (1 - tau) * old.data + tau * new.data
    assert next(batches, None) is None


def peng_return(q, steps, gamma, lam):
    """The λ-weighted mean of the n-step returns from the first step, up to the end of its episode or rollout."""
    rewards, mixed, left = 0.0, 0.0, 1.0
    for n, step in enumerate(steps, 1):
        rewards += gamma ** (n - 1) * step.reward
        ahead = 0 if step.terminated else q(as_tensors([step]).next_state).max().item()
        is_last = step.terminated or step.truncated or n == len(steps)
        mixed += left * (1 if is_last else 1 - lam) * (rewards + gamma**n * ahead)
        left *= lam
        if is_last:
            return mixed


def pqn(q, optimizer, steps, batches, *, gamma, lam, rollout, epochs, clip=None):
    batches = iter(batches)
    for end in range(rollout, len(steps) + 1, rollout):
        streams = list(zip(*steps[end - rollout : end], strict=True))
        held = as_tensors([step for stream in streams for step in stream])
        returns = [peng_return(q, stream[time:], gamma, lam) for stream in streams for time in range(rollout)]
        returns = torch.tensor(returns, dtype=torch.float64)
        for _ in range(epochs):
            unseen = set(range(len(returns)))
            while unseen:
                rows = next(batches)
                assert len(unseen & set(rows)) == len(rows)
                unseen -= set(rows)
                descend(q, optimizer, held.state[rows], held.action[rows], returns[rows], clip)
    assert next(batches, None) is None
