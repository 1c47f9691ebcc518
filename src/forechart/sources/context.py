"""Give each source format its files and conventions, and apply the rules that all share to what it adds."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import polars as pl

from forechart.cluster import current_client
from forechart.codes.systems import ICD_SYSTEMS, system_of
from forechart.codes.validity import fault_of
from forechart.errors import StudyError
from forechart.progress import step
from forechart.reading import ColumnSpec, Conventions, Rows, Table, read_rows
from forechart.reading.column import MISSING
from forechart.reading.files import unused_columns
from forechart.reading.sql.source import SqlTable
from forechart.reading.subjects import UNTIDY_ID, subject_column
from forechart.sources.facts import UNKNOWN_SEXES, note_columns, sexes
from forechart.sources.renaming import rename_codes, rename_events, with_renamed_reports
from forechart.sources.results import NO_VALUE, has_value, with_known_at
from forechart.sources.visits import as_icu_stays, count_classes
from forechart.study.data import Data
from forechart.study.section import suggestion
from forechart.timeline import Ledger, TableAccount, TimelineWriter
from forechart.timeline.attributes import STANDARD_COLUMNS, attribute_name
from forechart.timeline.schema import STAY_KEY

Files = dict[str, list[Path]]  # the files of each table
SqlTables = dict[str, list[SqlTable]]

_NO_ATTRIBUTE = [word for word in MISSING if word != "None"]  # as an insurance or a religion, that is a value
_MAX_QUOTED_CODE_CHARACTERS = len("ICD10PCS/0123456.789")  # a longer one may be anyone's words


@dataclass(frozen=True)
class SourceContext:
    """The study's data settings, the files that were found, and the writer of the timeline."""

    data: Data
    files: Files
    writer: TimelineWriter
    sql_tables: SqlTables = field(default_factory=dict)
    subjects: pl.Series | None = None  # if only these are read
    subject_columns: Sequence[str] = ()  # the further columns of the subjects that the study names
    dictionary: dict[str, str] = field(default_factory=dict)  # the data's own name for each code
    _icd_codes: Counter[tuple[str, str]] = field(default_factory=Counter)  # rows by table and code

    @property
    def ledger(self) -> Ledger:
        return self.writer.ledger

    @property
    def conventions(self) -> Conventions:
        return Conventions.of(self.data, self.ledger)

    @property
    def uses_workers(self) -> bool:
        return current_client() is not None

    def fork(self, dictionary: dict[str, str]) -> "SourceContext":
        """Return a context for another process, with no files and an empty writer. `merge` takes it back."""
        data = self.data.model_copy(update={"url": "(left out)"}) if self.data.url else self.data  # for its password
        return SourceContext(data, {}, self.writer.fork(), {}, self.subjects, self.subject_columns, dictionary)

    def merge(self, fork: "SourceContext") -> None:
        self.writer.merge(fork.writer)
        self.dictionary.update(fork.dictionary)
        self._icd_codes.update(fork._icd_codes)

    def parts_of(self, table: str) -> Sequence[Table]:
        """Return a table's files, or what it is read through SQL as. An absent table has none."""
        return self.files.get(table) or self.sql_tables.get(table, [])

    def rows(self, table: str, required: Sequence[str], optional: Sequence[str] = ()) -> Iterator[Rows]:
        """Yield the named columns of a table in batches."""
        return self.rows_by_spec(table, fixed_columns(required, optional))

    def rows_by_spec(self, table: str, spec: ColumnSpec) -> Iterator[Rows]:
        """Yield batches from all of a table's files, and show the progress. An absent table yields nothing."""
        if parts := self.parts_of(table):
            with step(f"Reading {table}") as advance:
                for rows in read_rows(parts, spec, self.conventions, table, self.subjects):
                    yield self.checked(rows, spec)
                    advance(rows.frame.height)

    def checked(self, rows: Rows, spec: ColumnSpec) -> Rows:
        """Return a batch, or raise an InputError if it is a database's and has ids that could not be looked up."""
        if self.data.url and self.subjects is None:
            _refuse_untidy_ids(rows, spec)
        return rows

    def with_attributes(self, table: str, spec: ColumnSpec) -> ColumnSpec:
        """Return `spec` with the subjects' further columns that the study names, and offer the table's others."""
        self.offer_attributes(self.unused_columns(table, spec))
        further = {f"(column {name})": [name] for name in self.attribute_names if not spec.asks_for(name)}
        return replace(spec, optional=[*spec.optional, *further], aliases={**spec.aliases, **further})

    def attribute_cells(self, rows: Rows) -> dict[str, pl.Series]:
        """Read those of a batch's columns that the study names as further columns of the subjects."""
        wanted = self.attribute_names
        return {
            written: rows.column(column).text(_NO_ATTRIBUTE).str.replace(r"^(-?\d+)\.0$", "$1")
            for column, written in rows.headers.items()
            if attribute_name(written) in wanted
        }

    def unused_columns(self, table: str, spec: ColumnSpec) -> list[str]:
        """List the columns of a table's first part that `spec` does not ask for."""
        if paths := self.files.get(table):
            return unused_columns(paths[0], spec, self.data.encoding)
        for part in self.sql_tables.get(table, [])[:1]:
            used = spec.locate(part.header, part.label).values()
            return [name for position, name in enumerate(part.header) if position not in used]
        return []

    @property
    def attribute_names(self) -> list[str]:
        """The subjects' columns that are wanted beside the standard ones, each as `attribute_name` writes it."""
        names = dict.fromkeys(map(attribute_name, self.subject_columns))
        return [name for name in names if name not in (*STANDARD_COLUMNS, attribute_name("subject_id"))]

    def offer_attributes(self, names: Iterable[str]) -> None:
        """Record which further columns the subjects have, so that a misspelt one can be told from an empty one."""
        self.writer.coverage.add_subject_columns(names)

    def add_attributes(self, table: str, subject_ids: pl.Series, columns: Mapping[str, pl.Series]) -> None:
        """Add those of these further columns of the subjects that the study names."""
        self.offer_attributes(columns)
        for written, values in columns.items():
            if (name := attribute_name(written)) in self.attribute_names:
                attributes = pl.DataFrame({"subject_id": subject_ids, "value": values}).with_columns(name=pl.lit(name))
                self.writer.add_attributes(table, attributes)

    def add_first_attributes(self, table: str, batches: Sequence[pl.DataFrame]) -> None:
        """Add the further columns of each subject's first row, from batches of `subject_id`, `time` and those."""
        if batches:
            rows = pl.concat(batches, how="diagonal")
            first = rows.sort("time", *rows.drop("time").columns, nulls_last=True).unique("subject_id", keep="first")
            self.add_attributes(table, first["subject_id"], first.drop("subject_id", "time").to_dict())

    def describe(self, codes: pl.DataFrame) -> None:
        """Add entries of a dictionary table, before the events that they describe."""
        entries = codes.select("code", "description").drop_nulls().unique()
        # Redaction reads descriptions, so each must follow its code to a new name.
        self.writer.describe(entries.with_columns(code=rename_codes(entries["code"], self.data.rename, Ledger())))
        self.dictionary.update(entries.sort("description", descending=True).iter_rows())

    def with_known_at(self, table: str, events: pl.DataFrame) -> pl.DataFrame:
        """Fill in when the events were known, as `results.with_known_at` does."""
        events = with_renamed_reports(events, self.data.rename)
        return with_known_at(events, self.data, self.ledger.table(table), self.dictionary)

    def add_events(self, table: str, events: pl.DataFrame) -> None:
        """Add a batch of a table's events, and count its ICD codes and its measurements that have no value."""
        if "numeric_value" in events.columns and "text_value" in events.columns:
            self.ledger.table(table).remark(
                NO_VALUE, events.select((pl.col("kind").is_in(["lab", "vital"]) & ~has_value()).sum()).item()
            )
        events = rename_events(events, self.data, self.ledger.table(table), self.ledger)
        icd_codes = events["code"].filter(events["code"].str.starts_with("ICD"))
        for code, rows in icd_codes.value_counts().iter_rows():
            self._icd_codes[table, code] += rows
        self.writer.add_events(table, events)

    def add_notes(self, table: str, notes: pl.DataFrame) -> None:
        """Add a batch of a table's notes, which have a `note_type` in place of a code."""
        events = notes_as_events(notes, self.data.summary_types, self.ledger.table(table))
        self.count_note_types(events["note_type"], events["code"])
        self.writer.add_events(table, rename_events(events, self.data, self.ledger.table(table), self.ledger))

    def add_stays(self, table: str, stays: pl.DataFrame) -> None:
        """Add a batch of a table's stays, each with its class as it was `written`. One that `is_icu` is both kinds."""
        self.writer.add_stays(table, count_classes(stays, table, self.ledger))
        if "is_icu" in stays.columns and stays["is_icu"].any():
            self.writer.add_icu_stays(table, as_icu_stays(stays.filter("is_icu").drop_nulls([*STAY_KEY, "start"])))

    def count_note_types(self, written: pl.Series, codes: pl.Series) -> None:
        self.ledger.count_mappings("note type", written, codes.str.strip_prefix("NOTE/"))

    def count_systems(self, written: pl.Series, codes: pl.Series) -> None:
        """Count how each code system was written, and how it was read."""
        pairs = (
            pl.DataFrame({"written": written.cast(pl.String), "code": codes})
            .drop_nulls("code")
            .group_by(pl.all())
            .len()
        )
        systems = pairs.group_by("written", system_of(pl.col("code")).fill_null("no system")).agg(pl.col("len").sum())
        for row in systems.iter_rows():
            self.ledger.count_mapping("code system", *row)

    def read_sexes(self, table: str, *written: pl.Series) -> pl.Series:
        """Read each subject's sex from the first of these columns that says it, and count how it was read."""
        columns = [column.cast(pl.String) for column in written]
        deciding = (pl.when(sexes(column).is_not_null()).then(column) for column in columns)
        chosen = pl.select(pl.coalesce(*deciding, *columns)).to_series()
        sex = sexes(chosen)
        is_not_understood = (sex.is_null() & ~chosen.str.to_lowercase().is_in(UNKNOWN_SEXES)).fill_null(False)
        read_as = pl.when(is_not_understood).then(pl.lit("not understood")).otherwise(sex.fill_null("unknown"))
        self.ledger.count_mappings("sex", chosen, pl.select(read_as).to_series())
        self.ledger.table(table).warn(
            "sexes were not understood, and are read as unknown",
            is_not_understood.sum(),
            "`forechart check` lists them.",
        )
        return sex

    def count_icd_faults(self) -> None:
        """Count the ICD codes that cannot be right, under their likely cause. They are kept as they were written."""
        for (table, code), rows in sorted(self._icd_codes.items()):
            if code.partition("/")[0] not in ICD_SYSTEMS or not (fault := fault_of(code)):
                continue
            if fault.advice:
                self.ledger.table(table).warn(fault.remark, rows, fault.advice)
                quoted = code if len(code) <= _MAX_QUOTED_CODE_CHARACTERS else "(a longer text)"
                self.ledger.count_mapping("doubtful ICD code", quoted, fault.name.lower().replace("_", " "), rows)
            else:
                self.ledger.table(table).remark(fault.remark, rows)


