"""Temporary folders for patient data, which do not outlive the command that needed them."""

import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

_PREFIX = ".forechart-scratch-"
_LOCK, _CONTENTS = "lock", "contents"
_TERMINATION_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGQUIT") if hasattr(signal, name)]


@contextmanager
def cleanup_on_termination() -> Iterator[None]:
    """Run the `finally` blocks inside before the process ends on a signal such as SIGTERM.

    By default Python ends at once on those. A signal that the caller handles or ignores is left alone.
    """
    received: list[int] = []

    def unwind(number: int, _frame: object) -> None:
        received.append(number)
        if len(received) == 1:  # a second signal must not interrupt the cleanup
            raise SystemExit(128 + number)

    in_main_thread = threading.current_thread() is threading.main_thread()
    handled = [
        number for number in _TERMINATION_SIGNALS if in_main_thread and signal.getsignal(number) == signal.SIG_DFL
    ]
    for number in handled:
        signal.signal(number, unwind)
    try:
        yield
    finally:
        for number in handled:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """Yield an empty, owner-only folder in `parent` or the system's temporary folder, and then remove it."""
    parent = parent or Path(tempfile.gettempdir())
    _remove_abandoned(parent)
    with cleanup_on_termination():
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        try:
            with FileLock(folder / _LOCK, mode=0o600):
                (folder / _CONTENTS).mkdir(mode=0o700)
                yield folder.resolve() / _CONTENTS
        finally:
            try:
                shutil.rmtree(folder, ignore_errors=True)
            finally:  # the first signal may arrive during the removal itself
                shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned(parent: Path) -> None:
    """Remove the folders of processes that had no chance to, as after SIGKILL. A live process holds its lock."""
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):  # in use, or another user's
            if not folder.is_symlink() and (folder / _CONTENTS).is_dir():
                with FileLock(folder / _LOCK, mode=0o600).acquire(blocking=False):
                    shutil.rmtree(folder / _CONTENTS)
                shutil.rmtree(folder)
