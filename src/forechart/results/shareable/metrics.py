"""Suppress one model's metrics in one split and cutoff. A fraction with a known denominator amounts to a count."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
import polars as pl

from forechart.results.findings import Findings
from forechart.results.one_label import CALIBRATION_METRICS, confusion_metrics
from forechart.results.several_labels import UNSEEN_COUNTS
from forechart.results.shareable import estimates
from forechart.results.shareable.estimates import Row
from forechart.results.shareable.plan import Plan
from forechart.results.suppression import Bounds, Suppression, is_exact
from forechart.results.tables import PLACE, MetricTables
from forechart.study import FREQUENCY_BASELINE
from forechart.typed_tables import first_row, where

# With one positive among more than 20 predictions, an AUROC can be near any multiple of 0.05. So it can with more.
_ROUGH_AUROC_STEP = 0.05
_MIN_PREDICTIONS_FOR_ROUGH_AUROC = 21
_OF_THE_ALERT_RATE = ("random_found_before_onset", "random_controls_ever_flagged")


@dataclass(frozen=True)
class Assessment:
    """One model's exact results in one split and cutoff, with what may be shown of them."""

    findings: Findings
    plan: Plan
    model: str
    split: str
    results: MetricTables

    @property
    def suppression(self) -> Suppression:
        return self.plan.suppression

    @property
    def has_one_label(self) -> bool:
        return len(self.findings.labels) == 1

    @cached_property
    def overall(self) -> dict[str, Row]:
        return {row["metric"]: row for row in where(self.results.metrics, subgroup="all").iter_rows(named=True)}

    @cached_property
    def subjects(self) -> tuple[int, int]:
        """The numbers of subjects who ever have the outcome, and who never do."""
        row = next(iter(self.overall.values()))
        return row["positive_subjects"], row["subjects"] - row["positive_subjects"]

    @cached_property
    def classes(self) -> tuple[int, int]:
        """The numbers of positive and of negative predictions, or zeros if there is only one class."""
        points = self.results.operating_points
        return (points["true_positives"][-1], points["false_positives"][-1]) if points.height else (0, 0)

    @cached_property
    def is_too_small(self) -> bool:
        """Whether the size of the split or of a class is hidden. Nearly every metric would give it away."""
        counts = (sum(self.subjects), self.subjects[0], *self.classes)
        return self.plan.hides_size_of(self.split) or self.suppression.is_small(*counts)

    @cached_property
    def shows_hidden_training_rate(self) -> bool:
        """Whether the model's score is the outcome's rate in a training split whose counts are hidden."""
        train = first_row(where(self.findings.data.sizes, split="train"))
        if self.model != FREQUENCY_BASELINE:
            return False
        if self.findings.folds:  # its training split is not counted, and is the pooled cohort less a tuning split
            subjects, positives = where(self.findings.data.sizes, split="held_out")[
                "subjects", "positive_subjects"
            ].row(0)
            fraction = 1 - self.findings.study.split.tuning
            return self.suppression.is_small(
                *(int(fraction * count) or count for count in (positives, subjects - positives))
            )
        if train is None:  # a validation, whose baseline was trained in another run
            return bool(self.suppression.limit)
        positives, subjects = train["positive_subjects"], train["subjects"]
        negatives = subjects - positives if self.has_one_label else None
        return self.plan.hides_size_of("train") or self.suppression.is_small(positives, negatives)

    @cached_property
    def confusion(self) -> tuple[int, int, int, int] | None:
        """The true positives, false positives, false negatives and true negatives by the model's flags."""
        confusion = self.results.confusion.drop(*PLACE)
        return confusion.row(0) if confusion.height and all(self.classes) else None

    @cached_property
    def cases_found(self) -> Bounds | None:
        """What may be said of the number of cases who were flagged before their onset."""
        leads = self.results.lead_times["lead_days"]
        return self.suppression.bounds_of_parts([leads.count(), leads.null_count()])[0]

    def metrics(self) -> Iterator[Row]:
        """Yield every overall metric, and the headline metric of each subgroup that is large enough."""
        if self.is_too_small:
            yield from map(self._of_small_split, self.overall.values())
            return
        changed = self._of_one_label() if self.has_one_label else self._of_several_labels()
        # With several labels, any one of the baseline's rates may be of a small count.
        may_tell_a_rate = self.model == FREQUENCY_BASELINE and not self.has_one_label and self.suppression.limit
        if self.shows_hidden_training_rate or may_tell_a_rate:
            changed |= self._withheld(*CALIBRATION_METRICS)
        for metric, row in self.overall.items():
            yield changed[metric] if metric in changed and row["value"] is not None else estimates.exact(row)
        aurocs = where(self.results.metrics, metric=self.findings.headline_metric)
        yield from estimates.of_subgroups(
            aurocs, self.suppression, has_one_label=self.has_one_label, is_matched=self.plan.is_matched
        )

    def _of_small_split(self, row: Row) -> Row:
        if row["value"] is None:
            return estimates.exact(row)
        if row["metric"] == self.findings.headline_metric and sum(self.classes) >= _MIN_PREDICTIONS_FOR_ROUGH_AUROC:
            return estimates.rough(row, _ROUGH_AUROC_STEP)
        return estimates.withheld(row)

    def _withheld(self, *metrics: str) -> dict[str, Row]:
        return {metric: estimates.withheld(self.overall[metric]) for metric in metrics if metric in self.overall}

    def _of_several_labels(self) -> dict[str, Row]:
        at_half = self.results.labels.select("true_positives", "false_positives", "false_negatives").sum().row(0)
        counts = {"micro_f1": at_half, "macro_f1": at_half}
        if self.confusion:
            counts |= dict.fromkeys(["micro_f1_tuned", "macro_f1_tuned"], self.confusion[:3])
        changed = {name: estimates.f1(self.overall[name], cells, self.suppression) for name, cells in counts.items()}
        # Beside the number of positives, precision and recall tell each count.
        for ending in ("", "_tuned"):
            cells = counts.get(f"micro_f1{ending}")
            if self.suppression.is_small(*cells) if cells else self.suppression.limit:
                changed |= self._withheld(f"micro_precision{ending}", f"micro_recall{ending}")
        if unseen := self.overall.get("subjects_with_unseen_codes"):
            subjects = round(unseen["value"])
            if self.suppression.is_small(subjects, sum(self.subjects) - subjects):
                changed |= self._withheld(*UNSEEN_COUNTS)
        return changed

    def _of_one_label(self) -> dict[str, Row]:
        changed = self._at_threshold() | self._lead_times()
        if self.suppression.is_small(self.subjects[1]):
            changed |= self._withheld("auroc_by_patient")
        if self.suppression.is_small(*self.results.sizes["negative_subjects"]):  # its interval can tell their number
            changed |= self._withheld("specificity")
        return changed

    def _at_threshold(self) -> dict[str, Row]:
        """Give each metric that depends on a small cell of the confusion matrix as a range."""
        prevalence = self.findings.study.evaluation.prevalence
        one = np.ones(1)
        names = list(confusion_metrics(one, one, one, one, prevalence))
        if self.confusion is None:
            return self._without_confusion(*names)
        if not self.suppression.is_small(*self.confusion):
            return {}
        true_positives, false_positives, false_negatives, true_negatives = self.confusion
        true_bounds = self.suppression.bounds_of_parts([true_positives, false_negatives])[0]
        false_bounds = self.suppression.bounds_of_parts([false_positives, true_negatives])[0]
        changed = self._withheld(*names, *_OF_THE_ALERT_RATE)
        if true_bounds and false_bounds:
            # Each metric is monotonic in both counts, so its extremes lie at the corners.
            true, false = np.array(list(product(true_bounds, false_bounds)), np.float64).T
            corners = confusion_metrics(true, false, self.classes[0] - true, self.classes[1] - false, prevalence)
            changed |= {name: estimates.in_range(self.overall[name], values) for name, values in corners.items()}
        for metric, bounds in (("sensitivity", true_bounds), ("specificity", false_bounds)):
            if is_exact(bounds):
                del changed[metric]
        return changed

    def _without_confusion(self, *metrics: str) -> dict[str, Row]:
        """Withhold the metrics at the threshold of a split that has one class, if few moments lie on either side."""
        accuracy = self.overall["accuracy"]["value"]
        if accuracy is None:
            return {}
        # Its moments are not counted here. They are at least as many as its subjects, so this errs on the safe side.
        fewest = min(accuracy, 1 - accuracy) * sum(self.subjects)
        return self._withheld(*metrics) if 0 < fewest < self.suppression.limit + 1 and self.suppression.limit else {}

    def _lead_times(self) -> dict[str, Row]:
        cases = self.results.lead_times
        if cases.is_empty():
            return {}
        changed = {}
        totals = dict.fromkeys(["found_before_onset", "missed_before_onset", "found_at_first_moment"], cases.height)
        for metric, total in (totals | {"controls_ever_flagged": self.subjects[1]}).items():
            row = self.overall[metric]
            count = round((row["value"] or 0) * total)
            bounds = self.suppression.bounds_of_parts([count, total - count])[0]
            if bounds is None:
                changed[metric] = estimates.withheld(row)
            elif not is_exact(bounds):
                changed[metric] = estimates.in_range(row, (end / total for end in bounds))
        found = cases["lead_days"].count()
        found_later = cases.filter(pl.col("lead_days") < pl.col("longest_days")).height
        if is_exact(self.cases_found) and self.suppression.is_small(found_later):
            changed |= self._withheld("found_at_first_moment")
        if self.suppression.is_small(found):
            changed |= self._withheld("mean_lead_days", "median_lead_days")
        elif not is_exact(self.cases_found):  # the digits of a mean of whole days would tell how many it is of
            changed["mean_lead_days"] = estimates.rounded(self.overall["mean_lead_days"], 1)
        if self.suppression.is_small(cases.height):
            changed |= self._withheld("random_found_before_onset", "random_mean_lead_days")
        return changed

    @cached_property
    def hides_a_label(self) -> bool:
        positives = self.results.labels["positive_subjects"]
        return self.suppression.is_small(*positives, *(sum(self.subjects) - positives))