def fixed_columns(required: Sequence[str], optional: Sequence[str] = ()) -> ColumnSpec:
    """Return the columns of a table whose format fixes their names."""
    return ColumnSpec(required, optional, can_be_renamed=False)


def _refuse_untidy_ids(rows: Rows, spec: ColumnSpec) -> None:
    """Refuse a database's ids that could not be looked up, as a worklist would then silently miss their rows."""
    from forechart.reading.sql.database import escapes_lookup

    column = subject_column(spec)
    if column and rows.frame.schema[column] == pl.String and rows.frame[column].str.contains(UNTIDY_ID).any():
        rows.column(column).refuse(
            escapes_lookup(rows.frame[column], rows.ids(column)),
            "ids are stored with padding or punctuation, so they cannot be looked up",
            "Tidy them in a query or a view, as with TRIM.",
        )


def notes_as_events(notes: pl.DataFrame, summary_types: Sequence[str], account: TableAccount) -> pl.DataFrame:
    """Turn notes, which have a `note_type` in place of a code, into events. Empty ones are dropped and counted."""
    notes = notes.with_columns(kind=pl.lit("note"), **note_columns(notes["note_type"], summary_types))
    return account.drop(notes, pl.col("text_value").is_null(), "no text")


def tables_to_read(data: Data, names: Sequence[str]) -> list[str]:
    """Return the format's tables that the study does not skip. Raise a StudyError if it skips one that is not read."""
    known = [name.lower() for name in names]
    skipped = [name.lower() for name in data.skip_tables]
    for name in skipped:
        if name not in known:
            raise StudyError(f"skip_tables: '{name}' is not read from {data.format}.", suggestion(name, known))
    return [name for name in names if name.lower() not in skipped]


def warn_of_numeric_icd9(rows: Rows, column: str, codes: pl.Series) -> None:
    """Warn of ICD-9 codes in a column of numbers, where even one that exists may once have had more zeros."""
    if rows.column(column).values.dtype.is_numeric():
        rows.account.warn(
            "ICD-9 codes are stored as numbers, which keep no leading or trailing zeros",
            codes.str.starts_with("ICD9").sum(),
            "So 03.31 reads as 33.1. Export the codes as text.",
        )
