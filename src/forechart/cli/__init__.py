"""The `forechart` command: arguments, printing and exit codes."""

import atexit
import errno
import gc
import os
import sys
import traceback
from typing import NoReturn

from forechart.errors import ForechartError

_OBJECTS_PER_COLLECTION = 100_000  # Python's own is 700, or 2,000 from version 3.13
_EXIT_BUG = 1
_EXIT_USER_ERROR = 2
_FULL_DISK_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# Arrow, polars, SQLite, torch and safetensors each report a full disk in their own words.
_FULL_DISK_PHRASES = (
    "no space left",
    "disk is full",
    "file too large",
    "quota exceeded",
    "disk i/o error",
    "unexpected pos",
)


def main() -> None:
    """Run the command line, and turn any exception into a message and an exit code."""
    # The libraries make about a million lasting objects as they load. Looking through them for garbage, again and again
    # and once more at exit, would take a tenth of a short command.
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    atexit.register(gc.freeze)
    from forechart.cli.commands import app

    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    try:
        app(prog_name="forechart")
    except ForechartError as error:
        _fail(error.problem, error.fix)
    except Exception as error:
        if _is_full_disk(error):
            _fail("The disk is full.", "Free some space and run the same command again. Finished steps are kept.")
        if isinstance(error, OSError):
            _fail(
                f"{error.filename or 'A file'} cannot be used: {error.strerror or type(error).__name__}.",
                "Check its path and permissions.",
            )
        # A library's message can quote a patient's data, so only the traceback is shown.
        print("".join(traceback.format_tb(error.__traceback__)), file=sys.stderr)
        if os.environ.get("FORECHART_DEBUG"):
            raise
        print(
            f"forechart failed with {type(error).__name__}. This is a bug. "
            "Set FORECHART_DEBUG=1 for its message, which may hold patient data.",
            file=sys.stderr,
        )
        sys.exit(_EXIT_BUG)


def _is_full_disk(error: Exception) -> bool:
    """Return whether an error's number or message says that a write ran out of space."""
    if isinstance(error, OSError) and error.errno in _FULL_DISK_ERRNOS:
        return True
    message = str(error).lower()
    return any(phrase in message for phrase in _FULL_DISK_PHRASES)


def _fail(problem: str, fix: str) -> NoReturn:
    """Print a problem that the user can fix, and exit."""
    print(f"Error: {problem}", file=sys.stderr)
    if fix:
        print(fix, file=sys.stderr)
    sys.exit(_EXIT_USER_ERROR)
