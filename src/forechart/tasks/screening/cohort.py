"""The screening cohort: cases, their matched controls, and the days on which they were seen."""

from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl
from scipy import sparse

from forechart.errors import StudyError
from forechart.tasks.at_risk import keep_at_risk
from forechart.tasks.context import CohortContext
from forechart.tasks.flow import Flow, among
from forechart.tasks.redaction.classifier import train_classifier
from forechart.tasks.redaction.condition import Condition
from forechart.tasks.redaction.detector import Detector
from forechart.tasks.screening.balance import balance
from forechart.tasks.screening.covariates import Covariates
from forechart.tasks.screening.disclosure import index_dates, read_enrolments, visit_moments
from forechart.tasks.screening.matching import Weights, fit_weights, match
from forechart.tasks.screening.pool import candidate_pool
from forechart.tasks.screening.settings import CaseSource, ScreeningSettings
from forechart.tasks.screening.signs import (
    CODE,
    NOTE,
    SCREEN,
    check_case_codes_can_match,
    check_local_systems,
    check_screens,
    check_sign_rates,
    recorded_signs,
)
from forechart.tasks.screening.wording import ages_in_words, other_years_in_words
from forechart.tasks.splits import assign_splits
from forechart.timeline import Cohort, FlowStep, Timeline
from forechart.timeline.cohort import CohortTables
from forechart.timeline.schema import MOMENTS, conform, years_between

DEVELOPMENT = "development"
_ENROLMENT = "enrolment"
_BAND_YEARS = 5
_AGE_AT_INDEX = years_between(pl.col("birth_date"), pl.col("index_date"))
_PAIRS = pl.Schema({"case_id": pl.String(), "control_id": pl.String(), "distance": pl.Float64()})


def build_matched_cohort(task: ScreeningSettings, context: CohortContext) -> Cohort:
    """Draw the cases and matched controls of the development cohort and of each validation cohort.

    Subjects are chosen from the whole timeline, and their moments come from the `prepared` one.
    """
    timeline, condition = context.timeline, task.load_condition()
    warnings = [*check_case_codes_can_match(timeline, condition), *check_local_systems(timeline, condition)]
    sources: dict[str, CaseSource] = {context.single_split or DEVELOPMENT: task, **task.validation}
    enrolments = {name: read_enrolments(source, name, context) for name, source in sources.items() if source.cases}
    moments = _eligible_moments(visit_moments(context.prepared, task.moment), timeline.subjects, condition)
    alive = Flow(next(iter(sources)), "days of care")
    moments = keep_at_risk(alive.start("days of care in the data", moments), timeline, alive)
    signs = _signs(context, condition, enrolments)
    warnings += check_screens(condition) + check_sign_rates(signs, timeline.subjects.height)
    histories = _subject_histories(timeline, signs, moments)
    sampler = _CohortSampler(context, task, condition, histories, moments)
    for name, source in sources.items():
        sampler.add(name, source, enrolments.get(name))

    subjects = pl.concat(sampler.chosen).sort("subject_id")
    moments = moments.join(subjects, on="subject_id").sort("subject_id", "prediction_time")
    if task.follow_up == "before_report":
        moments = moments.filter(pl.col("prediction_time") < pl.col("index_date"))
    if split_date := context.study.split.held_out_after:
        moments = moments.remove(pl.col("split").is_in(["train", "tuning"]), pl.col("prediction_time") >= split_date)
    onset = pl.when("is_case").then("first_sign")
    return Cohort(
        subjects=subjects.select("subject_id", "split", "is_case", "matched_set", "index_date"),
        moments=conform(moments.with_columns(cutoff=pl.lit("all")), MOMENTS).hstack(
            moments.select("split", group=pl.col("matched_set").cast(pl.String), onset_time=onset)
        ),
        outcomes=sparse.csr_array(moments["is_case"].to_numpy().astype(np.int8)[:, None]),
        labels=(condition.name,),
        cutoffs=("all",),
        flow=(*sampler.flow, *(alive.steps if len(alive.steps) > 1 else ())),
        warnings=tuple(warnings),
        tables=CohortTables(
            balance=pl.concat(sampler.balance, how="vertical_relaxed"), age_bands=pl.concat(sampler.age_bands)
        ),
    )


