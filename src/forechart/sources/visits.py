"""Recognise the classes of visit, in the spellings of HL7, OMOP, PCORnet and hospitals' own systems."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import polars as pl

from forechart.study.cell_values import value_key
from forechart.timeline import Ledger
from forechart.timeline.ledger import BLANK, VISIT_CLASS
from forechart.timeline.schema import UNCLASSIFIED
from forechart.timeline.staging import IGNORED

_FILLER_WORDS = re.compile(r"\b(visit|encounter|patient class|care|services?|department|dept|room|stay|procedure)\b")
_EMERGENCY_THEN_INPATIENT = "erip ei emergencyandinpatient emergencytoinpatient edtoinpatient edtohospadmission"
_NAMES = {
    "inpatient": (
        "inpatient inpt ip imp i acute nonac inpatientacute inpatientnonacute inpatienthospital hospitalinpatient "
        "hospital admission hospitaladmission admitted hospitalization hospitalisation icu intensive critical "
        f"observation obs obsenc os ss short 32485007 {_EMERGENCY_THEN_INPATIENT}"
    ),
    "emergency": (
        "emergency ed er e emer emerg ae accidentandemergency emergencyhospital urgent urgentfacility "
        "outpatientemergency 50849002 4525004"
    ),
    "outpatient": (
        "outpatient outpt op o amb av oa ambulatory otherambulatory clinic office outpatienthospital "
        "hospitaloutpatient ambulatorysurgicalcenter ambulatorysurgery wellness recurringpatient r prenc "
        "preadmission preadmit p appointment supportop hov "
        "telehealth telemedicine th vr virtual video hh home homehealth fld field laboratory pharmacy 371883000"
    ),
    IGNORED: "telephone phone letter ordersonly refill patientmessage noshow canceled cancelled erroneous",
}
_TYPE_BY_NAME = {name: stay_type for stay_type, names in _NAMES.items() for name in names.split()}
ICU = "icu"  # as a study may map a class; such a stay is inpatient
_ICU_NAME = re.compile(r"\b([a-z]{0,3}icu|ccu|itu)\b|(intensive|critical|coronary) care|^(intensive|critical)$")
_NO_ICU = re.compile(r"\b(non|not|no|pre|post)\b|step.?down|intermediate|outreach|follow|consult|clinic")
NO_STAY, OPEN = "no stay", "open"
_DID_NOT_TAKE_PLACE = (
    r"(?i)no.?show|did not attend|^dna$|cancel|^(re)?scheduled|booked|planned|pending( admi.*)?$|pre.?admi|error|"
    r"deleted|void"
)
_STILL_THERE = r"(?i)in.?progress|in.?house|^open|^still|^active|^admitted$|^arrived|^current|triaged|on.?leave"
_ANY_HOSPITAL_VISIT = re.compile(r"hospital.(encounter|visit)", re.IGNORECASE)  # as Epic calls even an X-ray


class VisitClass(NamedTuple):
    """How a visit's class was written, and how it is read."""

    written: str | None
    stay_type: str
    began_in_emergency: bool = False
    is_icu: bool = False


@lru_cache(maxsize=4096)
def _key(name: str) -> str:
    if _ANY_HOSPITAL_VISIT.fullmatch(name):
        return ""
    return re.sub(r"[\W_]", "", _FILLER_WORDS.sub("", name.lower().replace("_", " ")))


@lru_cache(maxsize=4096)
def names_an_icu(name: str) -> bool:
    """Check whether a class of visit or a unit is intensive care, as "MICU" is and "ICU step-down" is not."""
    words = name.lower().replace("_", " ")
    return bool(_ICU_NAME.search(words)) and not _NO_ICU.search(words)


def are_icus(names: pl.Series) -> pl.Series:
    return names.is_in([name for name in names.drop_nulls().unique() if names_an_icu(name)])


class VisitClasses:
    """Classifies visits by the study's own mapping, then by a format's `standard` ids, then by the usual names."""

    def __init__(self, mapped: Mapping[str, str], standard: Mapping[str, str] | None = None) -> None:
        self._mapped = {value_key(name): stay_type for name, stay_type in mapped.items()}
        self._standard = standard or {}

    def maps(self, name: str) -> bool:
        return value_key(name) in self._mapped

    def classify(self, names: Sequence[str | None]) -> VisitClass:
        """Classify a visit by the first of its names that is known. The most telling name comes first."""
        given = [name for name in names if name]
        keys = [_key(self._standard.get(name, name)) for name in given]
        found = [(name, self._mapped.get(value_key(name))) for name in given or [BLANK]]
        found += [(name, _TYPE_BY_NAME.get(key)) for name, key in zip(given, keys, strict=True)]
        is_icu = any(names_an_icu(self._standard.get(name, name)) for name in given)
        for name, stay_type in found:
            if stay_type == ICU:
                return VisitClass(name, "inpatient", is_icu=True)
            if stay_type == "inpatient":
                is_transfer = not set(keys).isdisjoint(_EMERGENCY_THEN_INPATIENT.split())
                return VisitClass(name, stay_type, is_transfer, is_icu)
            if stay_type:
                return VisitClass(name, stay_type)
        return VisitClass(given[0] if given else None, UNCLASSIFIED, is_icu=is_icu)

    def columns(self, *names: pl.Series) -> pl.DataFrame:
        """Classify each row by these columns of names, into the columns that `count_classes` and the writer take."""
        rows = pl.DataFrame({str(position): column.cast(pl.String) for position, column in enumerate(names)})
        distinct = rows.unique()
        schema = {"written": pl.String, "stay_type": pl.String, "began_in_emergency": pl.Boolean, "is_icu": pl.Boolean}
        classes = pl.DataFrame([self.classify(row) for row in distinct.iter_rows()], schema, orient="row")
        joined = rows.join(distinct.hstack(classes), on=rows.columns, nulls_equal=True, maintain_order="left")
        return joined.select(list(schema))


def count_classes(stays: pl.DataFrame, table: str, ledger: Ledger) -> pl.DataFrame:
    """Count how the stays' `written` classes were read, and warn of those that were not. Mark those that have none."""
    ledger.count_mappings(VISIT_CLASS, stays["written"], stays["stay_type"])
    is_unclassified = stays["stay_type"] == UNCLASSIFIED
    if is_unclassified.any():
        remark = "stays have a class that is blank or not recognised, and are unclassified"
        ledger.table(table).warn(remark, is_unclassified.sum(), ledger.visit_classes_to_map())
    return stays.with_columns(has_no_class=pl.when(is_unclassified & stays["written"].is_null()).then(True))


def as_icu_stays(stays: pl.DataFrame, *, are_listed: bool = True) -> pl.DataFrame:
    """Turn stays into ICU stays. `are_listed` says whether they are among the timeline's stays too."""
    end = pl.when(~pl.col("is_open").fill_null(False)).then("end") if "is_open" in stays.columns else pl.col("end")
    return stays.select("subject_id", "start", "start_known_at", icu_stay_id="stay_id", end=end, is_listed=are_listed)


def read_statuses(statuses: pl.Series) -> pl.Series:
    """Read each stay's status as NO_STAY, as OPEN, or as leaving the stay as its times give it."""
    reading = (
        pl.when(statuses.str.contains(_DID_NOT_TAKE_PLACE))
        .then(pl.lit(NO_STAY))
        .when(statuses.str.contains(_STILL_THERE))
        .then(pl.lit(OPEN))
        .otherwise(pl.lit("as its times say"))
    )
    return pl.select(reading).to_series()
