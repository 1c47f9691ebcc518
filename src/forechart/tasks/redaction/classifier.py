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
from forechart.tasks.redaction.condition import Examples
from forechart.tasks.redaction.hashing import COLUMNS, SentenceFeatures, tokenise

LABELS = ("affirms", "mentions", "harmless")
_OWN_EXAMPLE_WEIGHT = 100
_WINDOW_TOKENS = 8
_WINDOW_MARGIN = 0.7  # a few words out of context must score this much higher
_CLEAR_MENTION = 0.55  # the score from which a mention may be an affirmation
_NEGATIONS = [
    "no",
    "not",
    "never",
    "none",
    "neither",
    "nor",
    "nobody",
    "noone",
    "without",
    "deny",
    "denies",
    "denied",
    "denying",
    "negative",
    "neg",
    "n",
    "false",
    "(-)",
    "declined",
    "declines",
    "unable",
    "doesnt",
    "didnt",
    "dont",
    "isnt",
    "wasnt",
    "arent",
    "hasnt",
    "havent",
    "wont",
    "wouldnt",
    "cant",
    "cannot",
    "niega",
    "nego",
    "nega",
    "nunca",
    "jamas",
    "nadie",
    "ni",
    "sin",
    "negativo",
    "negativa",
    "nao",
    "sem",
    "non",
    "ne",
    "pas",
    "jamais",
    "sans",
    "aucun",
    "aucune",
    "nie",
    "nicht",
    "kein",
    "keine",
    "verneint",
    "mai",
    "niet",
    "nooit",
    "geen",
    "inte",
    "aldrig",
    "hindi",
    "khong",
    "не",
    "нет",
    "никогда",
    "不",
    "没",
    "沒",
    "否",
]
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
        tokens = tokenise(texts)
        strength = np.where(is_certain, np.inf, self._strength(tokens))
        could_affirm = (strength > _CLEAR_MENTION) & ~texts.str.contains(r"\?\W*$").to_numpy()
        affirms, is_negated = np.zeros(len(texts), bool), _is_negated(tokens).to_numpy()
        for head, rows in ((self.affirmation, ~is_negated), (self.negated_affirmation, is_negated)):
            affirms[rows & could_affirm] = _scores(head, tokens.filter(rows & could_affirm)) > 0
        return pl.DataFrame({"mentions": strength > 0, "affirms": affirms})

    def strength(self, texts: pl.Series) -> NDArray[np.float64]:
        """Return a score for each text, which is positive if it mentions the condition."""
        return self._strength(tokenise(texts))

    def _strength(self, tokens: pl.Series) -> NDArray[np.float64]:
        """Score each text whole and in short windows, so that a disclosure is not drowned in a long sentence."""
        strength, windows = _scores(self.mention, tokens), _windows(tokens)
        np.maximum.at(strength, windows["text"].to_numpy(), _scores(self.mention, windows["tokens"]) - _WINDOW_MARGIN)
        return strength


def _is_negated(tokens: pl.Series) -> pl.Series:
    return tokens.list.eval(pl.element().is_in(_NEGATIONS)).list.any()


def _windows(tokens: pl.Series) -> pl.DataFrame:
    """Return the `tokens` of each window of a long text, with the row of that `text`. Windows overlap by half."""
    texts = tokens.to_frame("tokens").with_row_index("text").filter(pl.col("tokens").list.len() > _WINDOW_TOKENS)
    words = texts.with_columns(position=pl.int_ranges(pl.col("tokens").list.len())).explode("tokens", "position")
    windows = pl.concat(
        words.group_by("text", window=(pl.col("position") + offset) // _WINDOW_TOKENS).agg("tokens")
        for offset in (0, _WINDOW_TOKENS // 2)
    )
    return windows.filter(pl.col("tokens").list.len() > _WINDOW_TOKENS // 2)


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
    features, is_negated = SentenceFeatures(rows["tokens"]).matrix(), _is_negated(rows["tokens"])
    # A false affirmation takes a subject out of the cohort, so its margins are wider.
    classifier = DisclosureClassifier(
        mention=LinearHead.fit(rows, features, ["affirms", "mentions"], c=1, margin=-0.05),
        affirmation=LinearHead.fit(rows.filter(~is_negated), features, ["affirms"], c=3, margin=0.2),
        negated_affirmation=LinearHead.fit(rows.filter(is_negated), features, ["affirms"], c=3, margin=0.4),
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
