"""MIHST's training loop: gradient accumulation, EMA, early stopping, and checkpoints that resume exactly."""

import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from numpy.typing import NDArray
from torch import Tensor, nn

from forechart.errors import TrainingError
from forechart.features.sequences import Sequence
from forechart.models.mihst import devices
from forechart.models.mihst.batching import collate, group_by_length
from forechart.models.mihst.examples import Examples
from forechart.models.mihst.learner import TOKENS_PER_PASS, Learner
from forechart.models.mihst.network.mihst import weighted_temporal_loss
from forechart.models.mihst.optimization import Plan, make_ema, make_optimizer, make_schedule, patience
from forechart.models.mihst.settings import MihstSettings
from forechart.progress import step
from forechart.storage import atomic_write

_POSITIONS_PER_PASS = 4096
_TUNING_SEQUENCES_IN_MEMORY = 128
_WINDOWS_PER_STAY_IF_FROZEN = 4  # a frozen text encoder holds no activations, so more chunks fit in memory
_MAX_GRADIENT_NORM = 1.0
_SECONDS_BETWEEN_CHECKPOINTS = 600


@dataclass
class Progress:
    """How far training has come. A checkpoint stores these fields by name."""

    updates: int = 0
    epoch_loss: float = 0.0  # of the current epoch, so far
    best: float = -math.inf  # the highest early-stopping score
    best_epoch: int = 0  # counted from 1
    history: list[dict[str, Any]] = field(default_factory=list)  # one row per finished epoch


