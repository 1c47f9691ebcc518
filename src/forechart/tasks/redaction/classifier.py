"""A linear classifier that finds disclosures by their wording. It is trained from a condition's examples."""

import base64
import zlib
from functools import lru_cache
from importlib.resources import files
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic import BaseModel
from scipy import sparse

from forechart.errors import StudyError
from forechart.tasks.redaction.clauses import clauses, is_negated, stated_clauses, windows
from forechart.tasks.redaction.condition import Examples
from forechart.tasks.redaction.hashing import COLUMNS, SentenceFeatures, tokenise

LABELS = ("affirms", "mentions", "harmless")
_OWN_EXAMPLE_WEIGHT, _OWN_EXAMPLE_SCALE = 100, 0.5
_CLAUSE_MARGIN, _WINDOW_MARGIN = 0.4, 0.65  # words out of their context must score this much higher
_CLEAR_MENTION = 0.45  # the score from which a mention may be an affirmation
_ANSWERED_NO = r"(?i)^(.*)[:?]\W*(?:no|n|never|none|negative|neg|denies|false)\W*$"
_UNANSWERED = r"[?:][^\w+]*$"
_TOKENS_PER_BATCH = 200_000
_MAX_INT8 = 127


class LinearHead(BaseModel, frozen=True):
    """One linear decision over hashed features."""

    weights: str  # int8, compressed and in Base64
    scale: float
    bias: float

    @classmethod
    def fit(
        cls, examples: pl.DataFrame, features: sparse.csr_array, labels: list[str], c: float, margin: float
    ) -> Self:
        """Fit a support vector machine, whose score is positive for these `labels` from `margin` on.

        Each of the `examples` has a `label`, a `weight` and its `row` of the features.
        """
        from sklearn.svm import LinearSVC  # slow to import, and a saved model does not need it

        is_positive, features = examples["label"].is_in(labels), features[examples["row"].to_numpy()]
        if is_positive.n_unique() < 2:
            return cls._of(np.zeros(COLUMNS), -1.0)
        features = sparse.csr_array((features.data, *sparse.safely_cast_index_arrays(features)), features.shape)
        machine = LinearSVC(C=c, dual=True, tol=0.02, max_iter=10_000, random_state=0)
        machine.fit(features, is_positive.to_numpy(), examples["weight"].to_numpy())
        return cls._of(machine.coef_[0], machine.intercept_[0] - margin)

    @classmethod
    def _of(cls, weights: NDArray[np.float64], bias: float) -> Self:
        scale = np.abs(weights).max() / _MAX_INT8 or 1.0
        quantised = np.rint(weights / scale).astype(np.int8)
        return cls(weights=base64.b64encode(zlib.compress(quantised.tobytes())).decode(), scale=scale, bias=bias)

    def scores(self, features: SentenceFeatures) -> NDArray[np.float64]:
        return features.dot(_decoded(self.weights)) * self.scale + self.bias


@lru_cache(maxsize=16)
def _decoded(weights: str) -> NDArray[np.float64]:
    return np.frombuffer(zlib.decompress(base64.b64decode(weights)), np.int8).astype(np.float64)


class DisclosureClassifier(BaseModel, frozen=True):
    """Decides whether a text mentions the condition, and whether it affirms that the patient has it.

    A negation turns words around, as in "never hit" and "not safe", so texts with one have a head of their own.
    """

    mention: LinearHead
    affirmation: LinearHead
    negated_affirmation: LinearHead

    def judge(self, texts: pl.Series, is_certain: pl.Series) -> pl.DataFrame:
        """Return whether each text `mentions` the condition and `affirms` it. Some are certain to mention it."""
        strength = np.where(is_certain, np.inf, self.strength(texts))
        could_affirm = (strength > _CLEAR_MENTION) & ~texts.str.contains(_UNANSWERED).to_numpy()
        affirms = np.zeros(len(texts), bool)
        affirms[could_affirm] = self._affirms(texts.filter(could_affirm))
        return pl.DataFrame({"mentions": strength > 0, "affirms": affirms})

    def strength(self, texts: pl.Series) -> NDArray[np.float64]:
        """Return a score for each text, which is positive if it mentions the condition.

        Its clauses and short windows are scored too, so that a disclosure is not drowned in a long sentence.
        """
        tokens = tokenise(texts)
        strength = _scores(self.mention, tokens)
        for parts, margin in ((clauses(texts), _CLAUSE_MARGIN), (windows(tokens), _WINDOW_MARGIN)):
            np.maximum.at(strength, parts["text"].to_numpy(), _scores(self.mention, parts["tokens"]) - margin)
        return strength

    def _affirms(self, texts: pl.Series) -> NDArray[np.bool_]:
        """Return whether each text affirms the condition as a whole, or in a clause that no negation reaches."""
        tokens = tokenise(texts)
        negated = is_negated(tokens).to_numpy()
        affirms = np.where(negated, _scores(self.negated_affirmation, tokens), _scores(self.affirmation, tokens)) > 0
        # "No" to a question that would affirm the condition is a denial, however it is worded.
        question = texts.str.extract(_ANSWERED_NO)
        affirms &= ~(_scores(self.affirmation, tokenise(question)) > 0)
        stated = stated_clauses(texts)
        is_clear = _scores(self.mention, stated["tokens"]) > _CLEAR_MENTION + _CLAUSE_MARGIN
        is_affirmed = _scores(self.affirmation, stated["tokens"]) > _CLAUSE_MARGIN
        affirms[stated["text"].filter(is_clear & is_affirmed).to_numpy()] = True
        return affirms


