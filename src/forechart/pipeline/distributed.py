"""Running under `accelerate launch`: the first process does the run, and the others help it to train MIHST."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from forechart.models.estimator import TrainingData, TrainsInParallel

_LONGEST_WAIT = timedelta(days=7)  # the others are idle while the first reads data or trains trees


def _is_launched() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


def is_assistant() -> bool:
    return _is_launched() and int(os.environ.get("RANK", 0)) > 0


def _join() -> None:
    import torch
    from accelerate import PartialState

    PartialState(cpu=not torch.cuda.is_available(), timeout=_LONGEST_WAIT)


def _broadcast(message: Any = None) -> Any:
    from accelerate.utils import broadcast_object_list

    return broadcast_object_list([message])[0]


@contextmanager
def as_main_process() -> Iterator[None]:
    """Join the other processes, and let them go at the end. If the run fails, the launcher stops them."""
    if _is_launched():
        _join()
    yield
    if _is_launched():
        _broadcast(None)


def call_assistants(estimator: TrainsInParallel, data: TrainingData) -> None:
    """Have the other processes take part in fitting this estimator."""
    if _is_launched():
        _broadcast((estimator, data))


def assist() -> None:
    """Take part in each fit that the first process calls for, until it has finished."""
    _join()
    while call := _broadcast():
        estimator, data = call
        estimator.assist_fit(data)
