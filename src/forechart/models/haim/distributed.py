"""XGBoost through its Dask interface."""

from typing import Any

import xgboost
from numpy.typing import NDArray

from forechart.cluster import current_client, worker_count
from forechart.progress import say

Rows = tuple[NDArray[Any], NDArray[Any], NDArray[Any]]  # features, outcomes and weights

_ATTEMPTS = 3


def boost_on_cluster(
    parameters: dict[str, Any], rounds: int, train: Rows, early_stopping_set: Rows | None
) -> xgboost.Booster:
    """Boosting cannot go on without one of its workers, so it starts again on those that are left."""
    for _ in range(_ATTEMPTS - 1):
        workers = set(current_client().nthreads())
        try:
            return _boost(parameters, rounds, train, early_stopping_set)
        except Exception:
            if workers <= set(current_client().nthreads()):
                raise
            say("A worker was lost, so this fit starts again.")
    return _boost(parameters, rounds, train, early_stopping_set)


def _boost(parameters: dict[str, Any], rounds: int, train: Rows, early_stopping_set: Rows | None) -> xgboost.Booster:
    import dask.array
    from xgboost import dask as distributed

    client = current_client()

    def spread(rows: Rows, reference: Any = None) -> Any:
        size = -(-len(rows[0]) // worker_count())
        matrix, outcomes, weights = (dask.array.from_array(part, (size, -1)[: part.ndim], name=False) for part in rows)
        return distributed.DaskQuantileDMatrix(
            client, matrix, outcomes, weight=weights, max_bin=parameters["max_bin"], ref=reference
        )

    with client.as_current():
        binned = spread(train)
        stopping: dict[str, Any] = {}
        if early_stopping_set:
            stopping = {
                "evals": [(spread(early_stopping_set, binned), "tuning")],
                "early_stopping_rounds": round(2 / parameters["learning_rate"]),
            }
        booster: xgboost.Booster = distributed.train(
            client, parameters, binned, rounds, verbose_eval=False, **stopping
        )["booster"]
    return booster[: booster.best_iteration + 1] if early_stopping_set else booster
