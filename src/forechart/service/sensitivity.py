"""Find the labels of a model that no card may name, since they could endanger the patient."""

import polars as pl

from forechart.models.model import Model
from forechart.tasks.redaction.condition import load_condition
from forechart.tasks.redaction.detector import Detector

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
