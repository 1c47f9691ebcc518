"""Suppress the tables of who was studied: the flow, the splits' sizes and demographics, and the matching."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from forechart.results.findings import Findings
from forechart.results.shareable.plan import Group, Plan
from forechart.results.suppression import WITHHELD, Suppression, is_exact
from forechart.timeline.attributes import attribute_name
from forechart.typed_tables import COUNT, NUMBER, TEXT, Tables, table, where

_POOLED_VALUE = "all others"
_SEE_BALANCE = "see balance"
_HOURS_PER_DAY = 24
_AGES = ("youngest", "lower_quartile", "median_age", "upper_quartile", "oldest")
_MAX_SITES = 8
OLDEST_AGE_SHOWN = 90  # as HIPAA has it, this stands for all higher ages too

_Row = tuple[object, ...]


@dataclass(frozen=True)
class ParticipantTables(Tables):
    """Who was studied, with each count as the text that is shown. A `group` is one split, or several together."""

    flow: pl.DataFrame = table(cohort=TEXT, unit=TEXT, role=TEXT, step=TEXT, count=TEXT)
    sizes: pl.DataFrame = table(group=TEXT, name=TEXT, subjects=TEXT, moments=TEXT, positive_subjects=TEXT)
    characteristics: pl.DataFrame = table(group=TEXT, characteristic=TEXT, value=TEXT, subjects=TEXT)
    # The first row is the whole study, and has no `group`. A figure is null if too few subjects lie beyond it.
    coverage: pl.DataFrame = table(
        group=TEXT,
        **dict.fromkeys(_AGES, COUNT),
        ages_left_out=COUNT,  # at each end of their range
        first_year=COUNT,
        last_year=COUNT,
        sites=TEXT,
    )
    balance: pl.DataFrame = table(
        cohort=TEXT, characteristic=TEXT, value=TEXT, cases=TEXT, controls=TEXT, before=NUMBER, after=NUMBER
    )
    short_bands: pl.DataFrame = table(cohort=TEXT, from_age=COUNT, cases=TEXT, controls_per_case=TEXT)
    cutoffs: pl.DataFrame = table(cutoff=TEXT, stays=TEXT, ended=TEXT, median_days=NUMBER)  # of the main split


def participant_tables(findings: Findings, plan: Plan) -> ParticipantTables:
    balance = _with_rare_values_pooled(findings.cohort.balance, plan.suppression)
    return ParticipantTables.from_rows(
        flow=_flow(findings.data.flow, plan),
        sizes=(_size(group, plan.for_participants, findings) for group in plan.groups),
        characteristics=_characteristics(findings.data.characteristics, balance, plan),
        coverage=_coverage(findings.data.coverage, plan),
        balance=_balance(balance, plan),
        short_bands=_short_bands(findings, plan),
        cutoffs=_cutoffs(findings, plan),
    )


def _flow(flow: pl.DataFrame, plan: Plan) -> Iterator[_Row]:
    """Yield each flow's start, its exclusions and those whom it included.

    If an exclusion is hidden, the start is blurred. Several flows count the same people, as when one cohort excludes
    another's site, so then their exclusions are blurred too.
    """
    flows = flow.partition_by("cohort", "unit", as_dict=True)
    has_hidden_count = plan.suppression.is_small(*flow["excluded"]) or any(group.is_too_small for group in plan.groups)
    for_start = plan.for_participants.blurred_if(has_hidden_count)
    for_exclusions = for_start if len(flows) > 1 else plan.suppression
    follows_small_cohort = False
    for (cohort, unit), steps in flows.items():
        start, *exclusions = steps.iter_rows(named=True)
        included = steps["remaining"][-1]
        rows = [
            ("start", start["step"], for_start.count(start["remaining"])),
            *(("excluded", step["step"], for_exclusions.count(step["excluded"])) for step in exclusions),
            ("included", None, plan.for_participants.count(included)),
        ]
        follows_small_cohort |= plan.hides_cohort(cohort)
        for role, step, count in rows:
            # Controls and moments are multiples of a small cohort's cases or subjects, so blurring them is not
            # enough. A later cohort's controls may exclude them too.
            if role == "included":
                is_withheld = plan.hides_cohort(cohort) and not (
                    unit == "cases" and plan.suppression.is_small(included)
                )
            else:
                is_withheld = follows_small_cohort and unit != "cases"
            yield cohort, unit, role, step, WITHHELD if is_withheld else count


def _title(group: Group) -> str:
    return " + ".join(group.splits)


def _size(group: Group, suppression: Suppression, findings: Findings) -> _Row:
    *others, name = map(findings.split_name, group.splits)
    if others:
        name = f"{', '.join(other.removesuffix(' split') for other in others)} and {name}s"
    if not group.is_too_small:
        positives = suppression.part(group.positive_subjects, group.subjects)
        return _title(group), name, suppression.count(group.subjects), suppression.count(group.moments), positives
    if group.cohort is None:
        return _title(group), name, suppression.count(group.subjects), WITHHELD, WITHHELD
    cases = suppression.count(group.positive_subjects) if suppression.is_small(group.positive_subjects) else WITHHELD
    return _title(group), name, WITHHELD, WITHHELD, cases


def _coverage(counts: pl.DataFrame, plan: Plan) -> Iterator[dict[str, object]]:
    """Yield the ages, years and sites of the whole study and of each group.

    A range leaves out as many subjects at each end as a small count can hold, so it points to nobody. In a matched
    cohort the limit for ages is that of the age bands, whose hidden counts they would otherwise narrow down.
    """
    limit, age_limit = plan.suppression.limit, plan.suppression.in_sets_of(plan.set_size).limit
    splits: dict[str | None, list[str]] = {None: counts["split"].unique().to_list()}
    splits |= {_title(group): list(group.splits) for group in plan.groups if not group.is_too_small}
    for name, own in splits.items():
        rows = counts.filter(pl.col("split").is_in(own)).with_columns(pl.col("age").clip(0, OLDEST_AGE_SHOWN))
        ages, first_years, last_years = (
            _of_each_subject(rows, column) for column in ("age", "first_year", "last_year")
        )
        quarter, last = len(ages) // 4, len(ages) - 1
        places = (age_limit, quarter, last // 2, last - quarter, last - age_limit)
        yield {
            "group": name,
            **{column: _at(ages, place, age_limit) for column, place in zip(_AGES, places, strict=True)},
            "ages_left_out": age_limit,
            "first_year": _at(first_years, limit, limit),
            "last_year": _at(last_years, len(last_years) - 1 - limit, limit),
            "sites": _sites(rows, limit),
        }


def _of_each_subject(counts: pl.DataFrame, column: str) -> NDArray[np.int64]:
    """Return a column's recorded values in order, each as often as subjects have it."""
    recorded = counts.drop_nulls(column).sort(column)
    return np.repeat(recorded[column].to_numpy(), recorded["subjects"].to_numpy())


