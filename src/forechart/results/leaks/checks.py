"""Run the leak checks on a cohort."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from forechart.results.leaks.acceptance import unaccepted_stops
from forechart.results.leaks.confined import ConfinedItems
from forechart.results.leaks.decisive import decisive_features, uneven_erasures
from forechart.results.leaks.extract import check_extract, exclusive_sources
from forechart.results.leaks.finding import Bar, Classes, Finding, as_table
from forechart.results.leaks.recording import check_recording, recording_statistics
from forechart.results.leaks.sample import Sample, first_moments, first_stays, outcomes_vary_by_stay
from forechart.results.leaks.timing import check_timing
from forechart.study import VISIT_BASELINE, Study
from forechart.tasks.task import Task
from forechart.timeline import Cohort, Timeline
from forechart.typed_tables import where

DEVELOPMENT_SPLITS = ("train", "tuning")
_MAX_LABELS = 10  # the commonest
# Unlike dates and vocabularies, these differences follow from no kind of care and no era.
_TESTS_OF_FORM = ("code_precision", "time_precision", "different_recording", "prediction_time")
_STRONG_VISIT_AUROC = 0.75
# The fractions of each class from which an item is named. Many a minor illness is confined to those who do well.
_MIN_CONFINED_TO_POSITIVES, _MIN_CONFINED_TO_NEGATIVES = 0.03, 0.2


@dataclass(frozen=True)
class LeakCheck:
    """The checks that need no model."""

    study: Study
    task: Task
    prepared: Timeline  # as models may read it
    cohort: Cohort

    def run(self) -> pl.DataFrame:
        """Return the findings as a table of `LEAKS`."""
        findings = []
        splits = self.cohort.moments["split"].unique().sort()
        test_splits = [split for split in splits if split not in DEVELOPMENT_SPLITS]
        development = self.cohort.split(*DEVELOPMENT_SPLITS)
        if development.moments.height:
            findings += self._check(development, "", names_items=True)
            train = self.cohort.split("train")
            findings += uneven_erasures(self.prepared.erased, train)
            findings += decisive_features(self.prepared, train, self.study.seed, self.study.report.suppress_up_to)
        for split in test_splits:
            # Naming a code of the held-out split would invite changes to the study that are tuned to it.
            place = f"In the split '{split}': " if development.moments.height else ""
            findings += self._check(self.cohort.split(split), place, names_items=split != "held_out")
        table = _severest(as_table(findings))
        # A decisive feature is named "code = result", and says nothing new of a code that is already listed.
        code = pl.col("source").str.split(" = ").list.first()
        return table.filter((pl.col("test") != "decisive_feature") | code.is_first_distinct())

    def _check(self, cohort: Cohort, place: str, *, names_items: bool) -> list[Finding]:
        labels = commonest_labels(cohort)
        sample = draw_sample(self.task, self.prepared, cohort, self.study.seed)
        statistics = recording_statistics(sample)
        findings: list[Finding] = []
        has_many_labels = len(cohort.labels) > _MAX_LABELS
        # Billing codes are assigned from the chart, so whatever is confined to one may be the reason for it.
        needs_overwhelming_evidence = has_many_labels and not self.task.labels_are_billing_codes
        if needs_overwhelming_evidence:
            findings += exclusive_sources(sample, self._classes_of_each_label(sample, cohort))
        for label in labels:
            names = class_names(self.task, cohort, label)
            classes = sample.classes(label, names)
            if not classes.positive.any() or not classes.negative.any():
                continue
            of_extract = self._differences(sample, statistics, cohort, label, classes)
            if needs_overwhelming_evidence and any(finding.severity == "stop" for finding in of_extract):
                strict = replace(classes, bar=Bar.overwhelming(len(cohort.labels)))
                overwhelming = self._differences(sample, statistics, cohort, label, strict)
                findings += [one for one in overwhelming if one.severity == "stop" and one.test in _TESTS_OF_FORM]
            # Of many labels, some rightly go with one kind of care or one era, and each has its own drugs and words.
            if has_many_labels or self.task.labels_are_billing_codes:
                findings += [finding._replace(severity="warn") for finding in of_extract if finding.severity == "stop"]
                continue
            findings += of_extract
            if names_items and not unaccepted_stops(as_table(of_extract), self.study).height:
                limit, prevalence = self.study.report.suppress_up_to, _prevalence(cohort, label)
                with_outcome = ConfinedItems(sample, classes, prevalence, _MIN_CONFINED_TO_POSITIVES, limit)
                without = ConfinedItems(
                    sample, classes.both_ways()[1], 1 - prevalence, _MIN_CONFINED_TO_NEGATIVES, limit
                )
                # All that an accepted source holds is confined to one class, so naming its items would say nothing.
                explained = as_table(of_extract).filter(test="one_class_source", severity="stop")["source"].to_list()
                for items in (with_outcome, without):
                    findings += [*items.codes(explained), *items.phrases(explained)]
        return [finding._replace(finding=place + finding.finding) for finding in findings]

    def _differences(
        self, sample: Sample, statistics: pl.DataFrame, cohort: Cohort, label: int, classes: Classes
    ) -> list[Finding]:
        """Return how one label's classes differ in their extraction, their recording and their times of prediction."""
        findings = list(check_extract(sample, classes))
        if not unaccepted_stops(as_table(findings), self.study).height:
            findings += check_recording(statistics, classes)
        if self.task.moments_are_given:
            moments = first_moments(cohort, label, self.study.seed)
            findings += check_timing(moments, self.prepared.stays, classes.names, classes.bar)
        return findings

    def _classes_of_each_label(self, sample: Sample, cohort: Cohort) -> Iterator[Classes]:
        """Yield every label's classes. A subject who has the label at some other moment is in neither."""
        bar, subjects = Bar.overwhelming(len(cohort.labels)), cohort.moments["subject_id"]
        is_positive = (cohort.outcomes > 0).tocsc()
        for label in range(len(cohort.labels)):
            classes = sample.classes(label, class_names(self.task, cohort, label))
            ever_positive = subjects.gather(is_positive[:, [label]].indices).implode()
            is_ever_positive = sample.cohort.moments["subject_id"].is_in(ever_positive).to_numpy()
            yield replace(classes, negative=classes.negative & ~is_ever_positive, bar=bar)


