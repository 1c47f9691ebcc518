"""`predict`: a saved model on new data."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

import polars as pl

from forechart.cluster import current_client, on_cluster
from forechart.errors import InputError
from forechart.notes.cache import CACHE_FILE, using_cache
from forechart.pipeline.data_settings import DataLike
from forechart.pipeline.exclusions import is_excluded, read_exclusions
from forechart.pipeline.folder import refuse_reserved
from forechart.pipeline.inference import (
    ModelLike,
    MomentsLike,
    NewData,
    as_model,
    open_data,
    unscored_reasons,
    warn_if_uncalibrated,
    warn_of_unsuitable_moments,
)
from forechart.pipeline.label_names import find_labels
from forechart.pipeline.meds_predictions import as_meds_predictions
from forechart.pipeline.outputs import check_table_path, refuse_inputs, write_batches
from forechart.pipeline.sql_arguments import OutTable, is_sql
from forechart.pipeline.user_tables import MomentsTable, TableLike
from forechart.pipeline.worklist import CHART_RECORDS, Worklist, worklist_columns
from forechart.progress import say, warn
from forechart.sources import locate_files, queried_files
from forechart.study.renames import RenamesLike
from forechart.timeline.ids import look_alikes
from forechart.timeline.schema import IS_STANDING

_SYNTHETIC_MODEL = (
    "This model's training data is synthetic. "
    "These scores show that the software works, and say nothing of clinical accuracy."
)


@dataclass(frozen=True)
class Request:
    """Whom to score, and what to make of the scores. `predict` describes the fields."""

    at: "MomentsLike | None"
    every_event: bool
    top: int | None
    exclude: "TableLike | None"
    labels: Sequence[str] | None
    cache: str | PathLike[str] | None
    as_meds: bool = False

    def __post_init__(self) -> None:
        if self.top is not None and (not isinstance(self.top, Integral) or self.top < 1):
            raise InputError("The length of a list must be a whole number of at least 1.", "Change --top.")
        if self.top is not None and self.as_meds:
            raise InputError(
                "The MEDS schema is for evaluation, which a list that --top cut short would flatter.",
                "Leave out --top or --schema.",
            )


def predict(
    model: ModelLike,
    data: DataLike,
    *,
    at: "MomentsLike | None" = None,
    every_event: bool = False,
    top: int | None = None,
    exclude: "TableLike | None" = None,
    labels: Sequence[str] | None = None,
    cache: str | PathLike[str] | None = None,
    out_table: str | None = None,
    out_url: str | None = None,
    append: bool = False,
    format: str | None = None,
    timezone: str | None = None,
    rename: RenamesLike | None = None,
    encoder: str | None = None,
    cluster: str | None = None,
) -> pl.DataFrame:
    """Score new data with a trained model.

    Parameters
    ----------
    model : Model or path
        A loaded model, or a folder such as ``runs/first/models/trees``.
    data : path or frame or dict
        The new data: a folder, a database given as ``"${WAREHOUSE_URL}"``, a frame of events, or a dict of frames such
        as ``{"events": ..., "stays": ...}``. It is read with the format and the mapping of the training data. For
        another mapping, or a mapping with queries, give a study file or a dict of its ``[data]`` keys.
    at : path or frame or SQL, optional
        The moments to score, with the columns ``subject_id``, ``prediction_time`` and optionally ``stay_id``. SQL may
        be a query, ``"table:NAME"`` or a ``.sql`` file. Only the listed subjects are read, and the table's other
        columns are copied to the result. By default, each subject's latest moment is scored, among the moments of the
        kind that the model was trained for.
    every_event : bool, default False
        Whether to score every moment of the kind that the model was trained for. For most models, that is whenever a
        fact became known. For a screening model, it is each day of care.
    top : int, optional
        Return only this many subjects, in order of rank, each with their row of highest probability. Any subjects of
        `at` who got no score are listed after them. The column ``left_out_by_top`` counts the scores that the list
        lacks, and `evaluate` refuses a list that lacks any.
    exclude : path or frame or SQL, optional
        A table with the ``subject_id`` of each subject to leave out before ranking.
    labels : list of str, optional
        The labels to return. By default, every label is returned.
    cache : path, optional
        A folder that keeps note vectors, so that no note is encoded twice. The folder holds patient data.
    out_table : str, optional
        A database table to which the predictions are also written. They replace its rows, in one transaction.
    out_url : str, optional
        The database of `out_table`, such as ``"${WORKLIST_URL}"``. By default, the data's own database is used.
    append : bool, default False
        Whether to add the predictions to `out_table` and keep its earlier rows.
    format : str, optional
        The format of the data, if it differs from that of the training data.
    timezone : str, optional
        The time zone to which times with a UTC offset are converted, if it differs from that of the training data.
    rename : dict or path, optional
        New names for the data's codes, units and note types. Give a dict with the keys of ``[data.rename]``, such as
        ``{"note_types": {"Progress note": "Progress"}}``, a TOML file with that section, or a table.
    encoder : str, optional
        The folder of the model's text encoder, if the model has no copy of it.
    cluster : str, optional
        The address of a Dask scheduler whose workers share the work.

    Returns
    -------
    polars.DataFrame
        One row per moment and label. A row has the ``score``, the calibrated ``probability``, a ``flag`` from the
        model's threshold, its ``rank`` among the label's rows, and the main ``reasons`` in words. If there are more
        than 2,000 rows and `top` is not given, only the 100 highest have reasons. A moment has an ``unscored_reason``
        in place of a score if it has no time, or if its subject is unknown or is outside the model's population.
        A screening model's rows also have ``chart_records``, which names any disclosure, diagnosis code or positive
        screen that was known by the row's time. The model reads none of these, so such a row may have a low score.

    Raises
    ------
    InputError
        If the data lacks what the model relies on. The message names the missing inputs and suggests new names. The
        error is also raised if no subject of `at` is in the data, or if the ids of `exclude` have lost their leading
        zeros.

    Warns
    -----
    ForechartWarning
        If some subjects or moments are excluded or get no score, if the data or some moments are unlike those of
        training, if the probabilities are uncalibrated, or if `top` leaves out subjects whose charts record the
        condition that the model screens for.

    Examples
    --------
    >>> forechart.predict("runs/first/models/trees", "hospital").columns[:7]
    ['model', 'subject_id', 'stay_id', 'prediction_time', 'cutoff', 'label', 'score']
    >>> forechart.predict("runs/first/models/trees", "hospital", top=3)["rank"].to_list()
    [1, 2, 3]
    """
    request = Request(at, every_event, top, exclude, labels, cache)
    table = OutTable.of(out_table, out_url, append)
    with (
        on_cluster(cluster),
        open_data(as_model(model, encoder), data, rename, format=format, timezone=timezone) as new_data,
        _predictions(new_data, request) as (schema, batches),
    ):
        predictions = pl.concat([pl.DataFrame(schema=schema), *batches], rechunk=True)
        if table:
            table.write([predictions], schema, new_data.settings)
        return predictions


def write_predictions(
    model: Path, data: Path, out: Path | OutTable, request: Request, *, encoder: str | None, **overrides: Any
) -> None:
    """Write what `predict` returns into a file or a database, without holding all predictions in memory."""
    if isinstance(out, Path):
        check_table_path(out)
        refuse_inputs(
            out, [Path(one) for one in (request.at, request.exclude) if isinstance(one, str) and not is_sql(one)]
        )
    with open_data(as_model(model, encoder), data, **overrides) as new_data:
        settings = new_data.settings
        if isinstance(out, Path):
            files = [path for paths in locate_files(settings).values() for path in paths]
            refuse_inputs(out, files + queried_files(settings, settings.queries))
        else:
            out.url_for(settings)  # so that a missing one shows before the scoring
        with _predictions(new_data, request) as (schema, batches):
            if isinstance(out, Path):
                write_batches(batches, schema, out)
            else:
                out.write(batches, schema, settings)


@contextmanager
def _predictions(new_data: NewData, request: Request) -> Iterator[tuple[pl.Schema, Iterator[pl.DataFrame]]]:
    """Read and check all that a request needs, and yield the output's columns and its batches, which are lazy."""
    model = new_data.model
    names = find_labels(model.card.labels, request.labels) if request.labels else model.card.labels
    labels = [number for number, label in enumerate(model.card.labels) if label in names]
    if request.as_meds and len(labels) > 1:
        raise InputError(
            "The MEDS schema holds one outcome, and this model has several labels.",
            "Leave out --schema, or give one --label.",
        )
    table = new_data.read_moments(request.at, every_event=request.every_event)
    exclusions = None if request.exclude is None else read_exclusions(request.exclude, new_data.settings)
    others: list[pl.Series] = []
    if table:
        taken = list(worklist_columns(model, is_top=True))
        others = table.outcomes() if request.as_meds else table.other_columns(taken)
    schema = worklist_columns(model, others, is_top=request.top is not None)

    with _counting_notes(request.cache):
        batches: Iterator[pl.DataFrame] = iter(())
        if table and not table.batches:
            warn("The table of moments has no rows, so the list is empty.")
        else:
            batches = _batches(_worklist(new_data, request, table, exclusions, others, labels), request)
        if request.as_meds:
            schema = as_meds_predictions(model.card, pl.DataFrame(schema=schema)).schema
            batches = (as_meds_predictions(model.card, batch) for batch in batches)
        yield schema, batches


