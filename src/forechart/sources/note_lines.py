"""Join the notes that a table splits over numbered lines, in whatever order and batches those come."""

from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import polars as pl

from forechart.errors import InputError
from forechart.reading import Rows
from forechart.reading.column import BLANKS
from forechart.reading.markup import plain_notes
from forechart.reading.rows import MAX_NOTE_CHARACTERS
from forechart.timeline import TableAccount
from forechart.timeline.schema import NEVER

_BUFFER_BYTES = 64 * 2**20
_SAVING_TIME = timedelta(minutes=1)  # lines that are stamped this close together were saved as one
_BUCKETS = 2**16
_ROW_GROUPS_PER_FILE = 128
_NOTE_KEY = ["subject_id", "note_id"]


def has_lines(rows: Rows) -> bool:
    """Check whether the rows are lines of notes. Warn if they seem to be, but nothing says of which note."""
    if rows.has("line") and not rows.has("note_id"):
        rows.account.warn(
            "rows have a line number above 1 but no note_id, and are read as notes of their own",
            (rows.text("line").cast(pl.Float64, strict=False) > 1).sum(),
            'To join them, name the column that tells their note: columns = { note_id = "..." }.',
        )
    return rows.has("line") and rows.has("note_id")


def line_columns(rows: Rows) -> dict[str, pl.Series]:
    """Return each line's note, number and text. The text is not stripped, as a line may end in a space."""
    numbers = rows.numbers("line")
    rows.column("line").refuse(
        (numbers != numbers.floor()).fill_null(True) & rows.text("line").is_not_null(),
        "line numbers are not whole numbers",
        "Number each note's lines 1, 2, 3 and so on.",
    )
    note_ids = rows.ids("note_id")
    rows.column("note_id").refuse(
        note_ids.is_null() & (numbers > 1), "lines name no note", "Give every line its note's id."
    )
    return {"note_id": note_ids, "line": numbers, "text_value": rows.column("text").text(BLANKS, strip=False)}