class Trainer:
    """Trains a `Learner`, in one process or data-parallel under `accelerate launch`.

    An update is one optimizer step on `stays_per_update` stays. Its gradient is accumulated over
    micro-batches that fit in memory.
    """

    def __init__(
        self, learner: Learner, settings: MihstSettings, train: Examples, tuning: Examples, seed: int, checkpoint: Path
    ) -> None:
        self.settings, self.train, self.tuning, self.seed = settings, train, tuning, seed
        self.checkpoint = checkpoint
        self.accelerator = _make_accelerator()
        self.learner = learner.to(self.accelerator.device)
        self.kernels, self.warnings = _choose_kernels(self.accelerator.device, self.learner)
        self.plan = Plan.of(settings, len(train.sequences))

        optimizer = make_optimizer(learner, settings)
        self.schedule = make_schedule(optimizer, settings, self.plan.updates)
        # The EMA copies the learner, so it is made before `prepare` patches the learner for mixed precision.
        self.ema = make_ema(self.learner, self.plan.updates_per_epoch) if settings.average_weights else None
        self.evaluated_model: nn.Module = self.ema.module if self.ema else self.learner
        self.prepared_model, self.optimizer = self.accelerator.prepare(self.learner, optimizer)
        # AdamW skips a parameter with no gradient. With zeros, every parameter steps in every update.
        for parameter in self.learner.parameters():
            parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
        self.best_weights = _copy_weights(self.learner)
        self.progress = Progress()

    def run(self) -> tuple[pl.DataFrame, list[str]]:
        """Train, and leave the best weights in the learner. Return one row per epoch, and any warnings."""
        self._load_checkpoint()
        with self.kernels, step("Training MIHST", self.plan.updates) as advance:
            advance(self.progress.updates)
            while not self._should_stop():
                epoch = len(self.progress.history)
                saved_at = time.monotonic()
                for stays in self._remaining_updates(epoch):
                    self._update(stays, epoch)
                    advance(1)
                    if time.monotonic() - saved_at > _SECONDS_BETWEEN_CHECKPOINTS:
                        self._save_checkpoint()
                        saved_at = time.monotonic()
                    if not math.isfinite(self.progress.epoch_loss):
                        break
                if not self._end_epoch(epoch):
                    self.warnings.append(self._divergence_warning(epoch))
                    break
                self._save_checkpoint()
        self.learner.load_state_dict(self.best_weights)
        history = pl.DataFrame(self.progress.history, infer_schema_length=None)
        return history.with_columns(kept=pl.col("epoch") == self.progress.best_epoch), self.warnings

    def _should_stop(self) -> bool:
        """Return whether all epochs are done, or the early-stopping patience has run out."""
        losses = [epoch["tuning_loss"] for epoch in self.progress.history]
        epochs_since_best = len(losses) - self.progress.best_epoch
        return len(losses) >= self.plan.epochs or epochs_since_best >= patience(self.settings, self.plan, losses)

    def _remaining_updates(self, epoch: int) -> Iterator[NDArray[np.int64]]:
        """Yield the indices of the stays in each update of this epoch that is not yet done."""
        order = np.random.default_rng([self.seed, epoch]).permutation(len(self.train.sequences))
        size = self.plan.stays_per_update
        updates_done = self.progress.updates - epoch * self.plan.updates_per_epoch
        for update in range(updates_done, self.plan.updates_per_epoch):
            yield order[update * size : (update + 1) * size]

    def _update(self, stays: NDArray[np.int64], epoch: int) -> None:
        """Take one optimizer step on these stays."""
        # Seeding every update is what lets a resumed run repeat the one that was killed.
        random = np.random.default_rng([self.seed, self.progress.updates, self.accelerator.process_index])
        torch.manual_seed(int(random.integers(2**62)))
        self.prepared_model.train()
        (loss,) = self._sum_over_processes(self._accumulate_gradients(stays, epoch))
        self.progress.epoch_loss += loss / self.plan.updates_per_epoch

        if self.settings.schedule == "cosine":
            self.accelerator.clip_grad_norm_(self.learner.parameters(), _MAX_GRADIENT_NORM)
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=False)
        self.schedule.step()
        self.progress.updates += 1
        if self.ema:
            self.ema.update_parameters(self.learner)

    def _accumulate_gradients(self, stays: NDArray[np.int64], epoch: int) -> float:
        """Leave the gradient of all these stays in the learner, and return this process's part of their loss."""
        local_stays = self._for_this_process(stays)
        gradient_scale = self.accelerator.num_processes  # DDP averages over processes, and the loss is a sum
        is_idle = len(local_stays) == 0
        if is_idle:  # DDP waits for a backward pass from every process, so run one that adds nothing
            local_stays, gradient_scale = stays[:1], 0

        expected_weight = self.train.weights.sum() / len(self.train.sequences) * len(stays)
        micro_batches = self._micro_batches([self._draw(stay, epoch) for stay in local_stays])
        total_loss = 0.0
        for sequences in micro_batches:
            # Processes can have different numbers of micro-batches, and synchronise only on their last.
            is_last = sequences is micro_batches[-1]
            with nullcontext() if is_last else self.accelerator.no_sync(self.prepared_model):
                logits = self._forward(self.prepared_model, sequences)
                outcomes, weights = self.train.targets(sequences, logits.device)
                loss = weighted_temporal_loss(logits, outcomes, weights) / expected_weight
                self.accelerator.backward(loss * gradient_scale)
            total_loss += loss.item()
        return 0.0 if is_idle else total_loss

    def _draw(self, stay: int, epoch: int) -> Sequence:
        """Return this epoch's random subsample of a training stay, which is the same in any process."""
        random = np.random.default_rng([self.seed, epoch, stay])
        windows = 1 if self.learner.encoder else _WINDOWS_PER_STAY_IF_FROZEN
        return self.train.draw(stay, random, windows * self.learner.network.shape.max_chunks, self.settings)

    def _for_this_process(self, stays: NDArray[np.int64]) -> NDArray[np.int64]:
        return stays[self.accelerator.process_index :: self.accelerator.num_processes]

    def _sum_over_processes(self, *values: float) -> list[float]:
        local = torch.tensor(values, dtype=torch.float64, device=self.accelerator.device)
        totals: list[float] = self.accelerator.reduce(local, "sum").tolist()
        return totals

    def _micro_batches(self, sequences: list[Sequence]) -> list[list[Sequence]]:
        """Split sequences into groups that each fit in one forward pass."""
        encoder = self.learner.encoder
        max_chunks = max(1, TOKENS_PER_PASS // encoder.chunk_tokens) if encoder else None
        return list(group_by_length(sequences, _POSITIONS_PER_PASS, max_chunks))

    def _forward(self, model: nn.Module, sequences: list[Sequence]) -> Tensor:
        """Return the float32 logits of one micro-batch, with shape [moments, labels]."""
        batch = collate(sequences, self.learner.network.shape.max_chunks, self.accelerator.device, torch.float32)
        with self.accelerator.autocast():
            logits: Tensor = model(batch)
        return logits.float()

    def _end_epoch(self, epoch: int) -> bool:
        """Score the tuning split, and keep the weights if they are the best. Return False if training diverged."""
        progress = self.progress
        loss, f1 = self._evaluate() if len(self.tuning.sequences) else (None, None)
        if not math.isfinite(progress.epoch_loss + (loss or 0)):
            return False
        progress.history.append(
            {"epoch": epoch + 1, "train_loss": progress.epoch_loss, "tuning_loss": loss, "tuning_f1": f1}
        )
        score = self._early_stopping_score(epoch, loss, f1)
        # F1 is zero until the first true positive, and until then says nothing about which epoch is better.
        if score > progress.best or score == progress.best == 0:
            progress.best, progress.best_epoch = score, epoch + 1
            self.best_weights = _copy_weights(self.evaluated_model)
        progress.epoch_loss = 0.0
        return True

    def _early_stopping_score(self, epoch: int, loss: float | None, f1: float | None) -> float:
        """Return the score by which epochs are compared. Higher is better."""
        if loss is None or f1 is None:  # with no tuning split, the latest epoch wins
            return epoch
        if self.settings.stop_on == "loss":
            return -loss
        return f1

    @torch.no_grad()
    def _evaluate(self) -> tuple[float, float]:
        """Return the tuning split's weighted temporal loss, and its micro-F1 at the last cutoff."""
        self.evaluated_model.eval()
        tuning = self.tuning
        is_last_cutoff = (tuning.cohort.moments["cutoff"] == tuning.cohort.cutoffs[-1]).to_numpy()
        loss = true_positives = errors = 0.0
        for sequences in self._tuning_micro_batches():
            logits = self._forward(self.evaluated_model, sequences)
            outcomes, weights = tuning.targets(sequences, logits.device)
            loss += weighted_temporal_loss(logits, outcomes, weights).item()

            rows = np.concatenate([sequence.rows for sequence in sequences])
            at_last_cutoff = torch.from_numpy(is_last_cutoff[rows])
            predicted = ((logits >= 0) & (outcomes >= 0)).cpu()[at_last_cutoff]  # unknown outcomes do not count
            actual = (outcomes == 1).cpu()[at_last_cutoff]
            true_positives += int((predicted & actual).sum())
            errors += int((predicted != actual).sum())  # false positives and false negatives
        loss, true_positives, errors = self._sum_over_processes(loss, true_positives, errors)
        mean_loss = loss / max(float(tuning.weights.sum()), 1e-9)
        return mean_loss, 2 * true_positives / max(2 * true_positives + errors, 1)

    def _tuning_micro_batches(self) -> Iterator[list[Sequence]]:
        """Yield this process's part of the tuning split, reading a few sequences from disk at a time."""
        stays = self._for_this_process(np.arange(len(self.tuning.sequences)))
        for first in range(0, len(stays), _TUNING_SEQUENCES_IN_MEMORY):
            block = stays[first : first + _TUNING_SEQUENCES_IN_MEMORY]
            yield from self._micro_batches([self.tuning.sequences[stay] for stay in block])

    def _divergence_warning(self, epoch: int) -> str:
        """Return the warning for a loss that is not finite, or raise if no earlier epoch can be kept."""
        problem = f"MIHST's loss stopped being a number in epoch {epoch + 1}."
        if not self.progress.history:
            raise TrainingError(problem, "Lower learning_rate.")
        return (
            f"{problem} Training stopped, and the weights of epoch {self.progress.best_epoch} are kept. "
            "Lower learning_rate."
        )

    def _checkpointed_parts(self) -> dict[str, Any]:
        """Return the objects whose `state_dict` a checkpoint holds, by their keys in it."""
        parts = {
            "learner": self.learner,
            "averaged": self.evaluated_model,
            "optimizer": self.optimizer,
            "schedule": self.schedule,
        }
        if self.accelerator.scaler:
            parts["scaler"] = self.accelerator.scaler
        return parts

    def _save_checkpoint(self) -> None:
        """Write the checkpoint atomically, from the main process only."""
        if not self.accelerator.is_main_process:
            return
        state = {name: part.state_dict() for name, part in self._checkpointed_parts().items()}
        with atomic_write(self.checkpoint) as draft, draft.open("wb") as file:
            torch.save({**state, "best": self.best_weights, "progress": asdict(self.progress)}, file)

    def _load_checkpoint(self) -> None:
        """Resume from the checkpoint, if there is one."""
        if not self.checkpoint.exists():
            return
        state = torch.load(self.checkpoint, "cpu", weights_only=True)
        for name, part in self._checkpointed_parts().items():
            if name in state:  # only fp16 has a scaler, and the checkpoint may come from another GPU
                part.load_state_dict(state[name])
        self.best_weights, self.progress = state["best"], Progress(**state["progress"])
        if self.ema:
            self.ema.n_averaged.fill_(self.progress.updates)


def _make_accelerator() -> Accelerator:
    """Set up mixed precision on a GPU, or float32 on a CPU."""
    # A micro-batch with no events, or with no notes, leaves that encoder's parameters unused.
    ddp_options = DistributedDataParallelKwargs(find_unused_parameters=True)
    return Accelerator(
        mixed_precision=devices.mixed_precision(), cpu=not torch.cuda.is_available(), kwargs_handlers=[ddp_options]
    )


def _choose_kernels(device: torch.device, learner: Learner) -> tuple[AbstractContextManager[None], list[str]]:
    """Return a context in which training repeats exactly or, if there is none, a warning that says so."""
    if not devices.needs_deterministic_kernels(device):
        return nullcontext(), []
    if devices.has_deterministic_kernels(device, learner.encoder):
        return devices.deterministic_kernels(), []
    return nullcontext(), ["torch has no deterministic GPU kernels for this model, so a rerun may differ a little."]


def _copy_weights(model: nn.Module) -> dict[str, Tensor]:
    return {name: weights.detach().cpu().clone() for name, weights in model.state_dict().items()}
