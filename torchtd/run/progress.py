"""The progress bar."""

import contextlib
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar(total: int, unit: str, wanted: bool | None, used: Callable[[], int]) -> Iterator[Callable[[], None]]:
    """Yield the function that moves the bar to `used()`. By default there is a bar on a terminal only."""
    if not (wanted or (wanted is None and sys.stderr is not None and sys.stderr.isatty())):
        yield lambda: None
        return
    from tqdm.auto import tqdm

    delay = 0 if wanted else 0.5
    with tqdm(total=total, initial=used(), unit=f" {unit}s", unit_scale=True, delay=delay, leave=bool(wanted)) as bar:

        def report() -> None:
            bar.update(used() - bar.n)

        yield report
        report()
