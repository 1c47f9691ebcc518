"""Settle each subject's one death from the records of it, which may repeat or contradict each other."""

from datetime import timedelta

import polars as pl

from forechart.timeline.ledger import Ledger
from forechart.timeline.schema import ALWAYS, DEATHS, INSTANT, NEVER, STAY_KEY, end_of_day

# A record may have no time. With a `stay_id`, it then means that the stay ended in death.
DEATH_RECORDS = pl.Schema({**DEATHS, "table": pl.String()})
SURVIVED = pl.Schema(dict.fromkeys(STAY_KEY, pl.String()))  # the stays that the source says were left alive

_PAPERWORK = timedelta(days=1)  # a discharge and a death this far apart may be one event
IS_DURING_STAY = (pl.col("start") <= pl.col("latest")) & (pl.col("earliest") <= pl.col("end") + _PAPERWORK)
_MIN_DEATHS_TO_JUDGE = 20
_SPAN = pl.col("latest") - pl.col("earliest")


def finalize_deaths(
    records: pl.DataFrame, survived: pl.DataFrame, stays: pl.DataFrame, last_seen: pl.DataFrame, ledger: Ledger
) -> pl.DataFrame:
    """Return one death per subject.

    A time wins over a date, and either over the end of a stay; of equals, the first wins. A date is narrowed by a stay
    that ended on it. A death with no date at all lies at or after the subject's `last_seen`.
    """
    if records.is_empty():
        return pl.DataFrame(schema=DEATHS)
    stays = stays.select(*STAY_KEY, "start", "end")
    records = _without_unknown_stays(records, stays).join(stays, on=STAY_KEY, how="left")
    is_dated = pl.col("earliest").is_not_null()
    stated = _first(records.filter(is_dated), _SPAN, "earliest")
    fatal_stays = _fatal_stays(records.drop_nulls("stay_id"), stated, stays, ledger)

    ended_that_day = (pl.col("ended") >= pl.col("earliest")) & (pl.col("end") <= pl.col("latest"))
    takes_the_end = (~is_dated | ended_that_day).fill_null(False) & pl.col("end").is_not_null()
    deaths = (
        records.group_by("subject_id")
        .agg(pl.col("table").min())
        .join(stated.select("subject_id", "earliest", "latest"), on="subject_id", how="left")
        .join(fatal_stays, on="subject_id", how="left")
        .with_columns(
            earliest=pl.when(takes_the_end).then("ended").otherwise("earliest"),
            latest=pl.when(takes_the_end).then("end").otherwise("latest"),
        )
    )
    _count_contradictions(records, deaths, stays, ledger)
    _remark(deaths.filter(~is_dated), "deaths have no date: read as at any time after the last record", ledger)
    deaths = deaths.join(last_seen, on="subject_id", how="left").with_columns(
        earliest=pl.coalesce("earliest", "last_seen", pl.lit(ALWAYS)), latest=pl.col("latest").fill_null(NEVER)
    )
    deaths = _after_survived_stays(_after_last_arrival(deaths, stays), stays.join(survived, on=STAY_KEY, how="semi"))
    return deaths.select(list(DEATHS)).sort("subject_id")


def earliest_end() -> pl.Expr:
    """Return the earliest time at which each stay may have ended, as an `end` that is a date is that day's end."""
    is_date = pl.col("end") == end_of_day(pl.col("end"))
    return pl.when(is_date).then(pl.max_horizontal(pl.col("end").dt.truncate("1d"), "start")).otherwise("end")


def are_all_in_hospital(deaths: pl.DataFrame, stays: pl.DataFrame) -> bool:
    """Check whether there are many deaths and each lies in a stay, which a register of all deaths would not give."""
    if deaths.height < _MIN_DEATHS_TO_JUDGE:
        return False
    pairs = deaths.join(stays.select("subject_id", "start", "end"), on="subject_id")
    is_inside = pl.col("stay_id").is_not_null() | (IS_DURING_STAY & (pl.col("latest") < NEVER))
    return pairs.filter(is_inside)["subject_id"].n_unique() == deaths.height