def _scores(head: LinearHead, tokens: pl.Series) -> NDArray[np.float64]:
    """Apply a head in batches of bounded size. A text with no tokens is never positive."""
    lengths = tokens.list.len().cast(pl.Int64)
    batches = tokens.to_frame("tokens").with_columns(batch=lengths.cum_sum() // _TOKENS_PER_BATCH).partition_by("batch")
    scores = [head.scores(SentenceFeatures(batch["tokens"])) for batch in batches]
    return np.where(lengths > 0, np.concatenate([np.empty(0), *scores]), -np.inf)


@lru_cache(maxsize=4)
def train_classifier(examples: Examples) -> DisclosureClassifier | None:
    """Train a classifier from a condition's examples, if it has any. A site's own outweigh the bundled ones."""
    own = pl.DataFrame(
        [(label, text, number) for label in LABELS for number, text in enumerate(getattr(examples, label), start=1)],
        {"label": pl.String, "text": pl.String, "number": pl.Int64},
        orient="row",
    )
    if own.is_empty() and not examples.bundled:
        return None
    rows = pl.concat(
        [
            own.with_columns(weight=_OWN_EXAMPLE_WEIGHT),
            *(bundled_examples(name).with_columns(weight=1) for name in examples.bundled),
        ],
        how="diagonal",
    )
    rows = rows.with_columns(tokens=tokenise(rows["text"])).unique("tokens", keep="first", maintain_order=True)
    if not (rows["label"] == "harmless").any() or (rows["label"] == "harmless").all():
        raise StudyError(
            "The condition's [examples] need both harmless sentences and ones that affirm or mention it.",
            'Add some hundreds of each, or build on the bundled ones with extend = "ipv".',
        )
    rows = rows.with_row_index("row")
    features, negated = SentenceFeatures(rows["tokens"]).matrix(), is_negated(rows["tokens"])
    # A shrunken example needs larger weights to reach the margin, so its words carry over to other sentences.
    scales = np.where(rows["weight"] > 1, _OWN_EXAMPLE_SCALE, 1)
    features = sparse.csr_array(sparse.diags_array(scales) @ features)
    # A false affirmation takes a subject out of the cohort, so its margins are wider.
    classifier = DisclosureClassifier(
        mention=LinearHead.fit(rows, features, ["affirms", "mentions"], c=1, margin=0.03),
        affirmation=LinearHead.fit(rows.filter(~negated), features, ["affirms"], c=3, margin=0.2),
        negated_affirmation=LinearHead.fit(rows.filter(negated), features, ["affirms"], c=3, margin=0.4),
    )
    _require_learnt(classifier, own)
    return classifier


def bundled_examples(name: str) -> pl.DataFrame:
    """Return the `label` and `text` of each example in a bundled set."""
    tables = sorted((files(__package__) / f"{name}_examples").iterdir(), key=lambda table: table.name)
    schema = {"label": pl.String, "text": pl.String}
    return pl.concat(
        pl.read_csv(table.read_bytes(), has_header=False, separator="\t", quote_char=None, schema=schema)
        for table in tables
        if table.name.endswith(".tsv")
    )


def _require_learnt(classifier: DisclosureClassifier, own: pl.DataFrame) -> None:
    """Refuse a site's example that the classifier does not give its own label. It is named by its place alone."""
    mentions, affirms = classifier.judge(own["text"], pl.repeat(False, own.height, eager=True)).get_columns()
    given = pl.Series(np.select([~mentions, affirms], ["harmless", "affirms"], "mentions"), dtype=pl.String)
    for label, number in own.filter(pl.col("label") != given).select("label", "number").iter_rows():
        raise StudyError(
            f"Sentence {number} of the condition's examples.{label} could not be learnt.",
            "Check that it is one sentence, and that no other list has the same words.",
        )
