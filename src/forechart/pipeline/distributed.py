"""Run under `accelerate launch`: the main process does the run, and its assistants join it to train MIHST."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from forechart.models.estimator import TrainingData, TrainsInParallel

_MAX_WAIT = timedelta(days=7)  # assistants are idle while the main process reads data or trains trees


def _is_distributed() -> bool:
    """Return whether a launcher has started this run in several processes."""
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


def is_assistant() -> bool:
    """Return whether this is a launched process other than the main one."""
    return _is_distributed() and int(os.environ.get("RANK", 0)) > 0


def _join_process_group() -> None:
    import torch
    from accelerate import PartialState

    PartialState(cpu=not torch.cuda.is_available(), timeout=_MAX_WAIT)


def _broadcast(message: Any = None) -> Any:
    """Send a message from the main process to all processes, and return it in each."""
    from accelerate.utils import broadcast_object_list

    return broadcast_object_list([message])[0]


@contextmanager
def as_main_process() -> Iterator[None]:
    """Join the other processes, and let them go at the end. If the run fails, the launcher stops them."""
    if _is_distributed():
        _join_process_group()
    yield
    if _is_distributed():
        _broadcast(None)  # tells the assistants that there is no more to fit


def call_assistants(estimator: TrainsInParallel, data: TrainingData) -> None:
    """Have the other processes take part in fitting this estimator."""
    if _is_distributed():
        _broadcast((estimator, data))


def assist() -> None:
    """Take part in each fit that the main process calls for, until it has finished."""
    _join_process_group()
    while request := _broadcast():
        estimator, data = request
        estimator.assist_fit(data)
