"""Read FHIR R4, as bulk NDJSON or as Bundles. The service reads charts with the same code."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from forechart.errors import InputError
from forechart.progress import step
from forechart.sources.context import Files, SourceContext
from forechart.sources.fhir.documents import DELETION, FHIR_EXTENSION, Entry, in_batches, read_entries
from forechart.sources.fhir.links import LinkIndex, Links
from forechart.sources.fhir.reader import Reader
from forechart.sources.fhir.versions import Mention, Versions, mention_in
from forechart.sources.workers import map_batches
from forechart.study.data import Data

Result = TypeVar("Result")
Batch = Callable[[], Iterable[Entry]]  # parses some of an export's entries, in any process
_Numbered = Iterable[tuple[int, Entry]]  # entries, each after a position that orders it among all
_POSITIONS_PER_BATCH = 2**32


class _FirstPass(NamedTuple):
    """What the first pass finds in a batch."""

    mentions: list[Mention]
    links: LinkIndex
    sources: set[str]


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
    paths, encoding = context.files["resources"], context.data.encoding

    def with_progress() -> Iterator[Path]:
        with step("Reading resources", len(paths)) as advance:
            for path in paths:
                yield path
                advance(1)

    def batches() -> Iterator[Batch]:
        return (partial(read_entries, parts, encoding) for parts in in_batches(with_progress(), encoding))

    sources = _read_batches(context, batches)
    if empty_files := sum(str(path) not in sources for path in paths):
        context.ledger.table("files").read = len(paths)
        context.ledger.table("files").warn("hold no resource", empty_files, "Check that the export is whole.")


def read_resources(context: SourceContext, entries: Batch) -> None:
    """Write resources to the timeline. `entries` is called once for each pass over them."""
    _read_batches(context, lambda: [entries])


def _read_batches(context: SourceContext, batches: Callable[[], Iterable[Batch]]) -> set[str]:
    """Find the current versions and resolve references, and then read. Return the sources that held a resource."""
    _describe_coverage(context)
    context.ledger.assume(
        "Facts are known at `issued`, `recordedDate`, `authoredOn`, `authored`, `dateAsserted` or a document's `date`, "
        "else at their own time. A corrected one is known from `meta.lastUpdated`.",
        "Procedures, and conditions other than a problem list's, wait for their encounter's end.",
        "A partial date is known at its period's end.",
    )
    versions, sources = Versions(), set[str]()

    def surveyed_indexes() -> Iterator[LinkIndex]:
        for survey in _map(context, _survey, batches()):
            versions.add(survey.mentions)
            sources.update(survey.sources)
            yield survey.links

    links = Links(surveyed_indexes(), context.data.encounter_types)
    if versions.all_are_current:
        versions = Versions()  # which says the same, and is far smaller
    else:
        links = Links(_map(context, partial(_index_current, versions), batches()), context.data.encounter_types)
    list(_map(context, partial(_read_all, links, versions), batches()))
    return sources


def read_chart(context: SourceContext, chart: Sequence[Entry]) -> None:
    """Write one patient's resources to the timeline as `read_resources` does, but faster.

    Most of the time would go on each batch's fixed cost, so events are one batch, and are not counted by their type.
    """
    keys = [(entry.type, entry.id) for entry in chart if entry.id]
    if len(set(keys)) < len(keys) or any(entry.type == DELETION for entry in chart):
        read_resources(context, lambda: chart)
    else:
        _describe_coverage(context)
        links = Links([LinkIndex(chart, context.data.encounter_types)], context.data.encounter_types)
        _read_all(links, Versions(), context, enumerate(chart), events_table="a resource")


def _describe_coverage(context: SourceContext) -> None:
    coverage = context.writer.coverage
    coverage.deaths_fix = "Export each Patient's deceasedDateTime, or each Encounter's dischargeDisposition."
    coverage.icu_stays_fix = 'Name the class of their encounters under [data]: encounter_types = { ACUTE = "icu" }.'


def _map(
    context: SourceContext, work: Callable[[SourceContext, _Numbered], Result], batches: Iterable[Batch]
) -> Iterator[Result]:
    """Make one pass over the export, on the cluster if there is one."""

    def parse(own_context: SourceContext, numbered: tuple[int, Batch]) -> Result:
        number, batch = numbered
        return work(own_context, enumerate(batch(), number * _POSITIONS_PER_BATCH))

    return map_batches(context, parse, enumerate(batches))


def _survey(context: SourceContext, entries: _Numbered) -> _FirstPass:
    mentions, sources = [], set()

    def watched() -> Iterator[Entry]:
        for position, entry in entries:
            sources.add(entry.source)
            if mention := mention_in(entry, position):
                mentions.append(mention)
            yield entry

    return _FirstPass(mentions, LinkIndex(watched(), context.data.encounter_types), sources)


def _index_current(versions: Versions, context: SourceContext, entries: _Numbered) -> LinkIndex:
    current = (entry for position, entry in entries if not versions.reason_to_drop(entry, position))
    return LinkIndex(current, context.data.encounter_types)


def _read_all(
    links: Links, versions: Versions, context: SourceContext, entries: _Numbered, events_table: str | None = None
) -> None:
    reader = Reader(context, links, versions, events_table)
    for position, entry in entries:
        reader.add(entry, position)
    reader.flush()