def _severest(findings: pl.DataFrame) -> pl.DataFrame:
    """Keep one finding per test and source: its first stop, or else its first warning."""
    is_stop = pl.col("severity") == "stop"
    severest = findings.filter(is_stop | ~is_stop.any().over("test", "source"))
    return severest.unique(["test", "source"], keep="first", maintain_order=True)


def draw_sample(task: Task, prepared: Timeline, cohort: Cohort, seed: int) -> Sample:
    """Return one moment per subject. For billing codes it is at the first cutoff, as by the last they are no secret."""
    if task.labels_are_billing_codes:
        is_first = (cohort.moments["cutoff"] == cohort.cutoffs[0]).to_numpy()
        cohort = cohort.take(np.flatnonzero(is_first)) if is_first.any() else cohort
    if task.outcome_recurs or (task.moments_are_given and outcomes_vary_by_stay(cohort, prepared.stays)):
        cohort = first_stays(cohort, prepared.stays)
    return Sample.of_last_moments(prepared, cohort, seed)


def commonest_labels(cohort: Cohort) -> list[int]:
    labels: list[int] = np.argsort(-cohort.class_counts()[0], kind="stable")[:_MAX_LABELS].tolist()
    return labels


def class_names(task: Task, cohort: Cohort, label: int) -> tuple[str, str]:
    """Return the words for the subjects with a label's outcome, and for those without."""
    if task.describe(cohort.labels).controls_per_case:
        return "cases", "controls"
    outcome = "the outcome" if len(cohort.labels) == 1 else f"'{cohort.labels[label]}'"
    return f"subjects with {outcome}", "subjects without it"


def _prevalence(cohort: Cohort, label: int) -> float:
    subjects = cohort.moments["subject_id"]
    outcome = cohort.outcome(label)
    return subjects.filter(outcome == 1).n_unique() / subjects.filter(outcome >= 0).n_unique()


def strong_visit_pattern(metrics: pl.DataFrame) -> Iterator[Finding]:
    """Yield a warning if the baseline that reads only when patients came does well in any test split."""
    aurocs = where(metrics, model=VISIT_BASELINE, metric="auroc", subgroup="all").filter(pl.col("split") != "tuning")
    is_strong = (pl.col("value") >= _STRONG_VISIT_AUROC) & (pl.col("low").fill_null(1) > 0.5)
    if splits := aurocs.filter(is_strong)["split"].unique(maintain_order=True).to_list():
        yield Finding(
            "warn",
            VISIT_BASELINE,
            VISIT_BASELINE,
            f"The times and number of visits alone give an AUROC of {_STRONG_VISIT_AUROC} or more in: "
            f"{', '.join(splits)}. Check that the same visits were extracted for cases and controls, and judge each "
            "model by its gain over this baseline.",
        )
