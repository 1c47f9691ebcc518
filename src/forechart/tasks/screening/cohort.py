"""The screening cohort: cases, their matched controls, and the days on which they were seen."""

from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl
from scipy import sparse

from forechart.errors import StudyError
from forechart.tasks.context import CohortContext
from forechart.tasks.flow import Flow, among
from forechart.tasks.redaction.condition import Condition
from forechart.tasks.screening.balance import balance
from forechart.tasks.screening.disclosure import index_dates, read_enrolments, recorded_signs, visit_moments
from forechart.tasks.screening.matching import DEMOGRAPHICS, Weights, candidate_pool, fit_weights, match
from forechart.tasks.screening.settings import CaseSource, ScreeningSettings
from forechart.tasks.splits import assign_splits
from forechart.timeline import Cohort, FlowStep, Timeline
from forechart.timeline.cohort import CohortTables
from forechart.timeline.schema import MOMENTS, conform, years_between

DEVELOPMENT = "development"
_BAND_YEARS = 5


def build_matched_cohort(task: ScreeningSettings, context: CohortContext) -> Cohort:
    """Cases and controls come from the whole timeline, and their moments from the `prepared` one."""
    timeline, condition = context.timeline, task.load_condition()
    sources: dict[str, CaseSource] = {context.single_split or DEVELOPMENT: task, **task.validation}
    enrolments = {
        name: read_enrolments(source, context.conventions, timeline.subjects["subject_id"])
        for name, source in sources.items()
        if source.cases
    }
    moments = _eligible_moments(visit_moments(context.prepared, task.moment), timeline.subjects, condition)
    sampler = _Sampler(context, task, condition, _people(timeline, condition, enrolments, moments))
    for name, source in sources.items():
        sampler.add(name, source, enrolments.get(name))

    subjects = pl.concat(sampler.chosen).sort("subject_id")
    moments = moments.join(subjects, on="subject_id").sort("subject_id", "prediction_time")
    if task.follow_up == "before_report":
        moments = moments.filter(pl.col("prediction_time") < pl.col("index_date"))
    onset = pl.when("is_case").then("first_sign")
    return Cohort(
        subjects=subjects.select("subject_id", "split", "is_case", "matched_set", "index_date"),
        moments=conform(moments.with_columns(cutoff=pl.lit("all")), MOMENTS).hstack(
            moments.select("split", group=pl.col("matched_set").cast(pl.String), onset_time=onset)
        ),
        outcomes=sparse.csr_array(moments["is_case"].to_numpy().astype(np.int8)[:, None]),
        labels=(condition.name,),
        cutoffs=("all",),
        flow=tuple(sampler.flow),
        tables=CohortTables(
            balance=pl.concat(sampler.balance, how="vertical_relaxed"), age_bands=pl.concat(sampler.bands)
        ),
    )


def _eligible_moments(moments: pl.DataFrame, subjects: pl.DataFrame, condition: Condition) -> pl.DataFrame:
    age = years_between(pl.col("birth_date"), pl.col("prediction_time"))
    born = moments.join(subjects.select("subject_id", "birth_date"), on="subject_id")
    return born.filter(condition.is_eligible_age(age)).drop("birth_date")


def _people(
    timeline: Timeline, condition: Condition, enrolments: dict[str, pl.DataFrame], moments: pl.DataFrame
) -> pl.DataFrame:
    signs = recorded_signs(timeline, condition)
    reports = [table.select("subject_id", time="report_date", enrolled=True) for table in enrolments.values()]
    signs = pl.concat([signs.with_columns(enrolled=False), *reports], how="diagonal")
    summary = signs.group_by("subject_id").agg(
        pl.col("enrolled").any(),
        first_sign=pl.col("time").min(),
        first_code=pl.col("time").filter("coded").min(),
    )
    return (
        timeline.subjects.join(summary, on="subject_id", how="left")
        .join(index_dates(signs, timeline.stays), on="subject_id", how="left")
        .join(
            moments.group_by("subject_id").agg(first_seen=pl.col("prediction_time").min()),
            on="subject_id",
            how="left",
        )
        .sort("subject_id")
    )


