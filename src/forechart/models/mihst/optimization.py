"""The optimizer, learning rates, schedule, weight averaging and patience with which MIHST is trained."""

import math
from typing import Any, NamedTuple, Self

import numpy as np
from torch import Tensor
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import OneCycleLR
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from forechart.models.mihst.learner import Learner
from forechart.models.mihst.settings import MihstSettings

_TEXT_ENCODER_LR = 5e-5
_VECTOR_LR = 2e-3
_MATRIX_LR_TIMES_WIDTH = 0.06
_MATRIX_LR_TIMES_WIDTH_IF_ADDITIVE = 0.02  # for a network that can start as an additive model of its signals
_VECTOR_PARAMETERS = ("points", "queries", "readout", "recency", "label_attention.bias")  # per label or per signal
_FROM_NARROW_WIDTH = ("output.weight", "contract.weight")  # of a transformer that is narrower than the network

_MIN_SCHEDULE_STEPS = 20
_WARMUP_FRACTION = {"cosine": 0.1, "three_phase": 0.3}

_EMA_EPOCHS = 2
_EMA_PARTS_OF_YOUNG_RUN = 3

_UPDATES_PER_EPOCH = 100  # that the default batch size aims for
_STAYS_PER_UPDATE_RANGE = (4, 16)
_MIN_UPDATES = 1000  # that the default number of epochs aims for
_EPOCHS_RANGE = (20, 60)

_PATIENCE, _PATIENCE_IF_OVERFITTING = 5, 2
_CLEAR_RISE = 1.01  # times the lowest tuning loss
_MIN_UPDATES_FOR_SMOOTH_LOSS = 50  # per epoch


class Plan(NamedTuple):
    """How long training lasts at most, and in what steps."""

    stays_per_update: int
    updates_per_epoch: int
    epochs: int

    @classmethod
    def of(cls, settings: MihstSettings, stays: int) -> Self:
        """Fill in what the settings leave open. A small cohort gets smaller batches and more epochs."""
        stays_per_update = settings.stays_per_update or np.clip(stays // _UPDATES_PER_EPOCH, *_STAYS_PER_UPDATE_RANGE)
        updates_per_epoch = math.ceil(stays / stays_per_update)
        epochs = settings.epochs or np.clip(math.ceil(_MIN_UPDATES / updates_per_epoch), *_EPOCHS_RANGE)
        return cls(int(stays_per_update), updates_per_epoch, int(epochs))

    @property
    def updates(self) -> int:
        return self.epochs * self.updates_per_epoch


def patience(settings: MihstSettings, plan: Plan, tuning_losses: list[float | None]) -> int:
    """Return how many epochs training may go on after its best one.

    The loss of weights that are averaged over many updates is smooth. Once it clearly rises, it does not come back.
    """
    if settings.patience:
        return settings.patience
    losses = [loss for loss in tuning_losses if loss is not None]
    is_smooth = settings.average_weights and plan.updates_per_epoch >= _MIN_UPDATES_FOR_SMOOTH_LOSS
    if not is_smooth or settings.stop_on != "loss" or len(losses) <= _PATIENCE_IF_OVERFITTING:
        return _PATIENCE
    keeps_rising = all(np.diff(losses)[-_PATIENCE_IF_OVERFITTING:] > 0)
    return _PATIENCE_IF_OVERFITTING if keeps_rising and losses[-1] > _CLEAR_RISE * min(losses) else _PATIENCE


def make_optimizer(learner: Learner, settings: MihstSettings) -> AdamW:
    """Create AdamW, with a learning rate for each kind of parameter."""
    return AdamW(_parameter_groups(learner, settings), weight_decay=settings.weight_decay, fused=True)


def _parameter_groups(learner: Learner, settings: MihstSettings) -> list[dict[str, Any]]:
    """Group the trainable parameters by learning rate.

    By default the vectors that belong to one label or one signal learn fast, and the shared matrices slowly.
    """
    shape = learner.network.shape
    vectors, matrices, narrow_matrices = [], [], []
    for name, parameter in learner.network.named_parameters():
        if not parameter.requires_grad:
            continue
        if name.endswith(_VECTOR_PARAMETERS):
            vectors.append(parameter)
        elif shape.attention_width and name.startswith("layers.") and name.endswith(_FROM_NARROW_WIDTH):
            narrow_matrices.append(parameter)
        else:
            matrices.append(parameter)

    lr_times_width = (
        _MATRIX_LR_TIMES_WIDTH_IF_ADDITIVE if shape.has_one_head_per_channel_pair else _MATRIX_LR_TIMES_WIDTH
    )
    groups = [
        {"params": vectors, "lr": settings.learning_rate or _VECTOR_LR},
        {"params": matrices, "lr": settings.learning_rate or lr_times_width / shape.width},
    ]
    if shape.attention_width:  # these sum over fewer inputs, and need larger steps to move the output as far
        groups.append(
            {"params": narrow_matrices, "lr": settings.learning_rate or lr_times_width / shape.attention_width}
        )
    if learner.text_network:
        text_lr = min(settings.learning_rate or _TEXT_ENCODER_LR, _TEXT_ENCODER_LR)
        groups.append({"params": list(learner.text_network.parameters()), "lr": text_lr})
    return groups


def make_schedule(optimizer: Optimizer, settings: MihstSettings, updates: int) -> OneCycleLR:
    """Create a one-cycle schedule that peaks at each parameter group's learning rate."""
    three_phase = settings.schedule == "three_phase"
    return OneCycleLR(
        optimizer,
        [group["lr"] for group in optimizer.param_groups],
        total_steps=max(_MIN_SCHEDULE_STEPS, updates),
        pct_start=_WARMUP_FRACTION[settings.schedule],
        three_phase=three_phase,
        cycle_momentum=three_phase,
    )


def make_ema(learner: Learner, updates_per_epoch: int) -> AveragedModel:
    """Create an EMA of the weights that spans about two epochs, or the last third of a run that is still young."""

    def update(averages: Any, weights: Any, updates_averaged: Tensor | int) -> None:
        young_span = 1 + int(updates_averaged) / _EMA_PARTS_OF_YOUNG_RUN
        span = min(young_span, _EMA_EPOCHS * updates_per_epoch)  # in updates
        get_ema_multi_avg_fn(decay=1 - 1 / span)(averages, weights, updates_averaged)

    return AveragedModel(learner, multi_avg_fn=update)