def _worklist(
    new_data: NewData,
    request: Request,
    table: MomentsTable | None,
    exclusions: pl.Series | None,
    others: list[pl.Series],
    labels: list[int],
) -> Worklist:
    """Read the subjects' records, leave out those who are excluded, and warn of whatever bears on the scores."""
    model, subjects = new_data.model, table.subjects if table else None
    if subjects is not None and exclusions is not None:
        # Only the data can show that an id which looks like a listed subject's is someone else's.
        subjects = pl.concat([subjects, look_alikes(exclusions, subjects.drop_nulls())])
    opened = new_data.read(subjects)
    if table and not table.subjects.is_in(opened.subjects.implode()).any():
        table.refuse_unknown(opened.subjects)
    with_signs = model.description.is_sensitive and not request.as_meds
    prepared, moments, signs = opened.charts_to_score(
        table, request.every_event, may_have_gaps=True, with_signs=with_signs
    )
    if exclusions is not None:
        is_kept = ~is_excluded(moments["subject_id"], exclusions, opened.subjects)
        moments, others = moments.filter(is_kept), [column.filter(is_kept) for column in others]
    warn_of_unsuitable_moments(model, prepared, moments)
    if model.card.synthetic:
        say(_SYNTHETIC_MODEL)
    warn_if_uncalibrated(model)
    reasons = unscored_reasons(model, prepared, moments)
    return Worklist(model, prepared, opened.timeline, moments, reasons, signs, others, labels, new_data.scratch)


