"""Find the files that a study names."""

from pathlib import Path

from forechart.reading.files import find_table


def matching_files(folder: Path, pattern: str) -> list[Path]:
    """List the files that a pattern names, trying it as a path, then as a glob, then as a table's name."""
    if (folder / pattern).is_file():
        return [folder / pattern]
    paths = []
    if not Path(pattern).is_absolute():
        paths = sorted(path for path in folder.glob(pattern or ".") if path.is_file())
    return paths or find_table(folder, pattern)
