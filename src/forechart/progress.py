"""Progress on standard error. It stays silent until a command or a caller turns it on."""

import inspect
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from forechart.errors import ForechartWarning

Advance = Callable[[float], None]

_SECONDS_BETWEEN_LOG_LINES = 30
_display: ContextVar[Progress | None] = ContextVar("display", default=None)


@contextmanager
def showing_progress() -> Iterator[None]:
    """Show the progress of long steps on standard error, as the commands do.

    Yields
    ------
    None
        Progress is shown until the block ends.

    Examples
    --------
    >>> with forechart.showing_progress():
    ...     scores = forechart.predict("runs/first/models/trees", "hospital")
    """
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn())
    display = Progress(*columns, TimeElapsedColumn(), console=console, transient=True, disable=not console.is_terminal)
    token = _display.set(display)
    try:
        with display:
            yield
    finally:
        _display.reset(token)


def say(message: str) -> None:
    """Print a line, if progress is being shown."""
    if display := _display.get():
        display.console.print(message)


def warn(message: str) -> None:
    """Print a line that the user must not miss or, if progress is not being shown, issue it as a warning."""
    if _display.get():
        say(message)
    else:
        warnings.warn(message, ForechartWarning, stacklevel=_frames_to_user_code())


def _frames_to_user_code() -> int:
    """Return the `stacklevel` at which a warning points at the line that called forechart."""
    frame, level = inspect.currentframe(), 0
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("forechart", "contextlib"):
        frame, level = frame.f_back, level + 1
    return level


@contextmanager
def step(description: str, total: float | None = None) -> Iterator[Advance]:
    """Show a step's progress: as a bar on a terminal, and as a line now and then in a log."""
    display = _display.get()
    if display is None:
        yield lambda _amount: None
        return
    task = display.add_task(description, total=total)
    done, last_line = 0.0, time.monotonic()

    def advance(amount: float) -> None:
        nonlocal done, last_line
        done += amount
        display.advance(task, amount)
        if display.disable and time.monotonic() - last_line > _SECONDS_BETWEEN_LOG_LINES:
            say(f"{description}: {done / total:.0%}" if total else f"{description}: {done:,.0f}")
            last_line = time.monotonic()

    try:
        yield advance
    finally:
        display.remove_task(task)
