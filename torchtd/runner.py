"""Takes a job from its start to its result."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from torchtd.engines import Engine, make_engine
from torchtd.errors import SettingError
from torchtd.job import Job
from torchtd.result import Result
from torchtd.state import Variable
from torchtd.step import Learners
from torchtd.weights import Weights

# From the weights of every learner, [learner, feature(, action)], to a number or an array for each
Probe = Callable[[Tensor], Tensor]


def engine_for(job: Job, name: str, exact: Tensor | None = None) -> Engine:
    return make_engine(name, lambda count, envs: job.miniature(count, envs, exact), job.grid.size, job.envs, job.device)


def run(
    job: Job, engine: Engine, progress: bool | None, probes: Mapping[str, Probe], exact: Tensor | None = None
) -> Result:
    """The step records its own curves. For `probes`, the run pauses at the end of each bin."""
    learners = job.learners(exact)
    values = learners.memory.values.flat.view(-1, *learners.memory.values.shape)
    curves = {name: _empty_curve(name, probe(values), job, learners) for name, probe in probes.items()}
    with _progress_bar(job, learners, progress) as report:
        for place, end in enumerate(job.bin_ends().tolist() if probes else [job.budget]):
            learners.budget.aim(end)
            engine.run(learners, report)
            for name, probe in probes.items():
                curves[name][:, place] = torch.as_tensor(probe(values))
                curves[name][learners.budget.stuck[:, 0] > 0, place] = torch.nan
    recorded = learners.recorder.curves() | {name: curve.cpu().numpy() for name, curve in curves.items()}
    if "rms" in recorded:
        np.sqrt(recorded["rms"], out=recorded["rms"])
    arrays = {name: part for name, part in learners.kept.items() if isinstance(part, Weights)}
    return Result(
        settings=job.settings,
        grid=job.grid,
        unit=job.unit,
        bin_ends=job.bin_ends(),
        envs=job.envs,
        update=job.update,
        engine=engine.name,
        curve_arrays=recorded,
        summary_arrays=_summary(learners, [values, *(part.flat for part in arrays.values())]),
        stored_weights=values.view(*job.grid.shape, *values.shape[1:]),
        extra={name: part.flat.view(*job.grid.shape, *part.shape) for name, part in arrays.items()},
        n_actions=job.n_actions,
    )


def _empty_curve(name: str, first: Tensor, job: Job, learners: Learners) -> Tensor:
    first = torch.as_tensor(first)
    if first.shape[:1] != (job.grid.size,):
        raise SettingError(
            f"record function {name!r} must return one row for each learner, got shape {list(first.shape)}"
        )
    dtype = first.dtype if first.is_floating_point() else learners.state.wide
    return learners.state.output(job.bins, *first.shape[1:], dtype=dtype)


def _summary(learners: Learners, weights: list[Tensor]) -> dict[str, np.ndarray]:
    def total(counter: Variable) -> Tensor:
        return counter.get().view(learners.state.learners, -1).sum(1)

    summary = {
        "steps": total(learners.clock.steps),
        "episodes": total(learners.clock.episodes),
        "diverged": torch.stack([_not_finite(array.flatten(1)) for array in weights]).any(0),
        "stuck": learners.budget.stuck[:, 0] > 0,
    }
    return {name: column.cpu().numpy() for name, column in summary.items()}


def _not_finite(rows: Tensor) -> Tensor:
    # Adding to infinity or NaN never gives a finite number again, so a look at the end misses nothing.
    suspect = ~rows.sum(1).isfinite()  # quick, but a sum of finite numbers may overflow
    if suspect.any():
        suspect &= ~(rows.amax(1).isfinite() & rows.amin(1).isfinite())
    return suspect


@contextlib.contextmanager
def _progress_bar(job: Job, learners: Learners, wanted: bool | None) -> Iterator[Callable[[], None]]:
    if not (wanted or (wanted is None and sys.stderr is not None and sys.stderr.isatty())):
        yield lambda: None
        return
    from tqdm.auto import tqdm

    total = job.grid.size * job.envs * job.budget
    with tqdm(
        total=total, unit=f" {job.unit}s", unit_scale=True, delay=0 if wanted else 0.5, leave=bool(wanted)
    ) as bar:

        def report() -> None:
            bar.update(int(learners.budget.used.get().sum()) - bar.n)

        yield report
        report()
