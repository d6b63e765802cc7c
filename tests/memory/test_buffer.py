import pytest
import torch

from torchtd.memory.buffer import Buffer
from torchtd.ops.noise import Noise
from torchtd.ops.state import State

LEARNERS, ENVS, ROOM, DRAWS = 2, 3, 4, 6000


def filled(steps):
    """Lane i appends `steps[i]` grids, which hold 100 * i plus the time."""
    state, lanes = State(LEARNERS, ENVS, torch.float32, torch.device("cpu")), torch.arange(LEARNERS * ENVS)
    buffer = Buffer(state, ROOM, grid=torch.zeros(len(lanes), 2, 2, dtype=torch.int16))
    for time in range(max(steps)):
        state.active = time < torch.tensor(steps)
        buffer.append(grid=(100 * lanes + time)[:, None, None].expand(-1, 2, 2))
    return buffer


@pytest.mark.parametrize("steps", [[1] * 6, [3] * 6, [9] * 6, [9, 2, 4, 1, 6, 5]])
def test_a_learner_draws_evenly_from_the_latest_steps_of_its_own_environments(steps):
    buffer = filled(steps)
    grids = buffer.take(buffer.draw(Noise.from_seed(0, LEARNERS * DRAWS)), "grid")
    assert grids.dtype == torch.int16
    for learner, drawn in enumerate(grids[:, 1, 1].view(LEARNERS, -1)):
        expected = {
            100 * lane + time: 1 / ENVS / min(steps[lane], ROOM)
            for lane in range(learner * ENVS, (learner + 1) * ENVS)
            for time in range(steps[lane])[-ROOM:]
        }
        found, counts = drawn.unique(return_counts=True)
        assert dict(zip(found.tolist(), (counts / DRAWS).tolist(), strict=True)) == pytest.approx(expected, abs=0.02)