class LineBuffer:
    """Collects the lines of a table's notes, and gives them back in batches that each hold whole notes.

    Lines that do not fit in memory wait in `folder`, if there is one. Each file there is sorted by a hash of the
    note, so that a range of hashes is cheap to read back from all of them.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._buffer: list[pl.DataFrame] = []
        self._files: list[Path] = []
        self._buffered_bytes = self._spilled_bytes = 0.0

    def add(self, lines: pl.DataFrame) -> None:
        self._buffer.append(lines)
        self._buffered_bytes += lines.estimated_size()
        if self._folder and self._buffered_bytes > _BUFFER_BYTES:
            self._spill(self._folder)

    def batches(self) -> Iterator[pl.DataFrame]:
        """Yield the lines, and then delete the files that they waited in."""
        if self._folder and self._files and self._buffer:
            self._spill(self._folder)
        if self._buffer:
            yield pl.concat(self._buffer)
        if self._files:
            width = max(int(_BUCKETS * _BUFFER_BYTES / self._spilled_bytes), 1)
            for first in range(0, _BUCKETS, width):
                is_in_range = (pl.col("bucket") >= first) & (pl.col("bucket") < first + width)
                yield pl.scan_parquet(self._files, glob=False).filter(is_in_range).drop("bucket").collect()
        for path in self._files:
            path.unlink()

    def _spill(self, folder: Path) -> None:
        lines = pl.concat(self._buffer).with_columns(bucket=pl.struct(_NOTE_KEY).hash(0) % _BUCKETS).sort("bucket")
        path = folder / f"staged-lines-{len(self._files)}"
        lines.write_parquet(path, compression="lz4", row_group_size=lines.height // _ROW_GROUPS_PER_FILE + 1)
        self._files.append(path)
        self._spilled_bytes += self._buffered_bytes
        self._buffer, self._buffered_bytes = [], 0


def numbered_notes(lines: pl.DataFrame) -> pl.DataFrame:
    """Sort the lines, number their `note`, and give each its note's type, which only the first line may state.

    A row with no note_id is a note of its own.
    """
    key = pl.col(_NOTE_KEY)
    starts_note = pl.any_horizontal((key != key.shift()).fill_null(True))
    numbered = lines.sort(*_NOTE_KEY, "line", "note_type").with_columns(note=starts_note.cum_sum())
    first_type = pl.col("note_type").drop_nulls().first().over("note")
    return numbered.with_columns(first_type, pl.col("is_ignored").any().over("note"))


def join_lines(lines: pl.DataFrame, separator: str, table: str, account: TableAccount) -> pl.DataFrame:
    """Make one row of each numbered note, or of each version of one that gained lines later."""
    lines = _without_repeats(lines, table, account)
    line = pl.col("line")
    notes = (
        _in_versions(lines)
        .group_by("note", "version", maintain_order=True)
        .agg(
            pl.col("subject_id", "stay_id", "file", "note_type", "code", "withdrawn_at").drop_nulls().first(),
            pl.col("time").min(),
            pl.col("known_at", "had_placeholder").max(),
            pl.col("text_value").str.join(separator).str.strip_chars(),
            has_gap=(line.min() > 1) | (line.max() - line.min() >= pl.len()),
        )
    )
    account.remark("lines were joined to the line before them", lines.height - notes["note"].n_unique())
    account.remark("notes gained lines later, and are read as they stood at each time", (notes["version"] == 1).sum())
    account.warn("notes lack some of their lines", notes["has_gap"].sum(), "Check that the export is whole.")
    texts = plain_notes(notes["text_value"].replace("", None), account)
    if too_long := (texts.str.len_chars() > MAX_NOTE_CHARACTERS).sum():
        raise InputError(
            f"{table}: {too_long} notes have more than {MAX_NOTE_CHARACTERS:,} characters once their lines are joined.",
            "Check the column note_id, and remove embedded attachments.",
        )
    return notes.with_columns(texts, is_extra=pl.col("version") > 0).drop("note", "version", "has_gap")


def _in_versions(lines: pl.DataFrame) -> pl.DataFrame:
    """Repeat each line for every `version` of its note that has it. A version is withdrawn when the next is known.

    Waiting for a note's last line instead would let an addendum change an earlier prediction.
    """
    shown_at = pl.col("known_at").cum_max().forward_fill().over("note")
    is_addition = (pl.col("shown_at") - _SAVING_TIME > pl.col("shown_at").shift()).fill_null(False)
    lines = lines.with_columns(shown_at=shown_at).with_columns(added_in=is_addition.cum_sum().over("note"))
    versions = (
        lines.group_by("note", version="added_in")
        .agg(pl.col("shown_at").max())
        .sort("note", "version")
        .select("note", "version", withdrawn_at=pl.col("shown_at").shift(-1).over("note").replace(NEVER, None))
    )
    return lines.join(versions, on="note", maintain_order="left_right").filter(pl.col("added_in") <= pl.col("version"))


def _without_repeats(lines: pl.DataFrame, table: str, account: TableAccount) -> pl.DataFrame:
    """Of the copies of a line, keep the one that was known first. Raise an InputError if their texts differ."""
    key, text = pl.col("note", "line"), pl.col("text_value")
    lines = lines.sort("note", "line", "known_at", "time", "stay_id", nulls_last=True)
    is_repeat = pl.all_horizontal(key.eq_missing(key.shift()))
    if conflicts := lines.select((is_repeat & text.ne_missing(text.shift())).sum()).item():
        raise InputError(
            f"{table}: {conflicts} lines have the same note_id and line number as another, but a different text.",
            'If notes have versions, name the column that tells those apart: columns = { note_id = "..." }.',
        )
    return account.drop(lines, is_repeat, "repeats a line of its note")