def _at(ordered: NDArray[np.int64], place: int, limit: int) -> int | None:
    """Return the value at a place, if at least `limit` values lie on each side of it."""
    return int(ordered[place]) if limit <= place < len(ordered) - limit else None


def _sites(counts: pl.DataFrame, limit: int) -> str | None:
    """List the sites that more than `limit` subjects are at, or count them if they are many."""
    sizes = counts.drop_nulls("site").group_by("site").agg(pl.col("subjects").sum())
    named = sizes.filter(pl.col("subjects") > limit)["site"].sort().to_list()
    if not named:
        return "too small to name" if sizes.height else None
    listed = ", ".join(named) if len(named) <= _MAX_SITES else f"{len(named):,} sites"
    return listed if len(named) == sizes.height else f"{listed} and smaller ones"


def _pooled_if_rare(subjects: pl.Expr, suppression: Suppression) -> pl.Expr:
    """Return each row's `value`, unless few subjects have it. Its very name would point to them."""
    return pl.when(subjects <= suppression.limit).then(pl.lit(_POOLED_VALUE)).otherwise("value")


def _characteristics(counts: pl.DataFrame, balance: pl.DataFrame, plan: Plan) -> Iterator[_Row]:
    """Yield each group's subjects by characteristic and value.

    In a matched cohort, a count of subjects is a multiple of its cases, so it is hidden if those would be few.
    The balance divides the same subjects into cases and controls. If either table hides one of a characteristic's
    counts, the other would give it away, so only the balance has that characteristic.
    """
    suppression = plan.for_participants.in_sets_of(plan.set_size)
    subjects_with_value = pl.col("subjects").sum().over("characteristic", "value")
    counts = counts.with_columns(value=_pooled_if_rare(subjects_with_value, suppression))
    for (characteristic,), rows in counts.group_by("characteristic", maintain_order=True):
        values = sorted(rows["value"].unique(maintain_order=True), key=lambda value: value == _POOLED_VALUE)
        by_group = {group: _subjects_by_value(rows, group, values) for group in plan.groups}
        # `match_on` and `subgroups` may spell one column differently.
        names = [name for name in balance["characteristic"] if attribute_name(name) == attribute_name(characteristic)]
        in_balance = balance.filter(pl.col("characteristic").is_in(names))
        columns = {}
        for group, subjects in by_group.items():
            matched = where(in_balance, cohort=group.cohort).drop_nulls("cases_count")
            by_split = (count for other in plan.groups if other.cohort == group.cohort for count in by_group[other])
            balance_hides_one = plan.suppression.is_small(*matched["cases_count"], *matched["controls_count"])
            if group.is_too_small:
                columns[group] = [WITHHELD] * len(values)
            elif matched.height and (balance_hides_one or suppression.is_small(*by_split)):
                columns[group] = [_SEE_BALANCE] * len(values)
            else:
                columns[group] = suppression.parts(subjects, percentages=True)
        if all(cells[0] in (WITHHELD, _SEE_BALANCE) for cells in columns.values()):
            values = [""]  # one row says it all
        for index, value in enumerate(values):
            yield from ((_title(group), characteristic, value, cells[index]) for group, cells in columns.items())