def _first(rows: pl.DataFrame, *order: pl.Expr | str) -> pl.DataFrame:
    """Return each subject's first row in this order."""
    return rows.sort(*order, "stay_id", nulls_last=True).unique("subject_id", keep="first", maintain_order=True)


def _remark(rows: pl.DataFrame, remark: str, ledger: Ledger) -> None:
    for table, subjects in rows.group_by("table").agg(pl.col("subject_id").n_unique()).iter_rows():
        ledger.table(table).remark(remark, subjects)


def _without_unknown_stays(records: pl.DataFrame, stays: pl.DataFrame) -> pl.DataFrame:
    known, unknown = records.join(stays, on=STAY_KEY, how="semi"), records.join(stays, on=STAY_KEY, how="anti")
    return pl.concat([known, unknown.with_columns(stay_id=pl.lit(None, pl.String))])


def _fatal_stays(named: pl.DataFrame, stated: pl.DataFrame, stays: pl.DataFrame, ledger: Ledger) -> pl.DataFrame:
    """Return the stay in which each subject died, which ended between `ended` and `end`.

    Some extracts mark every stay of a patient who has died. So a mark counts only on the last stay that bears one, and
    not if the subject came back before the date of their death.
    """
    named = named.join(stated.select("subject_id", died="latest"), on="subject_id", how="left")
    later_starts = named.join(stays.select("subject_id", next_start="start"), on="subject_id")
    came_back = later_starts.filter(pl.col("next_start").is_between(pl.col("end") + _PAPERWORK, pl.col("died")))
    _remark(came_back, "subjects came back after a stay that is marked as fatal: the mark is ignored", ledger)
    named = named.join(came_back, on=STAY_KEY, how="anti")
    began_after_death = (pl.col("start") > pl.col("died")).fill_null(False)  # as an organ donor's second stay does
    last = _first(named, began_after_death, -pl.col("end").fill_null(NEVER).to_physical(), "start")
    return last.select(*STAY_KEY, "end", ended=earliest_end())


def _after_last_arrival(deaths: pl.DataFrame, stays: pl.DataFrame) -> pl.DataFrame:
    """Place a death that has only a month or a year after the start of the subject's last stay in that time."""
    pairs = deaths.filter(timedelta(days=1) < _SPAN).join(stays.select("subject_id", "start"), on="subject_id")
    arrivals = pairs.filter(pl.col("start").is_between("earliest", "latest"))
    return deaths.update(arrivals.group_by("subject_id").agg(earliest=pl.col("start").max()), on="subject_id")


def _after_survived_stays(deaths: pl.DataFrame, survived: pl.DataFrame) -> pl.DataFrame:
    """Place a death after any stay that the subject left alive while it could have happened."""
    pairs = deaths.filter(pl.col("stay_id").is_null()).join(survived.select("subject_id", left="end"), on="subject_id")
    that_day = pairs.filter(pl.col("left").is_between("earliest", "latest", closed="left"))
    return deaths.update(that_day.group_by("subject_id").agg(earliest=pl.col("left").max() + INSTANT), on="subject_id")


def _count_contradictions(records: pl.DataFrame, deaths: pl.DataFrame, stays: pl.DataFrame, ledger: Ledger) -> None:
    paired = records.join(deaths.select("subject_id", first="earliest", last="latest"), on="subject_id")
    earliest, latest = (
        pl.coalesce("earliest", pl.col("end") - _PAPERWORK),
        pl.coalesce("latest", pl.col("end") + _PAPERWORK),
    )
    _remark(
        paired.filter((latest < pl.col("first")) | (earliest > pl.col("last"))),
        "subjects have records of death that disagree: the most exact is used",
        ledger,
    )
    later_stays = deaths.join(stays.select("subject_id", "start"), on="subject_id")
    _remark(later_stays.filter(pl.col("start") > pl.col("latest")), "subjects have a stay after their death", ledger)
