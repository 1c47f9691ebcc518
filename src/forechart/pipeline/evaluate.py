"""`evaluate`: metrics for anyone's predictions, how models compare, and whether scores came true over time."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import date, datetime, time
from os import PathLike
from pathlib import Path
from typing import Any
from zoneinfo import available_timezones

import polars as pl

from forechart.errors import InputError
from forechart.pipeline.data_settings import DataLike, data_settings
from forechart.pipeline.folder import RESULT_FILES, claimed
from forechart.pipeline.outcome_tables import read_outcomes
from forechart.pipeline.outcomes import FollowUp, Matched, match_outcomes
from forechart.pipeline.outputs import write_table
from forechart.pipeline.pairing import MOMENT, Keep, aligned, with_seeds, without_repeats
from forechart.pipeline.prediction_tables import PredictionsLike, Source, find_sources, read_predictions
from forechart.pipeline.shortlists import find_shortlists, omitted_predictions, shortlist_notices
from forechart.pipeline.sql_arguments import fetch_argument, is_sql
from forechart.pipeline.subject_tables import with_characteristics
from forechart.pipeline.user_tables import TableLike
from forechart.progress import say, step, warn
from forechart.reading import Conventions
from forechart.results.assess import AssessmentSettings, assess
from forechart.results.left_out import IS_DEVELOPMENT, count_left_out, count_not_shared, count_unmatched
from forechart.results.monitoring import EVALUATED, monitoring_metrics
from forechart.results.periods import PERIODS, with_periods
from forechart.results.shareable.evaluation import shareable_evaluation
from forechart.results.subgroups import NOT_RECORDED, subgroup_column
from forechart.results.suppression import Suppression, noise_key
from forechart.results.tables import PLACE, MetricTables
from forechart.study.data import Data
from forechart.study.frames import as_polars
from forechart.study.section import duration

_MAX_GROUPS = 1000
_ADVICE_BY_SETTING = {
    "date_order": "Check how its dates are written, and give --date-order dmy or --date-order mdy.",
    "timezone": "Give the hospital's zone, as in --timezone America/New_York.",
    "encoding": "Save it as UTF-8.",
    "decimal": "Write its numbers with a decimal point.",
}


def evaluate(
    predictions: PredictionsLike,
    *,
    outcomes: "TableLike | None" = None,
    data: "DataLike | None" = None,
    by: str | None = None,
    out: str | PathLike[str] | None = None,
    within: str | None = None,
    until: str | date | None = None,
    recurring: bool = False,
    columns: Mapping[str, str] | None = None,
    keep: Keep | None = None,
    threshold: float | None = None,
    subgroups: str | Sequence[str] = (),
    subjects: "TableLike | None" = None,
    resamples: int = 1000,
    seed: int = 0,
    suppress_up_to: int = 10,
    timezone: str | None = None,
    date_order: str | None = None,
) -> pl.DataFrame:
    """Compute metrics for any tool's predictions, with 95% intervals from resampling subjects.

    Parameters
    ----------
    predictions : frame or path or Run or list or dict
        One or more tables, folders of tables, or runs. Each table needs the columns ``subject_id`` and ``score``, and
        also ``outcome`` unless you give `outcomes`. A table may also have ``model``, ``split``, ``cutoff``, ``label``,
        ``stay_id``, ``prediction_time``, ``probability``, ``flag``, ``unscored_reason``, ``onset_time``, ``seed`` and
        ``fold``. Give a dict to name each input, which tells apart models that have the same name.
    outcomes : frame or path, optional
        A table of outcomes, in one of two forms. The first has ``subject_id``, an ``outcome`` for each subject,
        ``stay_id`` or ``prediction_time``, and optionally ``outcome_time``. The second lists only the subjects who had
        the outcome, with ``subject_id`` and ``outcome_time``.
    data : path or dict, optional
        A study file, a dict of its ``[data]`` keys, or ``"${WAREHOUSE_URL}"``. With `data`, a table of predictions or
        of outcomes may be given as a query, as ``"table:NAME"`` or as a ``.sql`` file.
    by : str, optional
        Report results by "month", "quarter" or "year", or by a column of the predictions.
    out : path, optional
        A folder for ``metrics.csv``, and for a report in which small counts are suppressed.
    within : str, optional
        How soon after a prediction the outcome must occur, such as "30d". A list of dated outcomes requires it. A
        prediction that has not yet been followed for this long is left out.
    until : str or date, optional
        The last day that the outcomes cover. By default, it is their latest date, ignoring any date that lies far
        beyond the rest.
    recurring : bool, default False
        Whether the outcome can happen again. By default, predictions after a subject's first outcome are left out.
    columns : dict, optional
        Your names for the columns of `outcomes`, as in ``{"outcome_time": "DIAGNOSED_ON"}``.
    keep : "first" or "last", optional
        Which score counts, in the order of the files, if a model gave one moment several scores. By default, such
        scores are an error.
    threshold : float, optional
        The probability from which a moment is flagged. By default, the ``flag`` column decides.
    subgroups : str or list of str, optional
        Columns of the predictions or of `subjects` by which the headline metrics are also computed.
    subjects : frame or path, optional
        A table with one row per ``subject_id``, which holds the columns that `subgroups` names.
    resamples : int, default 1000
        The number of bootstrap resamples.
    seed : int, default 0
        The random seed for the resamples.
    suppress_up_to : int, default 10
        The report suppresses counts from 1 up to this number.
    timezone : str, optional
        The time zone to which times with a UTC offset are converted.
    date_order : "dmy" or "mdy", optional
        Whether the day or the month comes first in a date such as 01/02/2024.

    Returns
    -------
    polars.DataFrame
        The metrics, with the columns of a run's ``metrics.csv`` and with nothing suppressed.

        - A month's rows have a ``subgroup`` such as "month: 2024-03".
        - The difference between two models has a metric such as ``auroc_difference``, and a ``subgroup`` such as
          "paired with: trees".
        - Seeds and folds are summarised by metrics such as ``auroc_mean_over_seeds`` and ``auroc_sd_over_folds``.
        - Rows that enter no metric are counted, with their ``reason``, as ``unscored_moments``,
          ``predictions_without_outcome`` and ``outcomes_without_prediction``.

    Raises
    ------
    InputError
        If a model has different scores for one moment, if two inputs have different outcomes for one moment, if it is
        unclear what counts as an outcome, or if some rows are from a list that `predict` cut short with ``top``.

    Warns
    -----
    ForechartWarning
        If some rows have no score or no outcome, or if the outcomes cannot be checked against the predictions' times.

    Examples
    --------
    >>> table = pl.DataFrame({"subject_id": [1, 2, 3, 4], "score": [0.1, 0.4, 0.35, 0.8], "outcome": [0, 0, 1, 1]})
    >>> forechart.evaluate(table).filter(metric="auroc")["value"].item()
    0.75
    >>> scores = table.drop("outcome").with_columns(prediction_time=datetime(2024, 3, 5, 9))
    >>> reports = pl.DataFrame({"subject_id": [4], "outcome_date": ["2024-03-20"]})
    >>> metrics = forechart.evaluate(scores, outcomes=reports, by="month", within="30d", until="2024-12-31")
    >>> metrics.filter(subgroup="month: 2024-03", metric="observed")["value"].item()
    1.0
    >>> compared = forechart.evaluate({"new": table, "old": table.with_columns(score=0.5)})
    >>> compared.filter(model="new", subgroup="paired with: old", metric="auroc_difference")["value"].item()
    0.25
    """
    subgroups = [subgroups] if isinstance(subgroups, str) else list(dict.fromkeys(subgroups))
    source = None if data is None else data_settings({"format": "tables"}, data, {})[0]
    if source:
        timezone, date_order = timezone or source.timezone, date_order or source.date_order
    conventions, follow_up = _conventions(timezone, date_order), _follow_up(within, until, recurring)
    if keep not in (None, "first", "last"):
        raise InputError(f"`keep` cannot be '{keep}'.", 'Use "first" or "last".')
    if outcomes is None and (within or until or recurring or columns):
        raise InputError(
            "within, until, recurring and column describe a table of outcomes.", "Give it with --outcomes."
        )
    predictions = _fetched(predictions, source)
    if isinstance(outcomes, Mapping) or is_sql(outcomes):
        outcomes = fetch_argument(outcomes, source, "outcomes")
    if subjects is not None and not subgroups:
        raise InputError("A table of subjects is read only for subgroups.", "Name its columns with --subgroup.")
    if is_sql(subjects):
        subjects = fetch_argument(subjects, source, "subjects")
    outcome_files, subject_files = (
        [Path(one)] if isinstance(one, str | PathLike) else [] for one in (outcomes, subjects)
    )
    sources = find_sources(predictions, [*outcome_files, *subject_files])
    with step("Reading the predictions"), _naming_options():
        by_column = None if by in PERIODS else by
        read = read_predictions(
            sources, conventions, by_column, subgroups, with_outcomes=outcomes is None, with_flags=threshold is None
        )
        read, seed_of = with_seeds(aligned(read, sources, list(map(subgroup_column, subgroups))))
        rows = without_repeats(read, sources, keep, in_one_file=outcomes is not None or keep is not None)
        people = None if subjects is None else subject_files or as_polars(subjects)
        rows = with_characteristics(rows, subgroups, people, conventions)
    if rows["label"].n_unique() > 1 and rows.drop_nulls("score").select(MOMENT).is_duplicated().any():
        raise InputError(
            "Some labels are scored twice for one moment.", "Tell moments apart by prediction_time or stay_id."
        )
    if repeats := read.height - rows.height:
        warn(f"{repeats:,} of {read.height:,} predictions repeat a moment, which counts once.")
    if threshold is not None:
        rows = rows.with_columns(flag=pl.col("probability") >= threshold)
    known = None
    if outcomes is not None:
        table = outcome_files[0] if outcome_files else as_polars(outcomes)
        with _naming_options():
            known = read_outcomes(table, columns or {}, conventions, rows)
    shortlists = find_shortlists(rows)
    omitted = omitted_predictions(rows, shortlists, known)
    rows = _with_groups(pl.concat([rows, omitted]), by)

    matched = Matched(rows.with_columns(unknown_because=pl.lit(None, pl.String)), pl.DataFrame(), None, [])
    if known is not None:
        matched = match_outcomes(rows, known, follow_up)
    not_shared = count_not_shared(matched.predictions)
    notices = [
        *matched.notices,
        *shortlist_notices(shortlists, omitted),
        *_prediction_warnings(matched.predictions, sources, not_shared),
    ]
    _announce(matched, notices, not_shared)

    thresholds = {} if threshold is None else dict.fromkeys(rows["model"].unique(), float(threshold))
    settings = AssessmentSettings(resamples, seed, thresholds, subgroups=subgroups, seed_of=seed_of)
    results = assess(matched.predictions.lazy(), settings)
    results = replace(
        results,
        differences=results.differences.remove(IS_DEVELOPMENT),
        left_out=pl.concat([results.left_out, not_shared]),
    )
    metrics = _all_metrics(results, matched, by, settings)
    if out is not None:
        from forechart.report.monitoring import MonitoringPage  # imports matplotlib

        suppression = Suppression(suppress_up_to, noise_key(rows))
        tables, comparison = shareable_evaluation(matched.predictions, metrics, results, by, settings, suppression)
        synthetic = bool(source and source.synthetic) or any(one.is_synthetic for one in sources)
        outcome = _describe_outcome(matched, within)
        page = MonitoringPage(tables, comparison, by, outcome, notices, suppress_up_to, synthetic)
        with claimed(Path(out), "evaluation") as folder:
            folder.remove(*(folder.path / name for name in RESULT_FILES), folder.work)
            write_table(metrics, folder.path / "metrics.csv")
            page.write(folder.path)
    return metrics


def _fetched(predictions: Any, source: Data | None) -> Any:
    """Return the predictions with a frame in place of each table that is given as SQL."""
    if isinstance(predictions, Mapping):
        return {name: _fetched(tables, source) for name, tables in predictions.items()}
    if isinstance(predictions, list | tuple):
        return [_fetched(table, source) for table in predictions]
    return fetch_argument(predictions, source, "predictions") if is_sql(predictions) else predictions


def _conventions(timezone: str | None, date_order: str | None) -> Conventions:
    if timezone and timezone not in available_timezones():
        raise InputError(f"'{timezone}' is no time zone.", 'Write it like "America/New_York".')
    if date_order not in (None, "dmy", "mdy"):
        raise InputError(f"'{date_order}' is no date order.", 'Use "dmy" or "mdy".')
    return Conventions(date_order=date_order, timezone=timezone)


@contextmanager
def _naming_options() -> Iterator[None]:
    """Replace a reader's advice about a study's [data] with advice that this command's user can follow."""
    try:
        yield
    except InputError as error:
        for setting, advice in _ADVICE_BY_SETTING.items():
            if "[data]" in error.fix and setting in error.fix:
                raise InputError(error.problem, advice) from None
        raise


