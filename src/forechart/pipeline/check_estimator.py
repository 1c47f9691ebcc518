"""`check_estimator`: the promise tests, for anyone's model."""

import copy
from pathlib import Path
from typing import Any

import numpy as np

from forechart.errors import PromiseError
from forechart.models.estimator import Estimator
from forechart.models.loading import load_as
from forechart.models.promises import TOLERANCE, require_no_lookahead, require_shareable
from forechart.models.scikit_learn import SklearnEstimator
from forechart.models.scoring import score_all
from forechart.pipeline.folder import claimed
from forechart.pipeline.jobs import as_estimator, feature_settings
from forechart.pipeline.preparation import PreparedStudy, prepare_study, require_trainable
from forechart.pipeline.training import training_data
from forechart.scratch import scratch_folder
from forechart.storage import private_folder
from forechart.study import StudyLike, load_study
from forechart.synthetic.ward import ward_study
from forechart.timeline.schema import IS_NOTE

_MOMENTS_CHECKED = 40
_SUBJECTS_SEARCHED = 200
_SHORTEST_TELLING_ID = 8  # a shorter id could turn up in any file by chance
_SHORTEST_TELLING_NOTE = 40


def check_estimator(estimator: Any, study: StudyLike | None = None) -> None:
    """Train a copy of a model on a small study, and test that it does not leak.

    The model passes if all of the following hold for subjects that it was not trained on:

    - its scores lie between 0 and 1, and are not all the same;
    - no score changes when later facts or other subjects are added;
    - it gives the same scores after being saved and loaded;
    - what it saves holds no pickle, subject id, path or text of one subject's note.

    Parameters
    ----------
    estimator : Estimator or scikit-learn classifier
        An untrained model. It is not changed.
    study : path or dict or Study, optional
        The study to train on. By default, it is a simulated ward with one label. Give your own study if the model needs
        particular codes or several labels.

    Raises
    ------
    PromiseError
        If the model fails one of the tests. The message names the test.

    Examples
    --------
    >>> from sklearn.linear_model import LogisticRegression
    >>> forechart.check_estimator(LogisticRegression())
    """
    own_study = load_study(ward_study() if study is None else study)
    features = {"inputs": ["events"]} if study is None else feature_settings(own_study)  # the ward needs no encoder
    _, untrained = as_estimator(estimator, features)
    with scratch_folder() as scratch, claimed(scratch, "check") as folder:
        prepared = prepare_study(own_study.with_frames_saved(folder.inputs), folder)
        require_trainable(prepared.cohort)
        trained = copy.deepcopy(untrained)
        work = private_folder(folder.work / "training")
        trained.fit(training_data(prepared, trained, own_study.seed, work, folder.cache))
        _check_trained(trained, prepared, scratch)


def _check_trained(estimator: Estimator, prepared: PreparedStudy, scratch: Path) -> None:
    timeline, labels = prepared.prepared, len(prepared.cohort.labels)
    unseen = prepared.cohort.split(*set(prepared.cohort.subjects["split"]) - {"train"})
    moments = (unseen if unseen.moments.height else prepared.cohort).moments

    saved = private_folder(scratch / "saved")
    estimator.save(saved)
    require_shareable(saved, [str(scratch), *_private_texts(prepared)])
    require_no_lookahead(estimator, timeline, moments, labels, _MOMENTS_CHECKED)

    scores = score_all(estimator, timeline, moments, labels)
    if np.ptp(scores, axis=0).max() < TOLERANCE:
        raise PromiseError(
            "The estimator gave every moment the same score, so nothing was tested.",
            "If it reads only particular codes, give check_estimator a study that has them.",
        )
    moved = saved.rename(scratch / "moved")
    if isinstance(estimator, SklearnEstimator):
        loaded: Estimator = SklearnEstimator.load_with_encoder(moved, None, None, estimator.foreign_types())
    else:
        loaded = load_as(type(estimator), moved)
    if (change := np.abs(score_all(loaded, timeline, moments, labels) - scores).max()) >= TOLERANCE:
        raise PromiseError(
            f"A score changed by {change:.2g} when the estimator was saved and loaded.",
            "Save all that `fit` learns, and have `load` restore it.",
        )


def _private_texts(prepared: PreparedStudy) -> list[str]:
    """Return some training subjects' ids, and the notes that only one of them has."""
    subjects = prepared.cohort.split("train").subjects["subject_id"].head(_SUBJECTS_SEARCHED)
    notes = prepared.prepared.select(IS_NOTE, subjects=subjects).unique(["subject_id", "text_value"])["text_value"]
    own_notes = notes.filter(notes.is_unique() & (notes.str.len_chars() >= _SHORTEST_TELLING_NOTE))
    ids = subjects.filter(subjects.str.len_chars() >= _SHORTEST_TELLING_ID)
    return [*ids, *own_notes.head(_SUBJECTS_SEARCHED)]
