"""Provide the bundled templates for `init`, and the simulated data and studies for `demo`."""

from importlib.resources import files
from pathlib import Path

from forechart.errors import InputError
from forechart.study.section import suggestion

TEMPLATES = ("icd-forecast", "ipv-screen", "outcome", "labels", "service", "condition")
DEMO_PATIENTS = {"forecast": 800, "screen": 6000}
_DEMO_SEED = 7


def template(name: str) -> str:
    """Return the text of one of `TEMPLATES`."""
    if name not in TEMPLATES:
        raise InputError(f"No template is named '{name}'.", suggestion(name, [*TEMPLATES]))
    return _read_bundled(name)


def _read_bundled(name: str) -> str:
    return (files(__package__) / "studies" / f"{name}.toml").read_text(encoding="utf-8")


def write_new(path: Path, text: str) -> None:
    """Write a text file, and refuse to overwrite one that exists."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise InputError(f"{path} already exists.", "Move it, or give another name with --out.") from None


def simulate_demo(name: str, out: Path, patients: int | None = None) -> Path:
    """Write a demo's data and study into the folder that will hold its run, and return the study's path."""
    from forechart.pipeline.folder import claimed
    from forechart.storage import atomic_write, write_text
    from forechart.synthetic.community import simulate_community
    from forechart.synthetic.hospital import simulate_hospital

    with claimed(out, "run") as folder:
        is_in_use = folder.manifest["steps"] or (out / "data").exists()
        if is_in_use and not folder.manifest.get("demo"):
            raise InputError(f"{out} holds a run that is no demo.", "Give --out a new or empty folder.")
        folder.record(demo=name)
        with atomic_write(out / "data") as draft:
            simulate = simulate_hospital if name == "forecast" else simulate_community
            simulate(draft, patients or DEMO_PATIENTS[name], _DEMO_SEED)
        write_text(out / "study.toml", _read_bundled(f"demo-{name}"))
    return out / "study.toml"