def _eligible_moments(moments: pl.DataFrame, subjects: pl.DataFrame, condition: Condition) -> pl.DataFrame:
    """Keep the moments at which the subject is of an eligible age."""
    age = years_between(pl.col("birth_date"), pl.col("prediction_time"))
    with_birth_dates = moments.join(subjects.select("subject_id", "birth_date"), on="subject_id")
    return with_birth_dates.filter(condition.is_eligible_age(age)).drop("birth_date")


def _signs(context: CohortContext, condition: Condition, enrolments: dict[str, pl.DataFrame]) -> pl.DataFrame:
    """Return each subject's enrolments, and the signs of the condition in their chart."""
    timeline, detector = context.timeline, Detector(condition, train_classifier(condition.examples))
    key = (condition.model_dump(), condition.examples.model_dump(), timeline.descriptions())
    recorded = context.cached("signs", key, lambda: recorded_signs(timeline, detector))
    reports = [table.select("subject_id", time="report_date", sign=pl.lit(_ENROLMENT)) for table in enrolments.values()]
    return pl.concat([recorded, *reports], how="diagonal")


def _subject_histories(timeline: Timeline, signs: pl.DataFrame, moments: pl.DataFrame) -> pl.DataFrame:
    """Return the subjects with the facts that decide who can be a case or a control.

    `signs` lists the kinds of sign that each has. For a subject with none, it and the times of signs are null.
    `report_index` is what the `index_date` would be without screens and notes, and `first_seen` is the first moment
    at an eligible age.
    """
    if timeline.has_shared_persons:
        raise StudyError(
            "Some subjects share a person_id, so one person could be both a case and a control.",
            "Screening needs each person's whole record. Map the person's id to subject_id.",
        )
    sign, time = pl.col("sign"), pl.col("time")
    summary = signs.group_by("subject_id").agg(
        signs=sign.unique(), first_sign=time.min(), first_code=time.filter(sign == CODE).min()
    )
    by_reports = index_dates(signs.filter(sign.is_in([_ENROLMENT, CODE])), timeline.stays)
    first_moments = moments.group_by("subject_id").agg(first_seen=pl.col("prediction_time").min())
    return (
        timeline.subjects.join(summary, on="subject_id", how="left")
        .join(index_dates(signs, timeline.stays), on="subject_id", how="left")
        .join(by_reports.rename({"index_date": "report_index"}), on="subject_id", how="left")
        .join(first_moments, on="subject_id", how="left")
        .sort("subject_id")
    )


def _has(sign: str) -> pl.Expr:
    return pl.col("signs").list.contains(sign).fill_null(False)


def _count_days(name: str, cases: pl.DataFrame, moments: pl.DataFrame) -> list[FlowStep]:
    """Count the days before the cases' reports that an earlier screen or note takes from their follow-up."""
    flow, time = Flow(name, "days"), pl.col("prediction_time")
    days = moments.join(cases, on="subject_id").filter(time < pl.col("report_index"))
    days = flow.start("cases' days before the report", days)
    flow.exclude(days, time >= pl.col("index_date"), f"from an earlier {SCREEN}, or {NOTE}")
    return flow.steps if len(flow.steps) > 1 else []


