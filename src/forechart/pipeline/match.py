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
    cases, controls : polars or pandas frame
        Each needs ``subject_id``, and either ``age`` or ``birth_date``. With birth dates, the cases need an
        ``index_date`` at which both ages are taken, and a control with a ``first_seen`` must have been seen before it.
    controls_per_case : int, default 6
        Where there are too few, they are shared out as evenly as possible.
    on : list of str, optional
        The columns to match on. By default, those of race, ethnicity and sex that both tables have.
    weights : dict, optional
        A weight of 0 or more for each value of each column, such as ``{"sex": {"female": 1, "male": 1}}``. A missing
        value is "unknown". The distance between two subjects adds up the weights of the values in which they differ.
        By default, a value's weight is the size of its logistic regression coefficient.
    band_years : int, default 5
        The width of an age band.
    seed : int, default 0
        Breaks ties.

    Returns
    -------
    polars.DataFrame
        ``case_id``, ``control_id`` and ``distance``.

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
