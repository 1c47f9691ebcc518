"""Gathering what a run found, and what should worry its reader, for the report."""

import platform
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from forechart.codes.benchmark import BENCHMARK_STAYS, CODE_LISTS
from forechart.models.model import Card
from forechart.pipeline.folder import RunFolder
from forechart.pipeline.preparation import PreparedStudy
from forechart.pipeline.scoring import SUBGROUPS, with_subgroups
from forechart.pipeline.training import lesson_of
from forechart.progress import step
from forechart.results.findings import Findings, ModelFacts
from forechart.results.warnings import worries
from forechart.storage import fingerprint
from forechart.study import FREQUENCY_BASELINE, VISIT_BASELINE
from forechart.study.models import HaimSettings, MihstSettings
from forechart.timeline import Cohort

_PACKAGES = (
    "forechart",
    "polars",
    "numpy",
    "scipy",
    "scikit-learn",
    "torch",
    "transformers",
    "xgboost",
    "xgboost-cpu",
)
_LEARNERS = {
    "xgboost": "XGBoost",
    "logistic": "logistic regression",
    "tree": "a decision tree",
    "forest": "a random forest",
}
_BASELINES = {
    FREQUENCY_BASELINE: "Baseline: reads no chart",
    VISIT_BASELINE: "Baseline: knows only visit count, date and record length",
}


@dataclass(frozen=True)
class Trained:
    path: Path
    card: Card
    key: str
    section: str
    settings: MihstSettings | HaimSettings | None = None
    tables: dict[str, pl.DataFrame] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def provenance(setting: PreparedStudy) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        try:
            versions[package] = version(package)
        except PackageNotFoundError:
            continue
    seeds = {"study": setting.study.seed} | {name: seed for name, _, seed in setting.study.repeats()}
    return {"versions": versions, "seeds": seeds, "inputs": setting.inputs}


def gather_findings(
    setting: PreparedStudy,
    folder: RunFolder,
    trained: list[Trained],
    results: dict[str, pl.DataFrame],
    main_split: str | None,
    warnings: list[str],
) -> Findings:
    study, cohort = setting.study, setting.cohort
    by_model: dict[str, list[pl.DataFrame]] = defaultdict(list)
    for one in trained:
        for name, table in one.tables.items():
            by_model[name].append(table.with_columns(model=pl.lit(one.card.name)))
    tables = {
        **results,
        **cohort.tables,
        **{name: pl.concat(parts, how="diagonal_relaxed") for name, parts in by_model.items()},
        **cohort_tables(setting),
        "descriptions": pl.DataFrame(
            list(trained[0].card.descriptions.items()),
            {"label": pl.String, "description": pl.String},
            orient="row",
        ),
    }
    if cohort.split("train").moments.height:
        from forechart.models.haim.audit import audit

        with step("Auditing for leaks"):
            tables["audit"] = audit(lesson_of(setting, study.seed, folder.work, None), cohort.cutoffs[0])
    stays = cohort.moments.group_by("split").agg(pl.col("stay_id").n_unique())
    inputs = folder.manifest["inputs"]
    findings = Findings(
        study=study,
        task=setting.task,
        labels=cohort.labels,
        cutoffs=cohort.cutoffs,
        models=[_facts(one, trained) for one in trained],
        main_split=main_split,
        tables=tables,
        warnings=warnings,
        assumptions=setting.timeline.ledger.assumptions,
        provenance={
            "versions": folder.manifest["versions"],
            "seeds": {name: str(seed) for name, seed in folder.manifest["seeds"].items()},
            # Files may be named after patients, so only their tables are.
            "inputs": {
                table: fingerprint(*files.values()) if len(files) > 1 else next(iter(files.values()))
                for table, files in inputs.items()
            },
        },
        synthetic=study.data.synthetic or any(one.card.synthetic for one in trained),
        is_paper_benchmark=study.data.format == "mimic3"
        and not study.data.synthetic
        and cohort.labels in CODE_LISTS.values()
        and dict(stays.iter_rows()) == BENCHMARK_STAYS,
    )
    findings.warnings.extend(
        worries(findings, {one.card.name: one.warnings for one in trained if one.card.name == one.section})
    )
    return findings


def cohort_tables(setting: PreparedStudy) -> dict[str, pl.DataFrame]:
    cohort = setting.cohort
    tables = {
        "flow": pl.DataFrame([asdict(flow_step) for flow_step in cohort.flow]),
        "sizes": _sizes(cohort),
        "characteristics": _characteristics(setting),
        "ledger": setting.timeline.ledger.details(),
    }
    if setting.rules:
        with step("Counting redactions"):
            tables["preparation"] = setting.rules.account(setting.timeline, cohort.subjects["subject_id"])
    return tables


def _sizes(cohort: Cohort) -> pl.DataFrame:
    moments = cohort.moments.with_columns(positive=np.asarray((cohort.outcomes > 0).sum(axis=1)) > 0)
    sizes = moments.group_by("split").agg(
        subjects=pl.col("subject_id").n_unique(),
        moments=pl.len(),
        positive_subjects=pl.col("subject_id").filter("positive").n_unique(),
    )
    return sizes.sort(pl.col("split").replace_strict({"train": 0, "tuning": 1, "held_out": 2}, default=3), "split")


def _characteristics(setting: PreparedStudy) -> pl.DataFrame:
    firsts = setting.cohort.moments.group_by("subject_id", "split").agg(pl.col("prediction_time").min())
    people = with_subgroups(firsts, setting.timeline.subjects)
    counts = [
        people.group_by("split", value=pl.col(name).cast(pl.String).fill_null("not recorded"))
        .len("subjects")
        .with_columns(characteristic=pl.lit(name))
        .sort(pl.col("value") != "under 18", "value", "split")
        for name in SUBGROUPS
        if people[name].is_not_null().any()
    ]
    schema = {"split": pl.String, "value": pl.String, "subjects": pl.UInt32, "characteristic": pl.String}
    return pl.concat([pl.DataFrame(schema=schema), *counts])


def _facts(one: Trained, trained: list[Trained]) -> ModelFacts:
    def apart_from_inputs(other: Trained) -> dict[str, Any] | None:
        return other.settings.model_dump(exclude={"inputs", "seeds"}) if other.settings else None

    card, settings = one.card, one.settings
    method = (
        "MIHST"
        if card.family == "mihst"
        else "HAIM" + (f" with {_LEARNERS[settings.learner]}" if isinstance(settings, HaimSettings) else "")
    )
    return ModelFacts(
        name=card.name,
        section=one.section,
        family=card.family,
        inputs=tuple(card.inputs),
        method=_BASELINES.get(card.name) or f"{method} on {' and '.join(card.inputs)}",
        same_but_for_inputs=tuple(
            other.card.name for other in trained if settings and apart_from_inputs(other) == apart_from_inputs(one)
        ),
        threshold=card.calibration.threshold,
        threshold_rule=card.calibration.rule,
        calibration_skipped=card.calibration.skipped,
    )
