"""Reads a task from matrices of probabilities and rewards. Sparse ones stay sparse."""

from typing import Any

import numpy as np
from scipy import sparse

from torchtd.errors import SettingError


def read_arrays(P: Any, R: Any) -> tuple[dict[str, Any], np.ndarray]:
    """The columns of a FiniteMDP, and the uniform distribution over the states that do not end an episode."""
    (moves, shape), (rewards, reward_shape) = _matrices("P", P), _matrices("R", R)
    if len(shape) not in (2, 3) or shape[-1] != shape[-2] or 0 in shape:
        raise SettingError(f"P must have shape [action, state, next state] or [state, next state], got {list(shape)}")
    states, actions = shape[-1], len(moves)
    allowed = [(states,), (states, actions), shape]
    if reward_shape not in allowed:
        shapes = " or ".join(str(list(one)) for one in dict.fromkeys(allowed))
        raise SettingError(f"R must have shape {shapes} to go with P, got {list(reward_shape)}")
    parts = []
    for action, matrix in enumerate(moves):
        entries = sparse.csr_array(matrix).tocoo()  # by way of CSR, which adds up repeated entries
        state, after, chance = (part[entries.data != 0] for part in (*entries.coords, entries.data))
        where = f" under action {action}" if len(shape) == 3 else ""
        if not (sound := chance >= 0).all():
            row = sound.argmin()
            raise SettingError(f"P is {chance[row]} from state {state[row]} to {after[row]}{where}")
        if not (counts := np.bincount(state, minlength=states)).all():
            empty = counts.argmin()
            raise SettingError(f"P has only zeros from state {empty}{where}: for an end, let the state lead to itself")
        if reward_shape == shape:
            reward = rewards[action][state, after]
        else:
            reward = rewards[0][state, np.full_like(state, action)] if len(reward_shape) == 2 else rewards[0][state]
        if not (sound := np.isfinite(reward)).all():
            row = sound.argmin()
            raise SettingError(f"R is {reward[row]} from state {state[row]} to {after[row]}{where}")
        parts.append((state, np.full_like(state, action), after, chance, reward))
    names = "state", "action", "next_state", "probability", "reward"
    columns: dict[str, Any] = {name: np.concatenate(part) for name, *part in zip(names, *parts, strict=True)}
    idle = (columns["next_state"] == columns["state"]) & (columns["reward"] == 0)
    alive = np.bincount(columns["state"][~idle], minlength=states) > 0
    columns |= {"terminated": ~alive[columns["next_state"]], "action": columns["action"] if len(shape) == 3 else None}
    return columns, alive / alive.sum() if alive.any() else np.full(states, 1 / states)


def _matrices(name: str, given: Any) -> tuple[list[Any], tuple[int, ...]]:
    """An array of three axes as its matrices, or any other as one item, and the shape of the whole."""
    try:
        is_list = isinstance(given, list | tuple) or (isinstance(given, np.ndarray) and given.dtype == object)
        stacked = len(given) > 0 and np.ndim(given[0]) == 2 if is_list else np.ndim(given) == 3
        parts = [_numbers(part) for part in (given if stacked else [given])]
    except (TypeError, ValueError) as error:
        raise SettingError(f"{name} must be an array of numbers, or a list of matrices: {error}") from error
    if len(shapes := {part.shape for part in parts}) != 1:
        raise SettingError(f"{name} must hold matrices of one shape, got {sorted(shapes)}")
    return parts, (len(parts), *parts[0].shape) if stacked else parts[0].shape


def _numbers(part: Any) -> Any:
    if not sparse.issparse(part):
        return np.asarray(part, np.float64)
    return sparse.csr_array(part, dtype=np.float64) if part.ndim == 2 else part.toarray()