def _follow_up(within: str | None, until: str | date | None, recurring: bool) -> FollowUp:
    try:
        window = duration(within) if within else None
    except ValueError as error:
        raise InputError(str(error)) from None
    try:
        day = date.fromisoformat(until) if isinstance(until, str) else until
    except ValueError:
        raise InputError(f"'{until}' is no day.", "Write it like 2024-12-31.") from None
    if isinstance(day, datetime):
        return FollowUp(window, day.replace(tzinfo=None), recurring)
    return FollowUp(window, datetime.combine(day, time.max) if day else None, recurring)


def _with_groups(rows: pl.DataFrame, by: str | None) -> pl.DataFrame:
    """Give each row the `group` that it is counted in."""
    if by in PERIODS:
        if undated := rows.filter(pl.col("prediction_time").is_null(), pl.col("score").is_not_null()).height:
            raise InputError(
                f"{undated:,} predictions have no prediction_time, and so no {by}.", "Give them their times."
            )
        rows = with_periods(rows, PERIODS[by])
    elif by is None:
        rows = rows.with_columns(group=pl.lit(None, pl.String))
    elif rows["group"].n_unique() > _MAX_GROUPS:
        raise InputError(f"The column '{by}' has more than {_MAX_GROUPS:,} values.", "Choose one that names groups.")
    return rows.with_columns(pl.col("group").fill_null(NOT_RECORDED))


