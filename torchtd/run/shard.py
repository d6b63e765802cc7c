"""Takes one batch of learners from its start, or from where it was left, to its outcome."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from torchtd.engines import Engine, make_engine
from torchtd.errors import SettingError
from torchtd.memory.weights import Weights
from torchtd.ops.state import Variable
from torchtd.results.result import Result
from torchtd.results.variant import Arrays
from torchtd.run.gather import Gathered, Part
from torchtd.run.progress import progress_bar
from torchtd.step.job import Job
from torchtd.step.learners import Learners

# From the weights of some learners, [learner, feature(, action)], to a number or an array for each
Probe = Callable[[Tensor], Tensor]
EVERY_BIN = slice(None)
OTHER_FORM = "the saved learners have another form than these: resume with the code and torchtd version that saved them"


def engine_for(job: Job, name: str, exact: Tensor | None = None) -> Engine:
    return make_engine(name, lambda count, envs: job.miniature(count, envs, exact), job.grid.size, job.envs, job.device)


def run(
    job: Job, engine: Engine, progress: bool | None, probes: Mapping[str, Probe], exact: Tensor | None = None
) -> Result:
    """Run a whole job as one batch."""
    batch, gathered = Batch(job, engine, probes, exact), Gathered([job], job.device)
    with progress_bar(job.grid.size * job.envs * job.budget, job.unit, progress, batch.used) as report:
        batch.advance(job.bins, report)
    batch.learners.curves.close()
    gathered.add(Part(0, 0, job.grid.size), batch.outcome())
    return gathered.result(job.settings, job.grid, job.bin_ends())


def weights_of(learners: Learners) -> Arrays:
    """The values and the rule's other arrays of weights, as views."""
    extra = {f"extra/{name}": part for name, part in learners.kept.items() if isinstance(part, Weights)}
    return {
        name: part.flat.view(-1, *part.shape) for name, part in ({"weights": learners.memory.values} | extra).items()
    }


