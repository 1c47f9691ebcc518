"""Any scikit-learn classifier as an estimator, on HAIM's features. It is saved with skops, without pickle."""

import io
import pkgutil
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any, Self

import numpy as np
import skops.io
from numpy.typing import NDArray
from scipy.special import expit
from sklearn.base import clone, is_classifier
from sklearn.dummy import DummyClassifier
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GroupKFold, GroupShuffleSplit, StratifiedGroupKFold
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import get_tags

from forechart.errors import InputError, TrainingError
from forechart.features.rows import Columns, FeatureRows
from forechart.features.tabular import TabularFeatures
from forechart.models.estimator import FitResult, Scores, TrainingData
from forechart.models.tabular import TabularEstimator
from forechart.progress import step, warn
from forechart.storage import read_json, write_json
from forechart.study.models import TabularSettings
from forechart.study.section import validated
from forechart.timeline import Cohort

_FILE, _TERMS_FILE = "classifiers.skops", "selected_terms.json"
# Beside scikit-learn's own classes, these may be loaded without the caller's leave.
_TRUSTED_NAMES = {"numpy.dtype", "xgboost.core.Booster", "xgboost.sklearn.XGBClassifier"}
_SCORING_MODULES = ("sklearn.metrics.", "sklearn.feature_selection.")
_GROUPED_SPLITTERS = (GroupKFold, GroupShuffleSplit, StratifiedGroupKFold)
_RARE_BELOW = 10  # subjects or matched sets with an outcome
_TRAINING_ROW_ATTRIBUTES = ("_fit_X", "support_vectors_", "X_train_", "X_fit_", "X_")
_KEEPS_TRAINING_ROWS = "The classifier keeps rows of its training data, so its model folder is patient data."