def _prediction_warnings(rows: pl.DataFrame, sources: Sequence[Source], not_shared: pl.DataFrame) -> Iterator[str]:
    """Yield what a reader must know about the predictions themselves."""
    evaluated = rows.filter(EVALUATED)
    if evaluated.is_empty():
        yield "No prediction has both a score and a known outcome."
    if not_shared.height:
        yield (
            "The models were not all evaluated on the same moments. Each model's own figures use all its moments. "
            "To compare two models, read their paired difference, which uses only the moments that both held out."
        )
    if evaluated.group_by("model").agg(is_mixed=pl.col("flag").is_null().n_unique() > 1)["is_mixed"].any():
        yield "Some of a model's predictions have no flag, so the figures that need one are missing where those are."
    if any(card.calibration.prevalence for source in sources for card in source.cards):
        yield (
            "A run's probabilities are rescaled to a prevalence that its cohort does not have. "
            "Read their calibration in the run's own report, which is weighted to match."
        )


def _announce(matched: Matched, notices: list[str], not_shared: pl.DataFrame) -> None:
    rows = matched.predictions
    scored = rows.drop_nulls("score")
    for column, missing in (("score", rows.height - scored.height), ("outcome", scored["outcome"].null_count())):
        if missing:
            warn(f"{missing:,} of {rows.height:,} predictions have no {column}, and are in no metric.")
    for reason, count in scored["unknown_because"].drop_nulls().value_counts().sort("unknown_because").iter_rows():
        say(f"  {count:,}: {reason}")
    if matched.unmatched.height:
        warn(f"{matched.unmatched.height:,} rows of the table of outcomes match no prediction.")
    for notice in notices:
        warn(notice)
    for model, count in not_shared.group_by("model", maintain_order=True).agg(pl.col("value").sum()).iter_rows():
        say(f"  {count:,.0f} predictions of {model} are not shared by every model")


