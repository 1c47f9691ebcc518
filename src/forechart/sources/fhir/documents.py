"""Extract resources from NDJSON files and Bundles, each with its position for error messages."""

import gzip
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

from pydantic import ValidationError

from forechart.errors import InputError
from forechart.sources.fhir.resources import RESOURCES, Resource

FHIR_EXTENSION = re.compile(r"\.(ndjson|jsonl|json)(\.gz)?$", re.IGNORECASE)
MAX_DOCUMENT_CHARACTERS = 256 * 2**20
MAX_BUNDLE_DEPTH = 8
DELETION = "deletions"  # the type of an entry that asks for a resource to be deleted
_BATCH_CHARACTERS = 16 * 2**20
_COMPRESSION_RATIO = 16
_MAX_ERROR_PATH_KEYS = 6
_RESOURCE_TYPE_SHAPE = re.compile(r"[A-Z][A-Za-z]{1,40}")


@dataclass(slots=True)  # a frozen one takes several times as long to make
class Entry:
    """One resource as raw JSON, with where it came from. It is never changed."""

    source: str
    number: int  # the line of an NDJSON file, or the entry of a Bundle
    type: str
    content: dict[str, Any]
    full_url: str = ""
    id: str = field(init=False)  # the resource's, or else that in its Bundle entry's URL, or else empty
    _parsed: Resource | None = field(default=None, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        self.id = str(self.content.get("id") or self.full_url.rpartition("/")[2].removeprefix("urn:uuid:"))

    def contained(self, resource: Resource) -> Iterator["Entry"]:
        """Yield the resources that are contained in this one."""
        for content in resource.contained:
            yield Entry(self.source, self.number, _type_name(content.get("resourceType")), content)

    def parsed(self) -> Resource:
        """Validate the JSON as its resource type. An InputError names the invalid field, but never its value."""
        try:
            self._parsed = self._parsed or RESOURCES[self.type].model_validate(self.content)
        except ValidationError as error:
            path = ".".join(str(key) for key in error.errors()[0]["loc"][:_MAX_ERROR_PATH_KEYS])
            raise InputError(
                f"{self.source}, resource {self.number}: {self.type}.{path} is not valid FHIR R4.",
                "Mend or remove it.",
            ) from None
        return self._parsed


def parse_json(text: str | bytes, place: str) -> Any:
    """Parse JSON, or raise an InputError that names the `place` that it came from."""
    try:
        return json.loads(text)
    except RecursionError:
        raise InputError(f"{place} is nested far more deeply than any FHIR resource.", "Remove it.") from None
    except ValueError:
        raise InputError(f"{place} is not valid JSON.", "Check that it is whole, and export it again.") from None


def entries(document: Any, source: str, number: int, full_url: str = "", depth: int = 0) -> Iterator[Entry]:
    """Yield a resource or, for a Bundle, the resources in it."""
    if not isinstance(document, dict):
        raise InputError(f"{source}, resource {number} is not a JSON object.", "Give FHIR resources or Bundles.")
    resource_type = document.get("resourceType")
    if resource_type != "Bundle":
        yield Entry(source, number, _type_name(resource_type), document, full_url)
        return
    bundle_entries = document.get("entry") or []
    is_well_formed = isinstance(bundle_entries, list) and all(isinstance(entry, dict) for entry in bundle_entries)
    if depth >= MAX_BUNDLE_DEPTH or not is_well_formed:
        raise InputError(
            f"{source}, resource {number}: a Bundle is malformed, or nested more than {MAX_BUNDLE_DEPTH} deep.",
            "Mend or remove it.",
        )
    for entry_number, entry in enumerate(bundle_entries, 1):
        if "request" in entry and field_of(entry, "request", "method") == "DELETE":
            deleted_at = field_of(entry, "response", "lastModified") or field_of(document, "meta", "lastUpdated")
            content = {"url": field_of(entry, "request", "url"), "meta": {"lastUpdated": deleted_at}}
            yield Entry(source, entry_number, DELETION, content)
        elif "resource" in entry:
            yield from entries(entry["resource"], source, entry_number, str(entry.get("fullUrl", "")), depth + 1)


def field_of(content: dict[str, Any], name: str, part: str) -> str:
    """Return a part of a field of raw JSON as text, which is empty if there is no such part."""
    parts = content.get(name)
    return str(parts.get(part) or "") if isinstance(parts, dict) else ""


def _type_name(resource_type: Any) -> str:
    """Return the name under which the ledger counts a resource: its type, if that looks like a FHIR type."""
    if isinstance(resource_type, str) and (resource_type in RESOURCES or _RESOURCE_TYPE_SHAPE.fullmatch(resource_type)):
        return resource_type
    return "no resourceType"


class FilePart(NamedTuple):
    """A small file, or some of a large one's JSON documents."""

    path: Path
    texts: list[tuple[int, str]] | None  # each after its line number; None for all that the file has


def in_batches(paths: Iterable[Path], encoding: str) -> Iterator[list[FilePart]]:
    """Join small files and divide large ones, into batches that can be parsed in any process."""
    batch: list[FilePart] = []
    characters = 0
    for path in paths:
        for part, size in _parts(path, encoding):
            batch.append(part)
            characters += size
            if characters >= _BATCH_CHARACTERS:
                yield batch
                batch, characters = [], 0
    if batch:
        yield batch


def _parts(path: Path, encoding: str) -> Iterator[tuple[FilePart, int]]:
    """Yield a file's parts, each with its size."""
    size = path.stat().st_size * (_COMPRESSION_RATIO if path.suffix.lower() == ".gz" else 1)
    if size <= _BATCH_CHARACTERS:
        yield FilePart(path, None), size
        return
    texts, size = [], 0
    for line_number, text in _read_texts(path, encoding):
        texts.append((line_number, text))
        size += len(text)
        if size >= _BATCH_CHARACTERS:
            yield FilePart(path, texts), size
            texts, size = [], 0
    yield FilePart(path, texts), size


def read_entries(parts: Iterable[FilePart], encoding: str) -> Iterator[Entry]:
    """Yield every resource in these parts of files."""
    for path, texts in parts:
        source = str(path)
        for line_number, text in _read_texts(path, encoding) if texts is None else texts:
            document = parse_json(text, f"{source}, line {line_number},")
            for resource in document if isinstance(document, list) else [document]:
                yield from entries(resource, source, line_number)


def _read_texts(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    """Yield the JSON documents of a file, which may be gzipped."""
    open_file = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with open_file(path, "rt", encoding=encoding) as file:
            yield from _json_texts(file, path)
    except UnicodeError:
        raise InputError(f"{path} is not {encoding} text.", "Save it as UTF-8.") from None
    except (EOFError, gzip.BadGzipFile, zlib.error):
        raise InputError(f"{path} is damaged or cut short.", "Copy or export it again.") from None


def _json_texts(file: IO[str], path: Path) -> Iterator[tuple[int, str]]:
    """Yield each JSON document's line number and text: one per line of NDJSON, and otherwise the whole file.

    A file is NDJSON if its first line is a whole JSON value, whatever its name says.
    """
    read_limit = MAX_DOCUMENT_CHARACTERS + 1
    is_first_document = True
    line_number = 0
    while line := file.readline(read_limit):
        line_number += 1
        text = line.strip("\ufeff \t\r\n")
        if not text:
            continue
        if is_first_document and not _is_json(text):
            text += "\n" + file.read(read_limit)
        is_first_document = False
        if len(text) > MAX_DOCUMENT_CHARACTERS:
            raise InputError(
                f"{path} has a resource or Bundle of over {MAX_DOCUMENT_CHARACTERS // 2**20} MB.",
                "Export it as NDJSON.",
            )
        yield line_number, text


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
