"""Reading a table of outcomes, and refusing one whose meaning is in doubt."""

from collections.abc import Mapping, Sequence
from datetime import timedelta

import polars as pl

from forechart.errors import InputError
from forechart.pipeline.label_names import with_systems
from forechart.pipeline.prediction_tables import SUBJECT_ALIASES
from forechart.pipeline.user_tables import EveryColumn
from forechart.progress import say
from forechart.reading import Conventions, Rows, Table, read_rows
from forechart.reading.headers import normalise_name
from forechart.study.section import suggestion

_COLUMNS = ("subject_id", "stay_id", "prediction_time", "label", "outcome", "outcome_time")
_VAGUE_NAMES = ("date", "time")  # they do not say what is dated
_ALIASES = {
    "subject_id": SUBJECT_ALIASES,
    "outcome": ["boolean_value"],
    "outcome_time": [
        *("outcome_date", "date_of_outcome", "onset_time", "onset_date", "report_date", "event_time", "event_date"),
        *("diagnosis_date", "death_date", "death_time", "date_of_death", *_VAGUE_NAMES),
    ],
}
_MIN_ROWS_PER_EXPORT = 3
_MIN_DAYS_BETWEEN_EXPORTS = timedelta(days=7)
_MIN_SUBJECTS_TO_DOUBT_A_LIST = 20
_MAX_FRACTION_LISTED = 0.9
_DAY = pl.col("outcome_time").dt.date()


def read_outcomes(
    table: Table, columns: Mapping[str, str], conventions: Conventions, predictions: pl.DataFrame
) -> pl.DataFrame:
    """Read the table of these predictions' outcomes. It keeps only the columns that have some value."""
    for name in columns:
        if name not in _COLUMNS:
            raise InputError(f"A table of outcomes has no column called '{name}'.", suggestion(name, list(_COLUMNS)))
    wanted = EveryColumn(_COLUMNS[:1], _COLUMNS[1:], columns, _ALIASES, can_be_renamed=False, rename_option="--column")
    batches = [
        rows.drop(_is_blank(rows), "nothing in the columns that are read")
        for rows in read_rows(table, wanted, conventions, "outcomes")
    ]
    if not (batches := [rows for rows in batches if rows.frame.height]):
        raise InputError("The table of outcomes has no rows.")
    outcomes = pl.concat(map(_typed, batches))
    outcomes = outcomes.with_columns(label=with_systems(outcomes["label"], predictions["label"]))
    outcomes = outcomes.select(column for column in outcomes.columns if outcomes[column].count())

    if unread := {column: header for column, header in wanted.others.items() if header}:
        say(f"These columns of the table of outcomes are not read: {', '.join(unread.values())}.")
        if "outcome" not in outcomes.columns and not _says_yes_or_no(batches, "label"):
            _refuse_doubtful_list(outcomes, batches, unread, predictions)
    header = batches[0].headers.get("outcome_time", "")
    if "outcome_time" in outcomes.columns and "outcome_time" not in columns and normalise_name(header) in _VAGUE_NAMES:
        _refuse_doubtful_dates(outcomes, header, predictions)
    return outcomes


def _is_blank(rows: Rows) -> pl.Series:
    return (
        pl.DataFrame({name: rows.codes(name) for name in _COLUMNS})
        .select(pl.all_horizontal(pl.all().is_null()))
        .to_series()
    )


def _typed(rows: Rows) -> pl.DataFrame:
    dates, moments = rows.times("outcome_time"), rows.exact_times("prediction_time")
    return pl.DataFrame(
        {
            "subject_id": rows.require("subject_id", rows.ids("subject_id")),
            "stay_id": rows.ids("stay_id"),
            "prediction_time": moments.earliest,
            "is_for_a_day": (moments.latest > moments.earliest).replace(False, None),
            "label": rows.codes("label"),
            "outcome": rows.booleans("outcome"),
            "outcome_time": dates.earliest,
            "latest_time": dates.latest,  # the end of the day, for a date
        }
    )


def _says_yes_or_no(batches: Sequence[Rows], column: str) -> bool:
    """Return whether a column says yes in some rows, and no or nothing in the others."""
    try:
        answers = pl.concat([rows.booleans(column) for rows in batches])
    except InputError:
        return False
    return answers.any() and not answers.all(ignore_nulls=False)


def _refuse_doubtful_list(
    outcomes: pl.DataFrame, batches: Sequence[Rows], unread: Mapping[str, str], predictions: pl.DataFrame
) -> None:
    """Refuse to take every row for an outcome if a column that is not read may say otherwise."""
    otherwise = "If every row is an outcome, remove the columns that are not read."
    for column, header in unread.items():
        if _says_yes_or_no(batches, column):
            raise InputError(
                f"Every row of the table of outcomes would count as a yes, but its column '{header}' says yes or no.",
                f'If that is the outcome, give --column "outcome={header}". {otherwise}',
            )
    if "outcome_time" in outcomes.columns:
        subjects = predictions.drop_nulls("score")["subject_id"].unique()
        listed = subjects.is_in(outcomes.drop_nulls("outcome_time")["subject_id"].implode()).sum()
        if len(subjects) >= _MIN_SUBJECTS_TO_DOUBT_A_LIST and listed > _MAX_FRACTION_LISTED * len(subjects):
            raise InputError(
                "Nearly every subject would count as having had the outcome, as the table of outcomes has no column "
                f"`outcome`. These are not read: {', '.join(unread.values())}.",
                f"Name the one that says yes or no, as in --column outcome=NAME. {otherwise}",
            )


def _refuse_doubtful_dates(outcomes: pl.DataFrame, header: str, predictions: pl.DataFrame) -> None:
    """Refuse a column of dates that seem to be those of an export, or of the visits that were scored."""
    dated = outcomes.drop_nulls("outcome_time")
    positives = dated.filter("outcome") if "outcome" in dated.columns else dated
    visits = predictions.select("subject_id", day=pl.col("prediction_time").dt.date())
    on_a_visit = positives.with_columns(day=_DAY).join(visits, on=["subject_id", "day"], how="semi")
    if _are_batched(dated) or _are_batched(positives):
        doubt = "has so few days that they may be an export's"
    elif on_a_visit.height > positives.height / 2:
        doubt = "mostly has the day of a prediction, so it may be the visit's"
    else:
        return
    raise InputError(
        f"The column '{header}' of the table of outcomes {doubt}.",
        f'If it says when the outcome happened, give --column "outcome_time={header}". If it is the day that was '
        f'scored, give --column "prediction_time={header}". Otherwise remove it.',
    )


def _are_batched(dated: pl.DataFrame) -> bool:
    """Return whether the rows crowd onto one day, or onto days that lie a week or more apart."""
    days = dated.select(_DAY.unique().sort()).to_series()
    is_crowded = dated.height >= _MIN_ROWS_PER_EXPORT * max(1, len(days))
    return is_crowded and bool((days.diff() >= _MIN_DAYS_BETWEEN_EXPORTS).all())
