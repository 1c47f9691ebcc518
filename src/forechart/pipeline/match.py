"""`match`: matched controls for anyone's cases."""

from collections.abc import Sequence

import polars as pl

from forechart.study.frames import Frame, as_polars
from forechart.tasks.screening import matching


def match(
    cases: Frame,
    controls: Frame,
    *,
    controls_per_case: int = 6,
    on: Sequence[str] | None = None,
    weights: matching.Weights | None = None,
    band_years: int = 5,
    seed: int = 0,
) -> pl.DataFrame:
    """Match controls to cases without replacement, within age bands and at the least total distance.

    Parameters
    ----------
    cases : polars or pandas frame
        The cases, with ``subject_id`` and either ``age`` or ``birth_date``. With birth dates, each case also needs an
        ``index_date``, on which the ages of the case and the controls are compared.
    controls : polars or pandas frame
        The candidate controls, with ``subject_id`` and either ``age`` or ``birth_date``. A control with a
        ``first_seen`` must have been seen before the case's index date.
    controls_per_case : int, default 6
        The number of controls to match to each case. If there are too few, they are divided as evenly as possible.
    on : list of str, optional
        The columns to match on. By default, these are whichever of race, ethnicity and sex both tables have.
    weights : dict, optional
        A weight of 0 or more for each value of each column, such as ``{"sex": {"female": 1, "male": 1}}``. A missing
        value is called "unknown". The distance between two subjects is the sum of the weights of the values in which
        they differ. By default, a value's weight is the absolute value of its logistic regression coefficient.
    band_years : int, default 5
        The width of an age band, in years.
    seed : int, default 0
        The random seed that breaks ties.

    Returns
    -------
    polars.DataFrame
        One row per matched pair, with ``case_id``, ``control_id`` and ``distance``.

    Examples
    --------
    >>> cases = pl.DataFrame({"subject_id": ["a"], "age": [31]})
    >>> controls = pl.DataFrame({"subject_id": ["b", "c"], "age": [33, 60]})
    >>> forechart.match(cases, controls).select("case_id", "control_id").rows()
    [('a', 'b')]
    """
    return matching.match(
        as_polars(cases),
        as_polars(controls),
        controls_per_case=controls_per_case,
        on=on,
        weights=weights,
        band_years=band_years,
        seed=seed,
    )
