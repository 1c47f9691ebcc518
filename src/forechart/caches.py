"""Finds a place for the libraries' caches when the home folder cannot be written, as on a locked-down server.

They hold compiled code, a list of fonts and an encoder's weights, and never patient data. Without a place, numba
refuses to import a cached function and matplotlib looks for its fonts again in every process.
"""

import atexit
import os
import shutil
import stat
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

_PREFIX = "forechart-cache-"


def redirect_unwritable_caches() -> None:
    """Point numba and matplotlib to `spare_folder`, if they have nowhere to write and the user has named no place."""
    has_cache, has_config = _is_writable("XDG_CACHE_HOME", ".cache"), _is_writable("XDG_CONFIG_HOME", ".config")
    if not has_cache and not os.environ.get("NUMBA_CACHE_DIR"):
        os.environ["NUMBA_CACHE_DIR"] = str(spare_folder() / "numba")
        if numba := sys.modules.get("numba"):  # it read its settings when the caller imported it
            numba.config.reload_config()
    if not (has_cache and has_config) and not os.environ.get("MPLCONFIGDIR"):
        os.environ["MPLCONFIGDIR"] = str(spare_folder() / "matplotlib")


def _is_writable(variable: str, default: str) -> bool:
    return can_write(Path(os.environ.get(variable) or f"~/{default}"))


def can_write(folder: Path) -> bool:
    """Return whether a folder can be written to, or else made."""
    try:
        folder = folder.expanduser()
    except RuntimeError:  # the user has no home
        return False
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    return os.access(nearest, os.W_OK | os.X_OK) and nearest.is_dir()


def usable_folder(usual: str) -> Path:
    """Return a library's usual cache folder if it can be written to, and otherwise `spare_folder`."""
    return Path(usual).expanduser() if can_write(Path(usual)) else spare_folder()


@cache
def spare_folder() -> Path:
    """Return the user's own folder within the temporary one, which lasts from one command to the next.

    What lies there is run as code. So if someone else could have written to it, a new one serves until exit.
    """
    with suppress(OSError, AttributeError):  # Windows has no user ids
        folder = Path(tempfile.gettempdir()) / f"{_PREFIX}{os.getuid()}"
        folder.mkdir(mode=0o700, exist_ok=True)
        found = folder.lstat()
        if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o077:
            return folder
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