class SklearnEstimator(TabularEstimator):
    """An estimator that trains a scikit-learn classifier on HAIM's features, with one copy per label.

    `run` wraps a bare classifier in this class. Wrap it yourself to choose the features. If the classifier cannot take
    missing values, they are filled with the training mean, and every feature is standardised.

    Parameters
    ----------
    classifier : scikit-learn classifier or pipeline
        A classifier with ``predict_proba`` or ``decision_function``. It is cloned, so your object is not changed.
    **settings
        The keys of a ``[models.NAME]`` section that choose features, such as ``inputs``, ``windows`` or ``encoder``.

    Examples
    --------
    >>> from sklearn.linear_model import LogisticRegression
    >>> labs_only = forechart.SklearnEstimator(LogisticRegression(C=0.01), inputs=["events"], event_kinds=["lab"])
    >>> run = forechart.run("study.toml", "runs/labs", models={"labs_only": labs_only})
    """

    classifiers: list[Any]  # by label, once it is trained or loaded
    terms: list[Columns]  # by label: those that follow the dense features

    def __init__(self, classifier: Any, **settings: Any) -> None:
        name = type(classifier).__name__
        gives_scores = hasattr(classifier, "predict_proba") or hasattr(classifier, "decision_function")
        if not (gives_scores and hasattr(classifier, "__sklearn_tags__") and is_classifier(classifier)):
            raise TrainingError(
                f"{name} is not a classifier that gives scores.",
                "Give a scikit-learn classifier with predict_proba or decision_function, or a forechart.Estimator.",
            )
        self.classifier = classifier
        self.settings = validated(TabularSettings, {**settings, "family": "scikit-learn"}, folder=Path(), source=name)
        final_step = classifier[-1] if isinstance(classifier, Pipeline) else classifier
        self.method = type(final_step).__name__

    def check(self, cohort: Cohort) -> None:
        """Refuse a classifier that could be trained but not saved, such as one that holds a lambda."""
        try:
            dumped = skops.io.dumps(clone(self.classifier))
            skops.io.loads(dumped, trusted=skops.io.get_untrusted_types(data=dumped))
        except Exception as error:  # skops passes on whatever the classifier's parts raise
            raise TrainingError(
                f"{type(self.classifier).__name__} cannot be saved without pickle ({type(error).__name__}).",
                "Define its functions and classes at the top of a module, or write an Estimator with its own `save`.",
            ) from None

    def fit(self, data: TrainingData) -> FitResult:
        warnings = self._fit_features(data)
        # A uniform sample needs no weights, which not every classifier takes.
        train = data.train.sample(self.tabular.max_moments(self.settings, data.train), data.seed)
        with step("Computing features"):
            features = self.tabular.rows(data.timeline, train.moments)
        groups = train.moments["group"].rank("dense").to_numpy()
        self.classifiers, self.terms = [], []
        # Only the selection of terms needs weights, which keep a stay's many moments from passing for evidence.
        weights = np.full(len(features), train.count_stays() / len(features))
        with step(f"Training {type(self.classifier).__name__}", len(data.labels)) as advance:
            for number, label in enumerate(data.labels):
                is_known = train.outcome(number) >= 0
                self.terms.append(features.select_terms(train.outcome(number), weights, distinct=True).columns)
                rows = features.with_terms(self.terms[-1])[is_known].astype(np.float64)
                outcomes = train.outcome(number)[is_known]
                try:
                    self.classifiers.append(self._fit_label(rows, outcomes, groups[is_known], data.seed))
                except ValueError as error:
                    if min(len(np.unique(groups[is_known][outcomes == outcome])) for outcome in (0, 1)) >= _RARE_BELOW:
                        raise TrainingError(
                            f"{self.method} could not be fitted for '{label}'.", "The cause is shown above."
                        ) from error
                    self.classifiers.append(_constant(outcomes))
                    warnings.append("A label was too rare for the classifier, and is given its frequency instead.")
                advance(1)
        if self._keeps_training_rows():
            warnings.append(_KEEPS_TRAINING_ROWS)
            warn(f"{self.method}: {_KEEPS_TRAINING_ROWS}")
        return FitResult(list(dict.fromkeys(warnings)))

    def _fit_label(
        self, rows: NDArray[np.float64], outcomes: NDArray[np.int8], groups: NDArray[np.integer], seed: int
    ) -> Any:
        if len(np.unique(outcomes)) < 2 or not rows.shape[1]:
            return _constant(outcomes)
        classifier = clone(self.classifier)
        unseeded = [
            key for key, value in classifier.get_params().items() if key.endswith("random_state") and value is None
        ]
        classifier.set_params(**dict.fromkeys(unseeded, seed))
        rows[:, np.isnan(rows).all(0)] = 0  # some classifiers take missing values, but not a whole column of them
        has_grouped_folds = isinstance(getattr(classifier, "cv", None), _GROUPED_SPLITTERS)
        options = {"groups": groups} if has_grouped_folds else {}
        if _takes_missing_values(classifier):
            return classifier.fit(rows, outcomes, **options)
        filling = make_pipeline(SimpleImputer(keep_empty_features=True), StandardScaler()).fit(rows)
        return make_pipeline(filling, classifier.fit(filling.transform(rows), outcomes, **options))

    def _keeps_training_rows(self) -> bool:
        """Return whether a classifier holds rows of its training data, as nearest neighbours and kernel methods do."""
        with zipfile.ZipFile(io.BytesIO(skops.io.dumps(self.classifiers))) as archive:
            attributes = archive.read("schema.json").decode()
        return any(f'"{name}"' in attributes for name in _TRAINING_ROW_ATTRIBUTES)

    def _predict_rows(self, rows: FeatureRows) -> Scores:
        # In double precision, a score does not depend on how many moments are scored with it.
        scores = [
            _positive_scores(classifier, rows.with_terms(terms).astype(np.float64))
            for classifier, terms in zip(self.classifiers, self.terms, strict=True)
        ]
        return np.stack(scores, axis=1)

    def _selected_terms(self) -> list[Columns]:
        return self.terms

    def save(self, folder: Path) -> None:
        self.tabular.save(folder)
        skops.io.dump(self.classifiers, folder / _FILE)
        write_json(folder / _TERMS_FILE, [columns.tolist() for columns in self.terms])

    def foreign_types(self) -> list[str]:
        """Return the names of the classes and functions in the trained classifiers that skops does not know."""
        names: list[str] = skops.io.get_untrusted_types(data=skops.io.dumps(self.classifiers))
        return names

    @classmethod
    def load_with_encoder(
        cls, folder: Path, encoder: str | None, cache: Path | None, trusted: Collection[str] = ()
    ) -> Self:
        """Load the classifiers, if all that they name is scikit-learn's, XGBoost's or among the `trusted` names."""
        named = skops.io.get_untrusted_types(file=folder / _FILE)
        if foreign := [name for name in named if name not in trusted and not _is_trusted(name)]:
            raise InputError(
                f"{folder} needs code that forechart does not load unasked: {', '.join(foreign)}.",
                "If you trust it, pass it in Python: forechart.Model.load(folder, trusted=[...]).",
            )
        loaded = cls(DummyClassifier())
        loaded.classifiers = skops.io.load(folder / _FILE, trusted=named)
        loaded.terms = [np.array(columns, np.int32) for columns in read_json(folder / _TERMS_FILE)]
        loaded.tabular = TabularFeatures.load(folder, encoder, cache)
        return loaded


def _constant(outcomes: NDArray[np.int8]) -> Any:
    """Return a classifier that gives every moment the outcome's frequency."""
    known = outcomes if len(outcomes) else np.zeros(1, np.int8)
    return DummyClassifier().fit(np.zeros((len(known), 1)), known)


def _is_trusted(name: str) -> bool:
    """Return whether the name is that of one of scikit-learn's own classes, metrics or tests of features."""
    if name in _TRUSTED_NAMES:
        return True
    if not name.startswith("sklearn.") or {"tests", "conftest", "externals"} & set(name.split(".")):
        return False
    try:
        resolved = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError):
        return False
    return str(getattr(resolved, "__module__", "")).startswith(
        "sklearn." if isinstance(resolved, type) else _SCORING_MODULES
    )


def _takes_missing_values(classifier: Any) -> bool:
    """Return whether it takes NaN. A pipeline does if each step does, up to one that fills them in."""
    steps = [step for _, step in classifier.steps] if isinstance(classifier, Pipeline) else [classifier]
    for one in steps:
        if not hasattr(one, "__sklearn_tags__") or not get_tags(one).input_tags.allow_nan:
            return False
        if type(one).__module__.startswith("sklearn.impute"):
            break
    return True


def _positive_scores(classifier: Any, rows: NDArray[np.float64]) -> NDArray[np.float32]:
    if 1 not in classifier.classes_:
        return np.zeros(len(rows), np.float32)
    if hasattr(classifier, "predict_proba"):
        return np.asarray(classifier.predict_proba(rows)[:, -1], np.float32).clip(0, 1)
    return np.asarray(expit(classifier.decision_function(rows)), np.float32)