def _batches(worklist: Worklist, request: Request) -> Iterator[pl.DataFrame]:
    if worklist.moments.is_empty():
        return
    _warn_of_records_on_no_row(worklist, is_latest=request.at is None)
    if request.top is None:
        yield from worklist.every_row(with_reasons=not request.as_meds)
        return
    # Of a whole hospital, those outside the model's population are only counted.
    rows = worklist.top(request.top, with_unscored=request.at is not None)
    _warn_of_records_cut(worklist, rows)
    yield rows


def _warn_of_records_cut(worklist: Worklist, rows: pl.DataFrame) -> None:
    """Count the subjects who would have a row that shows a record of the condition, and have none in a cut list."""
    if worklist.signs is None:
        return
    recorded = set(worklist.moments["subject_id"].filter(worklist.chart_records.is_not_null()))
    if cut := len(recorded - set(rows.drop_nulls(CHART_RECORDS)["subject_id"])):
        warn(
            f"--top leaves out the rows of {cut:,} subjects whose charts already record the condition. The model does "
            f"not read such a record. To find them, leave out --top and read the column {CHART_RECORDS}."
        )


def _warn_of_records_on_no_row(worklist: Worklist, *, is_latest: bool) -> None:
    """Count the subjects whose record of the condition no row can show, though the reader may expect one to.

    A row with no time shows nothing, and the latest moment of a chart may precede its last facts.
    """
    if worklist.signs is None:
        return
    moments = worklist.moments
    asked = moments if is_latest else moments.filter(pl.col("prediction_time").is_null())
    recorded = set(worklist.signs.filter(IS_STANDING).join(asked, on="subject_id", how="semi")["subject_id"])
    if unshown := len(recorded - set(moments["subject_id"].filter(worklist.chart_records.is_not_null()))):
        cause = "it became known after their latest moment" if is_latest else "their rows have no time"
        warn(
            f"The charts of {unshown:,} subjects record the condition, but {CHART_RECORDS} does not show it, because "
            f"{cause}. To see it, give them the present time with --at."
        )


@contextmanager
def _counting_notes(cache: str | PathLike[str] | None) -> Iterator[None]:
    """Use the cache of note vectors within the block, if there is one, and then say how much it saved."""
    if cache is None:
        yield
        return
    refuse_reserved(Path(cache) / CACHE_FILE)
    with using_cache(Path(cache).resolve()) as use:
        yield
    if not current_client():  # a cluster's workers do not report their notes
        say(use.summary)
