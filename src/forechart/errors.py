"""Failures that a user can mend. Their messages never quote patient data."""

import difflib
from collections.abc import Iterator
from contextlib import contextmanager


class ForechartError(Exception):
    """The base class of errors that have a known cause, which the user can mend.

    Parameters
    ----------
    problem : str
        What is wrong, and where.
    fix : str, optional
        What to do about it.

    Examples
    --------
    >>> try:
    ...     forechart.load_study("absent.toml")
    ... except forechart.ForechartError as error:
    ...     print(error.problem)
    absent.toml is not a file.
    """

    def __init__(self, problem: str, fix: str = "") -> None:
        super().__init__(f"{problem} {fix}".strip())
        self.problem = problem
        self.fix = fix


class StudyError(ForechartError):
    """The study asks for something invalid or impossible.

    Examples
    --------
    >>> forechart.load_study({"data": {"format": "mimic3", "path": "hospital"}, "sed": 1})
    Traceback (most recent call last):
    forechart.errors.StudyError: The study: unknown key 'sed'. Did you mean 'seed'?
    """


class InputError(ForechartError):
    """An input is missing, unreadable or ambiguous, or new data lacks what the model relies on.

    Examples
    --------
    >>> forechart.Model.load("hospital")
    Traceback (most recent call last):
    forechart.errors.InputError: hospital is not a model folder. Give a folder like RUN/models/NAME.
    """


class TrainingError(ForechartError):
    """Training could not go on, or a model gave scores that cannot be used.

    Examples
    --------
    >>> from sklearn.linear_model import LinearRegression
    >>> forechart.run("study.toml", "runs/regression", models={"line": LinearRegression()})
    Traceback (most recent call last):
    forechart.errors.TrainingError: LinearRegression is not a classifier that gives scores. ...
    """


class PromiseError(ForechartError, AssertionError):
    """An estimator failed one of the tests of `check_estimator`, for example because later facts changed a score.

    Examples
    --------
    >>> from sklearn.dummy import DummyClassifier
    >>> forechart.check_estimator(DummyClassifier())
    Traceback (most recent call last):
    forechart.errors.PromiseError: The estimator gave every moment the same score, so nothing was tested. ...
    """


class ForechartWarning(UserWarning):
    """A warning that something was left unscored or was ignored, or that probabilities are uncalibrated.

    A function issues this warning where a command would print a notice. `validate` puts its warnings in `Run.warnings`
    instead.

    Examples
    --------
    To stop a job in such a case, make the warning an error:

    >>> import warnings
    >>> with warnings.catch_warnings(action="error", category=forechart.ForechartWarning):
    ...     forechart.evaluate(pl.DataFrame({"subject_id": [1, 2], "score": [0.3, None], "outcome": [0, 1]}))
    Traceback (most recent call last):
    forechart.errors.ForechartWarning: 1 of 2 predictions have no score, and are in no metric.
    """


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """Turn a failed import into an error that names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ForechartError(
            f"This needs the package '{error.name}', from forechart's '{extra}' extra.",
            f'In a clone of forechart, run: pip install ".[{extra}]"',
        ) from None


def suggestion(word: str, choices: list[str]) -> str:
    """Return a hint for an unknown word: the nearest choice, or all of them if none is near."""
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"The choices are: {', '.join(choices)}."