class Batch:
    """A job's learners on their way. The step records its own curves; for `probes`, it pauses at each bin's end."""

    def __init__(self, job: Job, engine: Engine, probes: Mapping[str, Probe], exact: Tensor | None) -> None:
        self.job, self._engine, self._probes = job, engine, probes
        self.learners = job.learners(exact)
        self.weights, self.bins_done = weights_of(self.learners), 0
        self._curves = {name: self._empty_curve(name, probe) for name, probe in probes.items()}

    def used(self) -> int:
        """The steps or episodes that all its environments have had."""
        return int(self.learners.budget.used.get().sum())

    def advance(self, bins: int, report: Callable[[], None]) -> None:
        """Run until this many bins are over."""
        ends, budget = self.job.bin_ends(), self.learners.budget
        for place in range(self.bins_done, bins) if self._probes else [bins - 1]:
            budget.aim(int(ends[place]))
            self._engine.run(self.learners, report)
            for name, probe in self._probes.items():
                self._curves[name][:, place] = torch.as_tensor(probe(self.weights["weights"]))
                self._curves[name][budget.stuck[:, 0] > 0, place] = torch.nan
            self.bins_done = place + 1
            report()

    def outcome(self, bins: slice = EVERY_BIN) -> Arrays:
        """What a result is made of, with these bins of the curves."""
        curves = self.learners.curves.values(bins) | {name: curve[:, bins] for name, curve in self._curves.items()}
        if "rms" in curves:
            curves["rms"] = torch.from_numpy(np.sqrt(curves["rms"].cpu().numpy()))
        summary = _summary(self.learners, list(self.weights.values()))
        return {
            **{f"curves/{name}": curve for name, curve in curves.items()},
            **{f"summary/{name}": column for name, column in summary.items()},
            f"engine/{self._engine.name}": torch.ones_like(summary["stuck"]),
            **self.weights,
        }

    def state(self) -> Arrays:
        """What a longer run needs, besides the weights, to carry on from here."""
        return {name: self._by_learner(slot) for name, slot in self._slots().items() if name.startswith("state/")}

    def snapshot(self) -> Arrays:
        """All that `load` needs to carry on under the same budget."""
        used = self.learners.budget.used.get()
        return {
            **self.weights,
            **{name: self._by_learner(slot) for name, slot in self._slots().items()},
            **{f"probed/{name}": curve for name, curve in self._curves.items()},
            "bins done": torch.tensor(self.bins_done),
            "level": used.min() == used.max() if self.job.unit == "step" else torch.tensor(True),
        }

    def load(self, arrays: Arrays) -> None:
        """Start from a snapshot, from an earlier run's weights and state, or from weights alone."""
        kinds = {name.partition("/")[0] for name in arrays} & {"state", "budget"}
        for estimate in self.learners.memory.estimates if "weights" in arrays and not kinds else ():
            estimate.flat.copy_(arrays["weights"].flatten(1))
        probed = {f"probed/{name}": curve for name, curve in self._curves.items()}
        for name, target in (self.weights | probed).items():
            if name in arrays:
                target.copy_(_fitting(arrays[name], target, whole_shape=True))
        slots = {name: slot for name, slot in self._slots().items() if name.partition("/")[0] in kinds}
        if slots.keys() != {name for name in arrays if name.partition("/")[0] in kinds}:
            raise SettingError(OTHER_FORM)
        growing = {id(slot.tensor) for slot in self.learners.state.slots if slot.open_ended}
        for name, slot in slots.items():
            saved = _fitting(arrays[name].flatten(0, 1), slot, whole_shape=id(slot) not in growing)
            if saved.shape != slot.shape:
                slot.set_(slot.new_empty(saved.shape))  # type: ignore[call-overload]
            slot.data.copy_(saved)  # through `data`, since a setting's tensor is watched for changes
        if "bins done" in arrays:
            self.bins_done = int(arrays["bins done"])
        elif slots:
            used = self.learners.budget.used.get()
            self.learners.curves.skip_to(used)
            self.bins_done = int(used.max()) * self.job.bins // self.job.budget

    def _slots(self) -> Arrays:
        """Every tensor of the state but the weights, named by whether it holds for this budget alone."""

        def address(tensor: Tensor) -> int:
            return tensor.untyped_storage().data_ptr()

        weights = set(map(address, self.weights.values()))
        tied = set(map(address, [*self.learners.curves.of_this_budget, *self.learners.budget.of_this_budget]))
        slots = [slot.tensor for slot in self.learners.state.slots if address(slot.tensor) not in weights]
        lasting = [slot for slot in slots if address(slot) not in tied]
        return {f"state/{number}": slot for number, slot in enumerate(lasting)} | {
            f"budget/{number}": slot for number, slot in enumerate(slot for slot in slots if address(slot) in tied)
        }

    def _by_learner(self, slot: Tensor) -> Tensor:
        return slot.unflatten(0, (self.job.grid.size, -1))

    def _empty_curve(self, name: str, probe: Probe) -> Tensor:
        first = first_reading(name, probe, self.weights["weights"])
        dtype = first.dtype if first.is_floating_point() else self.learners.state.wide
        return self.learners.state.output(self.job.bins, *first.shape[1:], dtype=dtype)


def first_reading(name: str, probe: Probe, weights: Tensor) -> Tensor:
    first = probe(weights)
    if first is None:
        raise SettingError(f"record function {name!r} must return one row for each learner, got None")
    first = torch.as_tensor(first)
    if first.shape[:1] != weights.shape[:1]:
        raise SettingError(
            f"record function {name!r} must return one row for each learner, got shape {list(first.shape)}"
        )
    return first


def _fitting(saved: Tensor, target: Tensor, whole_shape: bool) -> Tensor:
    if (saved.shape != target.shape) if whole_shape else (len(saved) != len(target)):
        raise SettingError(OTHER_FORM)
    return saved


def _summary(learners: Learners, weights: list[Tensor]) -> Arrays:
    def total(counter: Variable) -> Tensor:
        return counter.get().view(learners.state.learners, -1).sum(1)

    return {
        "steps": total(learners.clock.steps),
        "episodes": total(learners.clock.episodes),
        "diverged": torch.stack([_not_finite(array.flatten(1)) for array in weights]).any(0),
        "stuck": learners.budget.stuck[:, 0] > 0,
    }


def _not_finite(rows: Tensor) -> Tensor:
    # Adding to infinity or NaN never gives a finite number again, so a look at the end misses nothing.
    suspect = ~rows.sum(1).isfinite()  # quick, but a sum of finite numbers may overflow
    if suspect.any():
        suspect &= ~(rows.amax(1).isfinite() & rows.amin(1).isfinite())
    return suspect
