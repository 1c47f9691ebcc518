"""Training XGBoost on a Dask cluster."""

import math
from typing import Any

import xgboost
from numpy.typing import NDArray

from forechart.cluster import current_client, worker_count
from forechart.models.haim.learners import early_stopping_rounds
from forechart.progress import say

Rows = tuple[NDArray[Any], NDArray[Any], NDArray[Any]]  # features, outcomes and weights

_ATTEMPTS = 3


def boost_on_cluster(
    parameters: dict[str, Any],
    rounds: int,
    train: Rows,
    early_stopping_set: Rows | None,
    column_weights: NDArray[Any] | None,
) -> xgboost.Booster:
    """Train a booster on the current cluster, and try again if a worker is lost.

    Boosting cannot go on without one of its workers, so it starts again on those that are left.
    """
    for _ in range(_ATTEMPTS - 1):
        workers_before = _worker_addresses()
        try:
            return _boost(parameters, rounds, train, early_stopping_set, column_weights)
        except Exception:
            lost_workers = workers_before - _worker_addresses()
            if not lost_workers:
                raise
            say("A worker was lost, so this fit starts again.")
    return _boost(parameters, rounds, train, early_stopping_set, column_weights)


def _worker_addresses() -> set[str]:
    return set(current_client().nthreads())


def _boost(
    parameters: dict[str, Any],
    rounds: int,
    train: Rows,
    early_stopping_set: Rows | None,
    column_weights: NDArray[Any] | None,
) -> xgboost.Booster:
    """Make one attempt at training. With early stopping, keep only the trees up to the best round."""
    from xgboost import dask as xgboost_dask

    client = current_client()
    with client.as_current():
        train_matrix = _distribute(train, parameters["max_bin"], column_weights=column_weights)
        options: dict[str, Any] = {"verbose_eval": False}
        if early_stopping_set:
            tuning_matrix = _distribute(early_stopping_set, parameters["max_bin"], reference=train_matrix)
            options["evals"] = [(tuning_matrix, "tuning")]
            options["early_stopping_rounds"] = early_stopping_rounds(parameters)
        booster: xgboost.Booster = xgboost_dask.train(client, parameters, train_matrix, rounds, **options)["booster"]
    return booster[: booster.best_iteration + 1] if early_stopping_set else booster


def _distribute(rows: Rows, bins: int, reference: Any = None, column_weights: NDArray[Any] | None = None) -> Any:
    """Build a binned Dask matrix with one block of rows per worker, using the bin edges of `reference` if given."""
    import dask.array
    from xgboost import dask as xgboost_dask

    matrix, outcomes, weights = rows
    rows_per_worker = math.ceil(len(matrix) / worker_count())
    # With `name=False`, Dask does not hash the arrays.
    return xgboost_dask.DaskQuantileDMatrix(
        current_client(),
        dask.array.from_array(matrix, (rows_per_worker, -1), name=False),
        dask.array.from_array(outcomes, rows_per_worker, name=False),
        weight=dask.array.from_array(weights, rows_per_worker, name=False),
        feature_weights=None if column_weights is None else dask.array.from_array(column_weights, name=False),
        max_bin=bins,
        ref=reference,
    )
