"""Build the report's opening: the answers to the four questions that a reviewer asks first."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from forechart.report.alarms import alarm_answer
from forechart.report.blocks import Table, capitalised, format_number, listed, metric_name, sentences, with_interval
from forechart.report.common_sections import at_first_cutoff, overall_metrics
from forechart.report.fairness import fairness_answer
from forechart.results.shareable import ShareableFindings
from forechart.results.shareable.estimates import EXACT
from forechart.typed_tables import first_row, where

_BETTER, _WORSE, _LEVEL = "better", "worse", "not distinguishable"

_Row = dict[str, Any]


class Answer(NamedTuple):
    anchor: str
    question: str
    text: str


@dataclass(frozen=True)
class Summary:
    """The text and the tables that open the report."""

    title: str
    question: str
    answers: list[Answer]
    leaks: Table
    models: Table
    cohort: str

    @property
    def tables(self) -> list[Table]:
        """What goes into `tables/`."""
        rows = [[answer.question, answer.text] for answer in self.answers]
        return [Table("summary", "Summary", ["Question", "Answer"], rows, text_columns=2), self.leaks, self.models]


def build_summary(findings: ShareableFindings) -> Summary:
    """Answer the four questions for the first model, and set it beside the others."""
    split_sizes = [f"{size['subjects']} in the {size['name']}" for size in findings.participants.sizes.to_dicts()]
    best = "Which model is best, and by how much?" if len(findings.trained) > 1 else "How good is the model?"
    leaks = findings.leaks.select("source", "severity", "finding").rows()
    return Summary(
        title=findings.study.report.title or findings.task.title,
        question=findings.task.question,
        answers=[
            Answer("best-model", best, _best_answer(findings)),
            Answer("false-alarms", "How many false alarms would a clinic see?", alarm_answer(findings)),
            Answer("served-less-well", "For whom does it work less well?", fairness_answer(findings)),
            Answer("leaks", "What did the leak checks find?", _leak_answer(findings)),
        ],
        leaks=_leak_table(leaks),
        models=_model_table(findings),
        cohort=f"Subjects: {'; '.join(split_sizes)}.",
    )


def _headline(findings: ShareableFindings, model: str) -> _Row | None:
    place = {"split": findings.main_split, "cutoff": findings.cutoffs[0]}
    return first_row(overall_metrics(findings, model=model, metric=findings.headline_metric, **place))


def _lead_over(findings: ShareableFindings, other: str) -> _Row | None:
    """Return the first model's headline metric minus another's."""
    place = {"split": findings.main_split, "cutoff": findings.cutoffs[0], "metric": findings.headline_metric}
    return first_row(where(findings.results.differences, model=findings.models[0].name, minus=other, **place))


def _verdict(difference: _Row | None) -> str:
    """Say what a paired difference shows about the first model, or nothing if it has no interval."""
    if difference is None or difference["low"] is None:
        return ""
    if difference["low"] > 0:
        return _BETTER
    return _WORSE if difference["high"] < 0 else _LEVEL


def _rivals(findings: ShareableFindings) -> list[str]:
    """List the other models: the trained ones in their order in the tuning split, and then the baselines."""
    return [
        name for name in dict.fromkeys([*findings.ranking, *findings.shown_names]) if name != findings.models[0].name
    ]


def _best_answer(findings: ShareableFindings) -> str:
    lead, split = findings.models[0].name, findings.split_name(findings.main_split)
    estimate = _headline(findings, lead)
    if estimate is None:
        return "This cannot be said, because no subject was held out and scored."
    metric = metric_name(findings.headline_metric).replace("Micro", "micro")
    figure = with_interval(estimate)
    if estimate["form"] == EXACT and estimate["low"] is not None:
        figure = figure.replace(" (", " (95% interval ")
    trained = [name for name in _rivals(findings) if name in {model.name for model in findings.trained}]
    subject = f"its {metric}" if trained else f"the {metric} of {lead}"
    ahead, level, behind = (
        [name for name in trained[1:] if _verdict(_lead_over(findings, name)) == verdict]
        for verdict in (_WORSE, _LEVEL, _BETTER)
    )
    return sentences(
        _choice(findings),
        f"In the {split}{at_first_cutoff(findings)}, {subject} is {figure}.",
        "No subject was held out, so this runs high." * (findings.main_split == "tuning"),
        "Too few subjects lie behind it to show an exact figure." * findings.is_too_small(findings.main_split),
        _comparison(findings, trained[0]) if trained else "",
        f"It is clearly worse than {listed(ahead)}." * bool(ahead),
        f"It cannot be told apart from {listed(level, 'or')}." * bool(level),
        f"It is clearly better than {listed(behind)}." * bool(behind),
        _comparison(findings, findings.baseline) if findings.baseline else "",
    )


def _choice(findings: ShareableFindings) -> str:
    """Say why the report leads with its first model."""
    lead = findings.models[0].name
    if len(findings.trained) <= 1:
        return ""
    if len(findings.ranking) > 1:
        return f"{lead} did best in the tuning split."
    reason = "Cross-validation leaves no separate data" if findings.folds else "There is no tuning result"
    which = "which combines other models" if findings.study.members(lead) else "the study's first model"
    return f"{reason} to choose a model on, so this report leads with {lead}, {which}."


def _comparison(findings: ShareableFindings, other: str) -> str:
    """Give the paired difference from another model, and say what it shows."""
    difference = _lead_over(findings, other)
    if difference is None or difference["value"] is None:
        return ""
    name = other
    if other == findings.baseline:
        name = f"the baseline, {other}"
    elif other in findings.ranking:
        name = f"the runner-up, {other}"
    figure = with_interval(difference, "+").replace(" (", ", interval ").removesuffix(")")
    if not (verdict := _verdict(difference)):
        return f"It differs by {format_number(difference['value'], sign='+')} from {name}."
    relation = "cannot be told apart from" if verdict == _LEVEL else f"is clearly {verdict} than"
    return f"It {relation} {name} (difference {figure})."


def _model_table(findings: ShareableFindings) -> Table:
    """Tabulate each model's headline metric, and how far the first model is ahead of it."""
    lead, metric = findings.models[0].name, metric_name(findings.headline_metric)
    methods = {model.name: model.method for model in findings.models}
    rows = []
    for model in (lead, *_rivals(findings)):
        if estimate := _headline(findings, model):
            difference = _lead_over(findings, model)
            rows.append(
                [model, methods[model], _verdict(difference), with_interval(estimate), with_interval(difference, "+")]
            )
    caption = sentences(
        f"{metric} is 0.5 by chance and 1 for a perfect ranking.",
        "Under each figure is its 95% interval. Differences are paired: both models are scored on the same patients.",
        "Each subject was scored by models that were trained on the other folds." * bool(findings.folds),
        "A model with several seeds has their mean." * bool(findings.results.seeds.height),
        findings.task.cutoffs,
    )
    header = ["model", "method", "verdict", findings.headline_metric, "difference"]
    return Table(
        "headline",
        f"All models in the {findings.split_name(findings.main_split)}{at_first_cutoff(findings)}",
        ["Model", metric, f"{lead} minus this model", f"{lead} is"],
        [
            [f"{model} \u2013 {method}", value, difference, capitalised(verdict)]
            for model, method, verdict, value, difference in rows
        ],
        caption,
        for_csv=Table("headline", "", header, rows, text_columns=3),
    )


