"""Draft the sections of notes."""

from forechart.sources.drafting import cells, names
from forechart.sources.drafting.plan import DraftSection, quoted
from forechart.sources.drafting.samples import Sample, is_named_like
from forechart.sources.drafting.timing import add_times
from forechart.study.section import GAP


def _is_surely_notes(sample: Sample) -> bool:
    return sample.is_named(names.NOTES) or bool(sample.matching([*names.TEXT[:2], *names.NOTE_TYPE[:3]]))


def holds_notes(sample: Sample) -> bool:
    """Check whether the table is one of notes, and not of results or stays with a column of comments."""
    if not sample.first(names.TEXT):
        return False
    if sample.is_named(names.NOTES) or sample.first(names.TEXT[1:2]):
        return True
    is_named_otherwise = sample.is_named("|".join([names.STAYS, names.SUBJECTS, *names.KIND_BY_TABLE.values()]))
    return not is_named_otherwise and not sample.matching([*names.NUMBER, *names.VALUE, *names.CODE[:2]])


def draft_notes(sample: Sample) -> DraftSection:
    """Draft a section of notes. Without a column of note types, the table's name is the type."""
    types = sample.matching(names.NOTE_TYPE)
    note_type = min(types, key=lambda name: sample.holds(name, cells.NUMBER), default=None)
    section = DraftSection("notes", {**sample.place, "columns": {}})
    if stay_id := sample.first(names.STAY_ID):
        section.keys["columns"]["stay_id"] = stay_id
    add_times(section, sample, is_result=True)
    if note_type:
        section.keys["columns"]["note_type"] = note_type
    else:
        section.keys["note_type"] = names.words_of(sample.title) or "note"
    section.keys["columns"]["text"] = sample.first(names.TEXT)
    note_id, line = sample.first(names.NOTE_ID), sample.first(names.LINE)
    if line:
        section.keys["columns"] |= {"note_id": note_id or GAP, "line": line}
    if line and not note_id:
        section.doubts.append(f"{quoted(line)} numbers the lines of notes, but nothing says of which note.")
    columns = section.keys["columns"]
    if is_named_like(stamp := columns.get("known_at", columns["time"]), r"create.*"):
        section.remarks.append(f"A note is rarely whole at {quoted(stamp)}. If you can, map its signing as `known_at`.")
    if not _is_surely_notes(sample):
        section.doubts.append("It has text, but nothing says that the text is from the chart.")
    return section
