"""Recognise the standard formats by their typical files and columns."""

import re
from pathlib import Path

from forechart.sources.drafting import cells
from forechart.sources.drafting.folders import first_bytes
from forechart.sources.drafting.samples import Sample
from forechart.sources.fhir.documents import FHIR_EXTENSION

_FHIR_FILES_SAMPLED = 40
_FHIR_BYTES_SAMPLED = 2**17


def format_of_tables(samples: list[Sample]) -> tuple[str, Sample] | None:
    """Return OMOP's or MIMIC's name and its table of patients, if these tables are of one of them."""
    has_visits = any(sample.is_named("visit occurrence") for sample in samples)
    for sample in samples:
        if sample.is_named("person") and sample.first(["personid"]):
            # Cerner also has a table of that name with that id.
            if sample.first([r"genderconceptid|yearofbirth"]) or has_visits:
                return "omop", sample
        elif sample.is_named("patients") and sample.first(["subjectid"]):
            if sample.first(["anchorage"]):
                return "mimic4", sample
            if sample.first(["rowid"]) and sample.first(["dob"]):
                return "mimic3", sample
    return None


def meds_root(folder: Path, paths: list[Path]) -> Path | None:
    """Return the folder that holds a MEDS dataset's `data` and `metadata`, if there is one."""
    for root in dict.fromkeys([folder, *(path.parent.parent for path in paths if path.parent.name == "metadata")]):
        if (root / "metadata").is_dir() and next((root / "data").rglob("*.parquet"), None):
            return root
    return None


def fhir_starts(paths: list[Path]) -> list[str]:
    """Return the start of some of the files that hold FHIR resources."""
    documents = [path for path in paths if FHIR_EXTENSION.search(path.name)]
    chosen = documents[:: len(documents) // _FHIR_FILES_SAMPLED + 1]
    starts = (first_bytes(path, _FHIR_BYTES_SAMPLED).decode(errors="replace").replace("\0", "") for path in chosen)
    return [start for start in starts if '"resourceType"' in start]


def fhir_has_icd_codes(starts: list[str]) -> bool:
    return any(re.search(r'"system"\s*:\s*"[^"]*icd', start, re.IGNORECASE) for start in starts)


def omop_has_coded_stays(samples: list[Sample]) -> bool:
    """Check whether there are visits, and conditions whose source values are ICD codes."""
    source_values = [sample.rows[name] for sample in samples for name in sample.matching(["conditionsourcevalue"])]
    has_visits = any(sample.is_named("visit occurrence") and sample.rows.height for sample in samples)
    return has_visits and any(map(cells.has_icd_codes, source_values))