def _leak_answer(findings: ShareableFindings) -> str:
    count, stops = findings.leaks.height, where(findings.leaks, severity="stop").height
    suspects = [model.name for model in findings.trained if model.suspects_a_leak]
    if not count and not suspects:
        return (
            "The leak checks found nothing. They look for sources, dates, codes and phrases that give the outcome "
            "away. They cannot rule out every leak, such as a fact that was recorded later than its time stamp says."
        )
    findings_in_words = "1 possible leak, which is" if count == 1 else f"{count} possible leaks, which are"
    return sentences(
        f"The checks found {findings_in_words} listed below." * bool(count),
        f"{stops} would have stopped the run, had the study not accepted {'it' if stops == 1 else 'them'}."
        * bool(stops),
        f"For {listed(suspects)}, the wording of the notes alone all but decides the outcome." * bool(suspects),
        "A leak would make every figure in this report look better than it is.",
    )


def _leak_table(rows: list[tuple[str, ...]]) -> Table:
    by_severity = [[severity, source, finding] for source, severity, finding in rows]
    for_csv = Table("leak_audit", "", ["Severity", "Source", "Finding"], by_severity, text_columns=3)
    return Table(
        "leak_audit", "Possible leaks", ["Source", "Severity", "Finding"], rows, text_columns=3, for_csv=for_csv
    )
