"""The `repeat` and `make_room` primitives on both engines, against plain Python loops."""

import functools

import pytest
import torch

from torchtd.engines import make_engine
from torchtd.ops.primitives import make_room, repeat, when
from torchtd.ops.state import State, Variable

CPU, STEPS = torch.device("cpu"), 40


class Nested:
    """Each step runs a loop inside a loop, whose counts differ by lane, and appends its running total to a tape."""

    def __init__(self, rare, full_envs, learners, envs):
        self.state = state = State(learners, min(envs, full_envs), torch.float32, CPU, (learners, full_envs))
        self.rare, self.lane = rare, state.constant(torch.arange(state.lanes), torch.int64)
        self.time, self.total = (Variable(state, torch.zeros_like(self.lane)) for _ in range(2))
        self.rounds = state.zeros(1, dtype=torch.int64, per_learner=True)
        self.length = state.zeros(1, dtype=torch.int32, open_ended=True)
        self.tape = state.zeros(2, dtype=torch.int64, open_ended=True)
        self.running = state.constant(True, torch.bool)

    def step(self):
        state, time = self.state, self.time.get()

        def outer(number, going):
            def inner(other, also):
                seen = state.gather(self.rounds, torch.zeros_like(time)[:, None])[:, 0]
                self.total.set((3 * self.total.get() + number + other + seen) % 1009, also)

            repeat(torch.where(going, number + 1, 0), inner)
            state.accumulate(self.rounds, torch.zeros_like(time)[:, None], going.long()[:, None])

        odd = (time + self.lane) % 2 == 1
        when(odd, lambda odd: repeat(torch.where(odd, (time + self.lane) % 5, 0), outer, self.rare))
        make_room(self.length, [self.tape])
        self.tape.scatter_(1, self.length.long(), self.total.get()[:, None])
        self.length += 1
        self.time.set(time + 1)
        self.running.copy_(time + 1 < STEPS)

    def finish(self):
        pass


def tapes_of(lanes):
    totals, rounds, tapes = dict.fromkeys(lanes, 0), 0, []
    for time in range(STEPS):
        for number in range(5):
            going = [lane for lane in lanes if (time + lane) % 2 and number < (time + lane) % 5]
            for lane in going:
                for other in range(number + 1):
                    totals[lane] = (3 * totals[lane] + number + other + rounds) % 1009
            rounds += len(going)
        tapes.append(list(totals.values()))
    return torch.tensor(tapes).T


@pytest.mark.parametrize(("learners", "envs", "rare"), [(1, 1, True), (37, 1, False), (37, 1, True), (2, 21, True)])
def test_nested_loops(learners, envs, rare, engine):
    batch = Nested(rare, envs, learners, envs)
    make_engine(engine, functools.partial(Nested, rare, envs), learners, envs, CPU).run(batch, lambda: None)
    expected = [tapes_of(range(learner * envs, (learner + 1) * envs)) for learner in range(learners)]
    assert torch.equal(batch.tape[:, :STEPS], torch.cat(expected))