def _subjects_by_value(counts: pl.DataFrame, group: Group, values: list[str]) -> list[int]:
    in_group = counts.filter(pl.col("split").is_in(group.splits))
    return [int(in_group.filter(value=value)["subjects"].sum()) for value in values]


def _with_rare_values_pooled(balance: pl.DataFrame, suppression: Suppression) -> pl.DataFrame:
    """Return the balance with each characteristic's rare values in one row, which has no differences."""
    is_pooled = pl.col("value").first() == _POOLED_VALUE
    pooled = _pooled_if_rare(pl.col("cases_count") + pl.col("candidates_count"), suppression)
    counts = pl.col("cases_count", "controls_count")
    return (
        balance.with_columns(value=pooled)
        .group_by("cohort", "characteristic", key="value", maintain_order=True)
        .agg(
            pl.when(pl.col("cases_count").first().is_not_null()).then(counts.sum()),
            pl.col("value", "cases_mean", "controls_mean").first(),
            pl.when(~is_pooled.fill_null(False)).then(pl.col("difference_before", "difference_after").first()),
        )
    )


def _balance(balance: pl.DataFrame, plan: Plan) -> Iterator[_Row]:
    """Yield the balance of each cohort that is large enough to have one."""
    suppression = plan.for_participants
    for (cohort, characteristic), rows in balance.group_by("cohort", "characteristic", maintain_order=True):
        if plan.hides_cohort(cohort):
            continue
        differences = rows.select(pl.col("difference_before", "difference_after").round(2)).rows()
        if rows["cases_count"].has_nulls():
            means = (f"{mean:.1f}" for mean in rows.select("cases_mean", "controls_mean").row(0))
            yield cohort, characteristic, None, *means, *differences[0]
            continue
        is_total = characteristic == "subjects"
        counts = [rows[column].to_list() for column in ("cases_count", "controls_count")]
        cases, controls = (suppression.parts(column, percentages=not is_total) for column in counts)
        bounds = map(suppression.bounds_of_parts, counts)
        for index, (value, of_cases, of_controls) in enumerate(zip(rows["value"], *bounds, strict=True)):
            shown, (before, after) = controls[index], differences[index]
            if is_total:
                value = before = after = None
            elif suppression.blurs or not is_exact(of_cases):
                # Good matching makes the controls a multiple of the cases. Without either count, the difference
                # between them gives nothing away.
                shown, before = WITHHELD, None
            elif not is_exact(of_controls):
                before = after = None  # the count could be worked out from them
            yield cohort, characteristic, value, cases[index], shown, before, after


def _short_bands(findings: Findings, plan: Plan) -> Iterator[_Row]:
    """Yield the age bands that got fewer controls than were sought.

    Their cases are blurred, since those of all bands add up to the cohort's, plus any who found no control.
    The balance tells how many controls are missing, so a ratio below 1 would tell how many cases found none.
    """
    suppression = plan.suppression.blurred_if(True)
    for band in findings.cohort.age_bands.filter(pl.col("controls") < pl.col("wanted")).iter_rows(named=True):
        if plan.hides_cohort(band["cohort"]):
            continue
        is_small = suppression.is_small(band["cases"], band["controls"], band["cases"] - band["controls"])
        controls_per_case = WITHHELD if is_small else f"{band['controls'] / band['cases']:.1f}"
        yield band["cohort"], band["from_age"], suppression.count(band["cases"]), controls_per_case


def _cutoffs(findings: Findings, plan: Plan) -> Iterator[_Row]:
    """Yield how many stays had ended at each cutoff. A count is blurred if few ended since the last exact one."""
    if plan.hides_size_of(findings.main_split):
        return
    last_exact = 0
    for _, cutoff, stays, ended, hours in where(findings.cohort.cutoffs, split=findings.main_split).iter_rows():
        is_near_an_end = plan.suppression.is_small(ended, stays - ended)
        is_near_the_last = plan.suppression.is_small(abs(ended - last_exact))
        suppression = plan.for_participants.blurred_if(is_near_the_last and not is_near_an_end)
        if not is_near_an_end and not is_near_the_last:
            last_exact = ended
        yield cutoff, plan.for_participants.count(stays), suppression.part(ended, stays), hours / _HOURS_PER_DAY
