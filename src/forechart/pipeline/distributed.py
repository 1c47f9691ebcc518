"""Running under `accelerate launch`: the first process does the run, and the others help it to train MIHST."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

_LONGEST_WAIT = timedelta(days=7)  # the others are idle while the first reads data or trains trees


def _is_launched() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


def is_assistant() -> bool:
    return _is_launched() and int(os.environ.get("RANK", 0)) > 0


def _join() -> None:
    import torch
    from accelerate import PartialState

    PartialState(cpu=not torch.cuda.is_available(), timeout=_LONGEST_WAIT)


def _from_the_first(message: Any = None) -> Any:
    from accelerate.utils import broadcast_object_list

    return broadcast_object_list([message])[0]


@contextmanager
def leading() -> Iterator[None]:
    """If the run fails, the launcher stops the others."""
    if _is_launched():
        _join()
    yield
    if _is_launched():
        _from_the_first(None)


def call_assistants(*arguments: Any) -> None:
    if _is_launched():
        _from_the_first(arguments)


def assist() -> None:
    from forechart.models.mihst.fit import train_network

    _join()
    while arguments := _from_the_first():
        train_network(*arguments)
