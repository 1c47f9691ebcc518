"""Find the labels and the reasons that no card may give, since they could endanger the patient."""

import polars as pl

from forechart.models.model import Model
from forechart.tasks.redaction.classifier import train_classifier
from forechart.tasks.redaction.condition import load_condition
from forechart.tasks.redaction.detector import Detector
from forechart.tasks.redaction.events import split_hidden
from forechart.tasks.redaction.memory import Memory
from forechart.tasks.redaction.notes import sentences

_ALWAYS_SENSITIVE = "ipv"


def sensitive_labels(model: Model) -> list[str]:
    """Return the labels that are codes or names of a sensitive condition.

    A task that redacts a condition is taken to predict it, unless its labels are billing codes, which speak for
    themselves.
    """
    labels, rules = model.card.labels, model.task.rules
    if model.description.is_sensitive or (rules and not model.task.labels_are_billing_codes):
        return labels
    codes, found = pl.DataFrame({"code": labels}), set[str]()
    # ICD codes go by the condition's lists alone, as they do in redaction.
    names = ["" if label.startswith("ICD") else f"{label} {model.card.descriptions.get(label, '')}" for label in labels]
    for condition in (load_condition(_ALWAYS_SENSITIVE), *([rules.condition] if rules else [])):
        is_named = Detector(condition, None).has_phrase(pl.Series(names))
        found.update(codes.filter(condition.is_hidden_code() | is_named)["code"])
    return [label for label in labels if label in found]


class SensitiveReasons:
    """Finds the reasons that a screening model's redaction would remove. Any thread may call it.

    A forecast's model need not redact anything, and its card can be on screen with the patient's partner in the room.
    """

    def __init__(self) -> None:
        condition = load_condition(_ALWAYS_SENSITIVE)
        self._detector = Detector(condition, train_classifier(condition.examples))
        self._memory = Memory()

    def __call__(self, reasons: pl.DataFrame) -> pl.Series:
        is_passage = pl.col("modality") == "notes"
        without_numbers = pl.col("detail").str.replace_all(r"[\d.]+", "")  # they change from call to call
        wordings = reasons.select(
            kind=pl.when(is_passage).then(pl.lit("note")),
            code=pl.col("code").fill_null(""),
            description="source",
            text_value=pl.when(is_passage).then("detail").otherwise(without_numbers),
        )
        return pl.Series(
            self._memory.recall("reason", wordings, lambda new: self._judge(wordings[new])), dtype=pl.Boolean
        )

    def _judge(self, wordings: pl.DataFrame) -> pl.Series:
        wordings, hidden = wordings.with_row_index("number"), list[int]()
        passages, others = wordings.filter(kind="note"), wordings.remove(kind="note")
        if passages.height:
            removed = sentences(passages, self._detector).drop_nulls("rule")
            hidden += passages["number"][removed["note"]].to_list()
        if others.height:
            hidden += split_hidden(others, {}, self._detector)[1]["number"].to_list()
        return wordings["number"].is_in(hidden)
