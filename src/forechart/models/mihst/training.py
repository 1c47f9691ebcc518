"""The training loop: schedule, accumulation, early stopping, and checkpoints that resume exactly."""

import math
import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from forechart.errors import TrainingError
from forechart.features.sequences import Sequence
from forechart.models.mihst.batching import by_size, collate
from forechart.models.mihst.examples import Examples
from forechart.models.mihst.learner import TOKENS_PER_PASS, Learner, parameter_groups
from forechart.models.mihst.network.mihst import weighted_temporal_loss
from forechart.progress import step
from forechart.storage import replacing
from forechart.study.models import MihstSettings

_POSITIONS_PER_PASS = 4096
_SECONDS_BETWEEN_CHECKPOINTS = 600


@dataclass
class Progress:
    updates: int = 0
    epoch_loss: float = 0.0
    best: float = -math.inf
    best_epoch: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)


class Trainer:
    def __init__(
        self, learner: Learner, settings: MihstSettings, train: Examples, tuning: Examples, seed: int, work: Path
    ) -> None:
        self.settings, self.train, self.tuning, self.seed = settings, train, tuning, seed
        self.checkpoint = work / "checkpoint.pt"
        precision = "no"
        if torch.cuda.is_available():
            precision = "bf16" if torch.cuda.is_bf16_supported() else "fp16"
        self.accelerator = Accelerator(
            mixed_precision=precision,
            cpu=not torch.cuda.is_available(),
            # A batch with no events or no notes leaves that encoder unused.
            kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)],
        )
        self.learner = learner.to(self.accelerator.device)
        self.updates_an_epoch = math.ceil(len(train.sequences) / settings.stays_per_update)

        optimizer = torch.optim.AdamW(
            parameter_groups(learner, settings), weight_decay=settings.weight_decay, fused=True
        )
        three_phase = settings.schedule == "three_phase"
        self.schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer,
            [group["lr"] for group in optimizer.param_groups],
            total_steps=max(20, settings.epochs * self.updates_an_epoch),
            pct_start=0.3 if three_phase else 0.1,
            three_phase=three_phase,
            cycle_momentum=three_phase,
        )
        self.ema = _ema_of(self.learner, self.updates_an_epoch) if settings.average_weights else None
        self.averaged: nn.Module = self.ema.module if self.ema else self.learner
        self.model, self.optimizer = self.accelerator.prepare(self.learner, optimizer)
        for parameter in self.learner.parameters():  # AdamW steps every parameter, used or not
            parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
        self.best_weights = _snapshot(self.learner)
        self.progress = Progress()

    def run(self) -> tuple[pl.DataFrame, list[str]]:
        """Leave the best weights in the learner. Returns a row an epoch, and any warning."""
        self._resume()
        progress, warnings = self.progress, []
        with step("Training MIHST", self.settings.epochs * self.updates_an_epoch) as advance:
            advance(progress.updates)
            while (epoch := len(progress.history)) < min(
                self.settings.epochs, progress.best_epoch + self.settings.patience
            ):
                saved_at = time.monotonic()
                for numbers in self._remaining_updates(epoch):
                    self._update(numbers, epoch)
                    advance(1)
                    if time.monotonic() - saved_at > _SECONDS_BETWEEN_CHECKPOINTS:
                        self._save()
                        saved_at = time.monotonic()
                    if not math.isfinite(progress.epoch_loss):
                        break
                if not self._close_epoch(epoch):
                    warnings.append(self._diverged(epoch))
                    break
                self._save()
        self.learner.load_state_dict(self.best_weights)
        history = pl.DataFrame(progress.history, infer_schema_length=None)
        return history.with_columns(kept=pl.col("epoch") == progress.best_epoch), warnings

    def _remaining_updates(self, epoch: int) -> Iterator[NDArray[np.int64]]:
        order = np.random.default_rng([self.seed, epoch]).permutation(len(self.train.sequences))
        size = self.settings.stays_per_update
        for update in range(self.progress.updates - epoch * self.updates_an_epoch, self.updates_an_epoch):
            yield order[update * size : (update + 1) * size]

    def _update(self, numbers: NDArray[np.int64], epoch: int) -> None:
        local_numbers = self._own_share(numbers)
        # DDP averages gradients, and we want their sum. It also waits for a backward pass from every
        # process, so one with no stay in this update runs one with a weight of zero.
        is_idle = len(local_numbers) == 0
        gradient_scale = 0 if is_idle else self.accelerator.num_processes
        sequences = [self._drawn(number, epoch) for number in (numbers[:1] if is_idle else local_numbers)]
        usual_weight = self.train.weights.sum() / len(self.train.sequences) * len(numbers)
        # Seeding every update is what lets a resumed run repeat the one that was killed.
        random = np.random.default_rng([self.seed, self.progress.updates, self.accelerator.process_index])
        torch.manual_seed(int(random.integers(2**62)))
        self.learner.train()
        total = 0.0
        groups = self._groups(sequences)
        for group in groups:
            with nullcontext() if group is groups[-1] else self.accelerator.no_sync(self.model):
                logits = self._forward(self.model, group)
                loss = weighted_temporal_loss(logits, *self.train.targets(group, logits.device)) / usual_weight
                self.accelerator.backward(loss * gradient_scale)
            total += 0 if is_idle else loss.item()
        self.progress.epoch_loss += self._summed(total)[0] / self.updates_an_epoch
        if self.settings.schedule == "cosine":
            self.accelerator.clip_grad_norm_(self.learner.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=False)
        self.schedule.step()
        self.progress.updates += 1
        if self.ema:
            self.ema.update_parameters(self.learner)

    def _drawn(self, number: int, epoch: int) -> Sequence:
        random = np.random.default_rng([self.seed, epoch, number])
        # A frozen encoder holds no activations, so its stays can keep several windows of chunks.
        chunks = self.learner.network.shape.max_chunks * (1 if self.learner.encoder else 4)
        return self.train.draw(number, random, chunks, self.settings)

    def _own_share(self, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        return numbers[self.accelerator.process_index :: self.accelerator.num_processes]

    def _summed(self, *values: float) -> list[float]:
        """Over all processes."""
        own = torch.tensor(values, dtype=torch.float64, device=self.accelerator.device)
        totals: list[float] = self.accelerator.reduce(own, "sum").tolist()
        return totals

    def _groups(self, sequences: list[Sequence]) -> list[list[Sequence]]:
        encoder = self.learner.encoder
        chunks = max(1, TOKENS_PER_PASS // encoder.chunk_tokens) if encoder else None
        return list(by_size(sequences, _POSITIONS_PER_PASS, chunks))

    def _forward(self, model: nn.Module, group: list[Sequence]) -> Tensor:
        batch = collate(group, self.learner.network.shape.max_chunks, self.accelerator.device, torch.float32)
        with self.accelerator.autocast():
            logits: Tensor = model(batch)
        return logits.float()

    def _close_epoch(self, epoch: int) -> bool:
        """Score the tuning split, and keep the weights if they are the best. False if training has diverged."""
        progress = self.progress
        loss, f1 = self._tuning_scores() if len(self.tuning.sequences) else (None, None)
        if not math.isfinite(progress.epoch_loss + (loss or 0)):
            return False
        progress.history.append(
            {"epoch": epoch + 1, "train_loss": progress.epoch_loss, "tuning_loss": loss, "tuning_f1": f1}
        )
        merit = epoch if loss is None or f1 is None else -loss if self.settings.stop_on == "loss" else f1
        # Until the first code is found F1 is zero, and says nothing about which epoch is better.
        if merit > progress.best or merit == progress.best == 0:
            progress.best, progress.best_epoch = merit, epoch + 1
            self.best_weights = _snapshot(self.averaged)
        progress.epoch_loss = 0.0
        return True

    @torch.no_grad()
    def _tuning_scores(self) -> tuple[float, float]:
        """The weighted temporal loss, and micro-F1 at the last cutoff."""
        self.averaged.eval()
        tuning = self.tuning
        is_last = (tuning.cohort.moments["cutoff"] == tuning.cohort.cutoffs[-1]).to_numpy()
        loss = hits = flagged_or_true = 0.0
        numbers = self._own_share(np.arange(len(tuning.sequences)))
        for first in range(0, len(numbers), 128):
            sequences = [tuning.sequences[number] for number in numbers[first : first + 128]]
            for group in self._groups(sequences):
                logits = self._forward(self.averaged, group)
                outcomes, weights = tuning.targets(group, logits.device)
                loss += weighted_temporal_loss(logits, outcomes, weights).item()
                last = torch.from_numpy(is_last[np.concatenate([sequence.rows for sequence in group])])
                flagged, true = ((logits >= 0) & (outcomes >= 0)).cpu()[last], (outcomes == 1).cpu()[last]
                hits += int((flagged & true).sum())
                flagged_or_true += int(flagged.sum() + true.sum())
        loss, hits, flagged_or_true = self._summed(loss, hits, flagged_or_true)
        return loss / max(float(tuning.weights.sum()), 1e-9), 2 * hits / max(flagged_or_true, 1)

    def _diverged(self, epoch: int) -> str:
        problem = f"MIHST's loss stopped being a number in epoch {epoch + 1}."
        if not self.progress.history:
            raise TrainingError(problem, "Lower learning_rate.")
        return (
            f"{problem} Training stopped, and the weights of epoch {self.progress.best_epoch} are kept. "
            "Lower learning_rate."
        )

    def _stateful(self) -> dict[str, Any]:
        parts = {
            "learner": self.learner,
            "averaged": self.averaged,
            "optimizer": self.optimizer,
            "schedule": self.schedule,
        }
        return parts | ({"scaler": self.accelerator.scaler} if self.accelerator.scaler else {})

    def _save(self) -> None:
        if not self.accelerator.is_main_process:
            return
        state = {name: part.state_dict() for name, part in self._stateful().items()}
        with replacing(self.checkpoint) as draft, draft.open("wb") as file:
            torch.save({**state, "best": self.best_weights, "progress": asdict(self.progress)}, file)

    def _resume(self) -> None:
        if self.checkpoint.exists():
            state = torch.load(self.checkpoint, "cpu", weights_only=True)
            for name, part in self._stateful().items():
                part.load_state_dict(state[name])
            self.best_weights, self.progress = state["best"], Progress(**state["progress"])
            if self.ema:
                self.ema.n_averaged.fill_(self.progress.updates)


def _ema_of(learner: Learner, updates_per_epoch: int) -> AveragedModel:
    """Return a moving average over about two epochs, or over the last third of a younger run."""

    def update(averages: Any, weights: Any, averaged_so_far: Tensor | int) -> None:
        decay = 1 - max(1 / (2 * updates_per_epoch), 3 / (int(averaged_so_far) + 3))
        get_ema_multi_avg_fn(decay)(averages, weights, averaged_so_far)

    return AveragedModel(learner, multi_avg_fn=update)


def _snapshot(learner: nn.Module) -> dict[str, Tensor]:
    return {name: weights.detach().cpu().clone() for name, weights in learner.state_dict().items()}