@dataclass
class _Sampler:
    """Draws one cohort after another, so that no subject is in two."""

    context: CohortContext
    task: ScreeningSettings
    condition: Condition
    people: pl.DataFrame
    weights: Weights | None = None
    chosen: list[pl.DataFrame] = field(default_factory=list)
    flow: list[FlowStep] = field(default_factory=list)
    balance: list[pl.DataFrame] = field(default_factory=list)
    bands: list[pl.DataFrame] = field(default_factory=list)

    def add(self, name: str, source: CaseSource, enrolled: pl.DataFrame | None) -> None:
        case_flow, control_flow = Flow(name, "cases"), Flow(name, "controls")
        cases, candidates = self._cases(source, enrolled, case_flow), self._candidates(source, control_flow)
        context = self.context if name == DEVELOPMENT else replace(self.context, single_split=name)
        # Each in the same shares, and before any matching.
        cases, candidates = (
            assign_splits(cases, context, case_flow),
            assign_splits(candidates, context, control_flow),
        )
        if self.weights is None:
            first = pl.col("split") == (context.single_split or "train")
            self.weights = fit_weights(cases.filter(first), candidates.filter(first), DEMOGRAPHICS)

        matched = [
            self._match(own, candidates.filter(pl.col("split") == split))
            for (split,), own in cases.sort("split").group_by("split", maintain_order=True)
        ]
        pairs = pl.concat(
            [
                pl.DataFrame(schema={"case_id": pl.String, "control_id": pl.String, "distance": pl.Float64}),
                *matched,
            ]
        )
        self.bands.append(self._bands(name, cases, pairs))
        cases = case_flow.exclude(cases, ~among("subject_id", pairs["case_id"]), "no control in their age band")
        controls = control_flow.exclude(candidates, ~among("subject_id", pairs["control_id"]), "not matched")
        if cases.is_empty():
            raise StudyError(
                f"The cohort '{name}' has no matched case. Cases ({case_flow}). Controls ({control_flow}).",
                "Check its years and sites, and that subjects have a birth date and a sex.",
            )
        cases = cases.with_row_index("matched_set", 1 + sum(int(table["is_case"].sum()) for table in self.chosen))
        sets = pairs.join(cases.select("matched_set", "index_date", case_id="subject_id"), on="case_id")
        controls = controls.drop("index_date").join(sets, left_on="subject_id", right_on="control_id")
        columns = ("subject_id", "split", "matched_set", "index_date", "first_sign")
        self.chosen.append(pl.concat([cases.select(*columns, is_case=True), controls.select(*columns, is_case=False)]))

        age = years_between(pl.col("birth_date"), pl.col("index_date"))
        candidates = candidates.with_columns(index_date=cases["index_date"].median())
        self.balance.append(balance(name, *(table.with_columns(age=age) for table in (cases, candidates, controls))))
        self.flow += case_flow.steps + control_flow.steps

    def _eligible(self, people: pl.DataFrame, source: CaseSource, flow: Flow) -> pl.DataFrame:
        if source.sites:
            at_site = pl.col("site").str.to_lowercase().is_in([site.lower() for site in source.sites]).fill_null(False)
            people = flow.exclude(people, ~at_site, "at another site")
        if self.condition.sexes:
            is_included = pl.col("sex").is_in(self.condition.sexes).fill_null(False)
            people = flow.exclude(people, ~is_included, f"not recorded as {' or '.join(self.condition.sexes)}")
        people = flow.exclude(people, pl.col("birth_date").is_null(), "no birth date")
        for earlier in self.chosen:
            people = flow.exclude(people, among("subject_id", earlier["subject_id"]), "in an earlier cohort")
        return people

    def _cases(self, source: CaseSource, enrolled: pl.DataFrame | None, flow: Flow) -> pl.DataFrame:
        if enrolled is None:
            cases = flow.start(
                "with a case code",
                self.people.drop_nulls("first_code").with_columns(report_date="first_code"),
            )
            cases = flow.exclude(cases, pl.col("enrolled"), "enrolled")
        else:
            cases = flow.start("enrolled", enrolled.join(self.people, on="subject_id", how="left").sort("subject_id"))
            cases = flow.exclude(cases, pl.col("shard").is_null(), "not in the data")
        year = pl.col("report_date").dt.year()
        in_years = (year.is_in(source.years) if source.years else True) & ~year.is_in(source.exclude_years)
        cases = self._eligible(flow.exclude(cases, ~in_years, "reported in another year"), source, flow)
        age = years_between(pl.col("birth_date"), pl.col("index_date"))
        cases = flow.exclude(
            cases,
            ~self.condition.is_eligible_age(age),
            "outside the ages",
        )
        if self.task.follow_up == "all":
            return flow.exclude(cases, pl.col("first_seen").is_null(), "never seen")
        return flow.exclude(
            cases,
            ~(pl.col("first_seen") < pl.col("index_date")).fill_null(False),
            "not seen before the report",
        )

    def _candidates(self, source: CaseSource, flow: Flow) -> pl.DataFrame:
        people = flow.start("subjects in the data", self.people)
        people = flow.exclude(
            people, pl.col("enrolled").is_not_null(), "enrolled, or with a case code or positive screen"
        )
        return flow.exclude(
            self._eligible(people, source, flow),
            pl.col("first_seen").is_null(),
            "never seen at an eligible age",
        )

    def _match(self, cases: pl.DataFrame, candidates: pl.DataFrame) -> pl.DataFrame:
        if self.task.candidates_per_case:
            candidates = candidate_pool(cases, candidates, self.task.candidates_per_case, self.context.study.seed)
        return match(
            cases,
            candidates,
            controls_per_case=self.task.controls_per_case,
            weights=self.weights,
            band_years=_BAND_YEARS,
            seed=self.context.study.seed,
        )

    def _bands(self, name: str, cases: pl.DataFrame, pairs: pl.DataFrame) -> pl.DataFrame:
        found = pairs.group_by(subject_id="case_id").len("controls")
        band = years_between(pl.col("birth_date"), pl.col("index_date")) // _BAND_YEARS * _BAND_YEARS
        return (
            cases.join(found, on="subject_id", how="left")
            .group_by(band.alias("from_age"))
            .agg(
                cases=pl.len(),
                wanted=pl.len() * self.task.controls_per_case,
                controls=pl.col("controls").sum(),
            )
            .select(pl.lit(name).alias("cohort"), pl.all())
            .sort("from_age")
        )
