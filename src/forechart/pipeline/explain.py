"""`explain`: one subject's predictions over time, or those for one note, and what drove each."""

from dataclasses import dataclass
from datetime import datetime
from os import PathLike
from pathlib import Path

import polars as pl

from forechart.errors import InputError
from forechart.pipeline.data_settings import DataLike
from forechart.pipeline.explain_note import explain_note
from forechart.pipeline.explain_subject import Request, explain_subject
from forechart.pipeline.inference import (
    ModelLike,
    MomentsLike,
    as_model,
    open_data,
)
from forechart.pipeline.label_names import check_label_count
from forechart.pipeline.outputs import check_page_path
from forechart.study.renames import RenamesLike

_LABELS_PER_SUBJECT = 5


@dataclass(frozen=True)
class Explanation:
    """The predictions for one subject or one note, with the evidence for each. Both tables are patient data.

    Attributes
    ----------
    predictions : polars.DataFrame
        For a subject, the table has the columns of `predict`, with a row for each moment's own likeliest labels or for
        the labels that you name. It also has ``score_without_top``, which is the score after the three strongest notes,
        lab draws or signals are deleted. For a note, the table has each ``label`` with its ``score`` and
        ``probability``, from the likeliest down.
    evidence : polars.DataFrame
        For a subject, each row is a piece of evidence for one moment and label, with its ``source``, ``detail`` and
        ``share``. The shares of a moment and label add up to the logit of its score. For a model with no ``explain``
        method, a share is instead the fall in the logit when that evidence is deleted. For a note, each row is a
        ``passage`` that raises a label's ``probability``, with its ``start``, ``end`` and ``share``. A label that no
        passage raises has one row, in which the passage, its offsets and its share are null.

    Examples
    --------
    >>> explained = forechart.explain("runs/first/models/trees", "hospital", "1")
    >>> explained.evidence.columns[:5]
    ['stay_id', 'prediction_time', 'label', 'modality', 'source']
    """

    predictions: pl.DataFrame
    evidence: pl.DataFrame


def explain(
    model: ModelLike,
    data: "DataLike | None" = None,
    subject: str | None = None,
    *,
    note: str | PathLike[str] | None = None,
    note_type: str | None = None,
    at: "datetime | MomentsLike | None" = None,
    labels: list[str] | None = None,
    top: int | None = None,
    out: str | PathLike[str] | None = None,
    format: str | None = None,
    timezone: str | None = None,
    rename: RenamesLike | None = None,
    encoder: str | None = None,
) -> Explanation:
    """Explain one subject's predictions, or code one note that comes with no other data.

    Parameters
    ----------
    model : Model or path
        A loaded model, or a folder such as ``runs/first/models/trees``.
    data : path or frame or dict, optional
        The data that holds the subject, in any form that `predict` accepts.
    subject : str, optional
        The subject's id.
    note : str or pathlib.Path, optional
        One note to code, in place of `data` and `subject`. Give its text as a string, or its file as a ``Path``. Each
        passage in the result is ``text[start:end]``. For a file, that text is
        ``open(path, encoding="utf-8", newline="").read()``.
    note_type : str, optional
        The note's type, which must be one that the model knows. By default, it is a discharge summary for a model of
        stay codes, and otherwise the type that the model relies on most.
    at : datetime or path or frame, optional
        One time, or a table of moments. By default, the moments are those of the last stay or the whole record. After
        the first 40, only some are explained, and always the latest.
    labels : list of str, optional
        The labels to explain. By default, each moment's likeliest labels are explained.
    top : int, optional
        How many of the likeliest labels to explain. The default is 5 for a subject and 10 for a note.
    out : path, optional
        An ``.html`` file for the patient page, which only you can read. For a note, you may instead give a ``.csv`` or
        ``.parquet`` file for the evidence.
    format, timezone, rename, encoder : optional
        As for `predict`.

    Returns
    -------
    Explanation
        The predictions, and the evidence for each.

    Examples
    --------
    >>> explained = forechart.explain("runs/first/models/mihst", "hospital", "1", out="patient.html")
    >>> explained.evidence["label"].n_unique()
    3
    >>> text = "Creatinine is rising. Acute kidney injury."
    >>> coded = forechart.explain("runs/first/models/mihst", note=text)
    >>> passages = coded.evidence.drop_nulls("passage").select("start", "end", "passage").rows()
    >>> all(text[start:end] == passage for start, end, passage in passages)
    True
    """
    if note is not None:
        of_charts = {
            "data": data,
            "subject": subject,
            "at": at,
            "format": format,
            "timezone": timezone,
            "rename": rename,
        }
        coded = explain_note(model, encoder, note, note_type, labels, top, out, of_charts)
        return Explanation(coded.predictions, coded.table())
    check_label_count(top)
    if data is None or subject is None or note_type is not None:
        raise InputError(
            "Name either a subject or a note to explain.",
            "Give --data and --subject, or give --note and perhaps --note-type.",
        )
    if out is not None:
        check_page_path(Path(out))
    model, subjects = as_model(model, encoder), pl.Series([str(subject).strip()])
    with open_data(model, data, rename, format=format, timezone=timezone) as new_data:
        if isinstance(at, datetime):
            at = pl.DataFrame({"subject_id": subjects, "prediction_time": [at]})
        table, opened = new_data.read_moments(at), new_data.read(subjects)
        if subjects[0] not in opened.subjects:
            raise InputError("That subject is not in the data.", "Write the id as the data does, leading zeros too.")
        request = Request(subjects, table, labels, top or _LABELS_PER_SUBJECT, None if out is None else Path(out))
        return Explanation(*explain_subject(opened, request))