def _all_metrics(results: MetricTables, matched: Matched, by: str | None, settings: AssessmentSettings) -> pl.DataFrame:
    """Return a run's metrics, the differences, and the metrics and counts of monitoring, overall and by group."""
    rows, key = matched.predictions, [*PLACE, "subgroup", "metric"]
    added, left_out = [monitoring_metrics(rows, pl.lit("all"), settings)], [count_unmatched(matched.unmatched)]
    if by:
        subgroup = pl.lit(f"{by}: ") + pl.col("group")
        added.append(monitoring_metrics(rows, subgroup, settings))
        left_out.append(count_left_out(rows.lazy(), rows["label"].n_unique(), subgroup))
    monitoring = pl.concat(added).join(results.metrics_and_counts, on=key, how="anti", maintain_order="left")
    return pl.concat([results.metrics_and_counts, results.differences_as_metrics, monitoring, *left_out])


def _describe_outcome(matched: Matched, within: str | None) -> str:
    """Say what counts as an outcome. The end of follow-up may be a patient's date, so only its month is given."""
    if within and matched.until:
        return (
            f"A prediction came true if the outcome followed within {within}. Outcomes are known into "
            f"{matched.until:%B %Y}, and predictions that have not been followed for {within} are left out."
        )
    return "Each prediction is compared with the outcome that was given for it."
