"""Read FHIR R4, as bulk NDJSON or as Bundles. The service reads charts with the same code."""

from collections.abc import Callable, Iterable, Sequence

from forechart.errors import InputError
from forechart.progress import step
from forechart.sources.context import Files, SourceContext
from forechart.sources.fhir.documents import DELETION, FHIR_EXTENSION, Entry, read_entries
from forechart.sources.fhir.links import Links
from forechart.sources.fhir.reader import Reader
from forechart.sources.fhir.versions import Versions
from forechart.study.data import Data


def locate(data: Data) -> Files:
    """List the JSON files at any depth under the data path, which may itself be one file."""
    paths = [data.folder] if data.folder.is_file() else sorted(data.folder.rglob("*"))
    visible = (path for path in paths if path.is_file() and not path.name.startswith("."))
    files = [path for path in visible if FHIR_EXTENSION.search(path.name)]
    if not files:
        raise InputError(
            f"{data.folder} has no .ndjson or .json file.",
            "Point the data path at a bulk export or at Bundles.",
        )
    return {"resources": files}


def read(context: SourceContext) -> None:
    """Write the resources in all files to the timeline."""

    empty_files = set()

    def all_entries() -> Iterable[Entry]:
        with step("Reading resources", len(context.files["resources"])) as advance:
            for path in context.files["resources"]:
                is_empty = True
                for entry in read_entries(path, context.data.encoding):
                    is_empty = False
                    yield entry
                if is_empty:
                    empty_files.add(path)
                advance(1)

    read_resources(context, all_entries)
    if empty_files:
        context.ledger.table("files").read = len(context.files["resources"])
        context.ledger.table("files").warn("hold no resource", len(empty_files), "Check that the export is whole.")


def read_resources(context: SourceContext, entries: Callable[[], Iterable[Entry]]) -> None:
    """Write resources to the timeline.

    `entries` is called to find the current versions and resolve references, and again to read.
    """
    context.ledger.assume(
        "Facts are known at `issued`, `recordedDate`, `authoredOn`, `authored`, `dateAsserted` or a document's `date`, "
        "else at their own time. A corrected one is known from `meta.lastUpdated`.",
        "Procedures, and conditions other than a problem list's, wait for their encounter's end.",
        "A partial date is known at its period's end.",
    )
    versions = Versions()
    links = Links(versions.watching(entries()), context.data.encounter_types)
    if not versions.all_are_current:
        links = Links(versions.current(entries()), context.data.encounter_types)
    _read_all(Reader(context, links, versions), entries())


def read_chart(context: SourceContext, chart: Sequence[Entry]) -> None:
    """Write one patient's resources to the timeline as `read_resources` does, but faster.

    Most of the time would go on each batch's fixed cost, so events are one batch, and are not counted by their type.
    """
    keys = [(entry.type, entry.id) for entry in chart if entry.id]
    if len(set(keys)) < len(keys) or any(entry.type == DELETION for entry in chart):
        read_resources(context, lambda: chart)
    else:
        _read_all(Reader(context, Links(chart, context.data.encounter_types), Versions(), "a resource"), chart)


def _read_all(reader: Reader, entries: Iterable[Entry]) -> None:
    for position, entry in enumerate(entries):
        reader.add(entry, position)
    reader.flush()