@dataclass
class _CohortSampler:
    """Draws one cohort after another, so that no subject is in two."""

    context: CohortContext
    task: ScreeningSettings
    condition: Condition
    subjects: pl.DataFrame  # from `_subject_histories`
    moments: pl.DataFrame  # of everyone
    weights: Weights | None = None  # for matching; fitted on the first cohort and reused for the others
    covariates: Covariates = field(init=False)  # likewise
    chosen: list[pl.DataFrame] = field(default_factory=list)
    flow: list[FlowStep] = field(default_factory=list)
    balance: list[pl.DataFrame] = field(default_factory=list)
    age_bands: list[pl.DataFrame] = field(default_factory=list)

    def add(self, name: str, source: CaseSource, enrolled: pl.DataFrame | None) -> None:
        """Draw one cohort, and record its flow, its balance and its age bands."""
        case_flow, control_flow = Flow(name, "cases"), Flow(name, "controls")
        cases = self._select_cases(source, enrolled, case_flow)
        candidates = self._select_candidates(source, control_flow)

        # Cases and candidates are each split in the same proportions, and before any matching.
        context = self.context if name == DEVELOPMENT else replace(self.context, single_split=name)
        reported = dict.fromkeys(["prediction_time", "outcome_known_at"], "report_date")
        cases = assign_splits(cases.with_columns(**reported), context, case_flow).drop(*reported)
        candidates = assign_splits(candidates, context, control_flow, undated_like=cases)
        if self.weights is None:
            is_fitted_on = pl.col("split") == (context.single_split or "train")
            fitted = [group.filter(is_fitted_on) for group in (cases, candidates)]
            self.covariates = Covariates.fit(context.timeline, self.task.match_on, fitted[0]["subject_id"])
            self.weights = fit_weights(*self.covariates.for_matching(*fitted), self.covariates.on)

        pairs = self._match_within_splits(cases, candidates)
        self.age_bands.append(self._count_by_age_band(name, cases, pairs))
        cases = case_flow.exclude(cases, ~among("subject_id", pairs["case_id"]), "no control in their age band")
        controls = control_flow.exclude(candidates, ~among("subject_id", pairs["control_id"]), "not matched")
        if cases.is_empty():
            raise StudyError(
                f"The cohort '{name}' has no matched case. Cases ({case_flow}). Controls ({control_flow}).",
                "Check its years and sites, and that subjects have a birth date and a sex.",
            )
        cases, controls = self._number_matched_sets(cases, controls, pairs)
        columns = ("subject_id", "split", "matched_set", "index_date", "first_sign")
        self.chosen.append(pl.concat([cases.select(*columns, is_case=True), controls.select(*columns, is_case=False)]))

        # Candidates have no index date, so their age is taken at the cases' median one.
        candidates = candidates.with_columns(index_date=cases["index_date"].median())
        with_ages = [group.with_columns(age=_AGE_AT_INDEX) for group in (cases, candidates, controls)]
        self.balance.append(balance(name, self.covariates, *with_ages))
        self.flow += case_flow.steps + control_flow.steps
        if self.task.follow_up == "before_report":
            self.flow += _count_days(name, cases, self.moments)

    def _number_matched_sets(
        self, cases: pl.DataFrame, controls: pl.DataFrame, pairs: pl.DataFrame
    ) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Give each case the next `matched_set` number, and each control its case's number and index date."""
        earlier_sets = sum(int(cohort["is_case"].sum()) for cohort in self.chosen)
        cases = cases.with_row_index("matched_set", offset=earlier_sets + 1)
        sets = pairs.join(cases.select("matched_set", "index_date", case_id="subject_id"), on="case_id")
        return cases, controls.drop("index_date").join(sets, left_on="subject_id", right_on="control_id")

    def _keep_eligible(self, subjects: pl.DataFrame, source: CaseSource, flow: Flow) -> pl.DataFrame:
        """Apply the rules that cases and controls share."""
        if source.sites:
            at_site = pl.col("site").str.to_lowercase().is_in([site.lower() for site in source.sites]).fill_null(False)
            subjects = flow.exclude(subjects, ~at_site, f"not at the site {' or '.join(source.sites)}")
        if self.condition.sexes:
            is_included = pl.col("sex").is_in(self.condition.sexes).fill_null(False)
            subjects = flow.exclude(subjects, ~is_included, f"not recorded as {' or '.join(self.condition.sexes)}")
        subjects = flow.exclude(subjects, pl.col("birth_date").is_null(), "no birth date")
        if self.chosen:
            earlier = pl.concat(cohort["subject_id"] for cohort in self.chosen)
            subjects = flow.exclude(subjects, among("subject_id", earlier), "in an earlier cohort")
        return subjects

    def _select_cases(self, source: CaseSource, enrolled: pl.DataFrame | None, flow: Flow) -> pl.DataFrame:
        """Return the eligible cases: the `enrolled` subjects or, with no such table, those with a case code."""
        if enrolled is None:
            coded = self.subjects.drop_nulls("first_code").with_columns(report_date="first_code")
            cases = flow.start("with a case code", coded)
            cases = flow.exclude(cases, _has(_ENROLMENT), "enrolled")
        else:
            cases = flow.start("enrolled", enrolled.join(self.subjects, on="subject_id", how="left").sort("subject_id"))
            cases = flow.exclude(cases, pl.col("shard").is_null(), "not in the data")

        year = pl.col("report_date").dt.year()
        is_in_years = ~year.is_in(source.exclude_years)
        if source.years:
            is_in_years &= year.is_in(source.years)
        cases = flow.exclude(cases, ~is_in_years, other_years_in_words(source))
        cases = self._keep_eligible(cases, source, flow)
        cases = flow.exclude(
            cases, ~self.condition.is_eligible_age(_AGE_AT_INDEX), f"not aged {ages_in_words(self.condition)}"
        )
        if self.task.follow_up == "all":
            return flow.exclude(cases, pl.col("first_seen").is_null(), "never seen")
        for date, sign in (("report_index", "the report"), ("index_date", f"a {SCREEN}, or {NOTE}")):
            is_seen_before = (pl.col("first_seen") < pl.col(date)).fill_null(False)
            cases = flow.exclude(cases, ~is_seen_before, f"not seen before {sign}")
        return cases

    def _select_candidates(self, source: CaseSource, flow: Flow) -> pl.DataFrame:
        """Return the eligible subjects with no sign of the condition, from whom controls are drawn."""
        subjects = flow.start("subjects in the data", self.subjects)
        subjects = flow.exclude(subjects, _has(_ENROLMENT) | _has(CODE), "enrolled, or with a case code")
        for sign in (SCREEN, NOTE):
            subjects = flow.exclude(subjects, _has(sign), f"with a {sign}")
        subjects = self._keep_eligible(subjects, source, flow)
        return flow.exclude(
            subjects, pl.col("first_seen").is_null(), f"never seen while aged {ages_in_words(self.condition)}"
        )

    def _match_within_splits(self, cases: pl.DataFrame, candidates: pl.DataFrame) -> pl.DataFrame:
        """Return the pairs of a case and a control. Both are always of the same split."""
        pairs = [pl.DataFrame(schema=_PAIRS)]
        for (split,), split_cases in cases.sort("split").group_by("split", maintain_order=True):
            pairs.append(self._match(split_cases, candidates.filter(pl.col("split") == split)))
        return pl.concat(pairs)

    def _match(self, cases: pl.DataFrame, candidates: pl.DataFrame) -> pl.DataFrame:
        if self.task.candidates_per_case:
            candidates = candidate_pool(cases, candidates, self.task.candidates_per_case, self.context.study.seed)
        return match(
            *self.covariates.for_matching(cases, candidates),
            controls_per_case=self.task.controls_per_case,
            on=self.covariates.on,
            weights=self.weights,
            band_years=_BAND_YEARS,
            seed=self.context.study.seed,
        )

    def _count_by_age_band(self, name: str, cases: pl.DataFrame, pairs: pl.DataFrame) -> pl.DataFrame:
        """Count each age band's cases, the controls that were wanted for them, and those that were found."""
        controls_per_case = pairs.group_by(subject_id="case_id").len("controls")
        band = _AGE_AT_INDEX // _BAND_YEARS * _BAND_YEARS
        return (
            cases.join(controls_per_case, on="subject_id", how="left")
            .group_by(band.alias("from_age"))
            .agg(
                cases=pl.len(),
                wanted=pl.len() * self.task.controls_per_case,
                controls=pl.col("controls").sum(),
            )
            .select(pl.lit(name).alias("cohort"), pl.all())
            .sort("from_age")
        )
