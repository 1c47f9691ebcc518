"""Read FHIR R4, as bulk NDJSON or as Bundles. The service reads charts with the same code."""

from collections.abc import Callable, Iterable

from forechart.errors import InputError
from forechart.progress import step
from forechart.sources.context import Files, SourceContext
from forechart.sources.fhir.documents import FHIR_EXTENSION, Entry, read_entries
from forechart.sources.fhir.links import Links
from forechart.sources.fhir.reader import Reader
from forechart.study.data import Data


def locate(data: Data) -> Files:
    """List the JSON files at any depth under the data path, which may itself be one file."""
    paths = [data.path] if data.path.is_file() else sorted(data.path.rglob("*"))
    visible = (path for path in paths if path.is_file() and not path.name.startswith("."))
    files = [path for path in visible if FHIR_EXTENSION.search(path.name)]
    if not files:
        raise InputError(
            f"{data.path} has no .ndjson or .json file.",
            "Point the data path at a bulk export or at Bundles.",
        )
    return {"resources": files}


def read(context: SourceContext) -> None:
    """Write the resources in all files to the timeline."""

    def all_entries() -> Iterable[Entry]:
        with step("Reading resources", len(context.files["resources"])) as advance:
            for path in context.files["resources"]:
                yield from read_entries(path, context.data.encoding)
                advance(1)

    read_resources(context, all_entries)


def read_resources(context: SourceContext, entries: Callable[[], Iterable[Entry]]) -> None:
    """Write resources to the timeline.

    `entries` is called twice: once to resolve references, and once to read.
    """
    context.writer.ledger.assume(
        "Facts are known at `issued`, `recordedDate`, `authoredOn` or a document's `date`, else at their own time.",
        f"A lab or report with no `issued` is known {context.data.lab_delay} after its time (lab_delay).",
        (
            "A condition with no `recordedDate` is known when its encounter ends. "
            "A partial date is known at its period's end."
        ),
    )
    links = Links(entries(), context.data.encounter_types)
    reader = Reader(context, links)
    for entry in entries():
        reader.add(entry)
    reader.flush()
