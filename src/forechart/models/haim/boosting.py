"""Gradient boosting on blocks of columns, with XGBoost growing each tree.

XGBoost builds a histogram of every column for every tree, even of those that the tree may not use. So the columns of a
wide matrix are dealt into a few blocks at random, and the trees take the blocks in turn. That samples columns for a
fraction of the work of `colsample_bytree`, but the blocks are fixed, so columns of different blocks never share a tree.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import xgboost
from numpy.typing import NDArray
from scipy.special import expit, logit

from forechart.features.rows import Matrix
from forechart.models.haim.feature_set import Labelled
from forechart.models.linear import Outcomes

Margins = NDArray[np.float32]  # scores before the link function: logits, for boosted trees

MAX_ROUNDS = 2000
_ROUNDS_PER_CHECK = 6  # of early stopping; as many as the blocks of a wide matrix by default
_MIN_IMPROVEMENT = 1e-5  # in log loss
_MIN_COLUMNS_PER_BLOCK = 200  # so that each block has some statistics of every numeric signal
_MIN_HESSIAN = 1e-16  # as in XGBoost's own logistic loss


class Boosting:
    """A model that is being boosted. Rows whose outcome is unknown teach it nothing, but have margins like the rest."""

    def __init__(self, parameters: dict[str, Any], train: Labelled) -> None:
        part, outcomes = train
        fraction = parameters.get("colsample_bytree", 1)
        self._width = part.rows.dense.shape[1]
        self._is_logistic = parameters["objective"] == "binary:logistic"  # or else a forest, grown in one round
        blocks = min(int(1 / fraction), self._width // _MIN_COLUMNS_PER_BLOCK) if self._is_logistic else 1
        self._blocks = part.blocks(max(1, blocks), parameters["seed"])
        within_block = parameters | {"colsample_bytree": min(1, fraction * len(self._blocks))}
        self._boosters = [
            xgboost.Booster(within_block | {"seed": parameters["seed"] + number}, [block.binned])
            for number, block in enumerate(self._blocks)
        ]
        self._intercept = np.float32(logit(parameters["base_score"]) if self._is_logistic else parameters["base_score"])
        self._outcomes = outcomes.clip(0)
        self._weights = ((outcomes >= 0) * part.weights).astype(np.float32)
        # XGBoost caches the margins that it has once been asked for, and then keeps them up to date for free.
        self._by_block = self._predict([block.binned for block in self._blocks])
        self._rounds = 0

    @property
    def margins(self) -> Margins:
        """The margins of the training rows."""
        return self._total(self._by_block)

    def grow_to(self, rounds: int) -> None:
        """Add trees until there are this many rounds."""
        while self._rounds < rounds:
            turn, number = divmod(self._rounds, len(self._blocks))
            booster, matrix = self._boosters[number], self._blocks[number].binned
            gradient, hessian = self._derivatives()
            booster.boost(matrix, turn, grad=gradient * self._weights, hess=hessian * self._weights)
            self._by_block[number] = booster.predict(matrix, output_margin=True)
            self._rounds += 1

    def watch(self, dense: Matrix) -> Callable[[], Margins]:
        """Return a function that gives these rows' margins so far. Each call goes through the new trees only."""
        matrices = [xgboost.DMatrix(dense[:, block.columns]) for block in self._blocks]
        return lambda: self._total(self._predict(matrices))

    def booster(self, rounds: int) -> xgboost.Booster:
        """Return the trees of the first rounds as one ordinary model of all the columns."""
        if len(self._blocks) == 1:
            return self._boosters[0][:rounds]
        # The layout is that of XGBoost's JSON schema.
        saved = [json.loads(booster.save_raw("json")) for booster in self._boosters]
        trees: list[dict[str, Any]] = []
        for turn, number in (divmod(index, len(self._blocks)) for index in range(rounds)):
            tree = saved[number]["learner"]["gradient_booster"]["model"]["trees"][turn]
            tree["split_indices"] = self._blocks[number].columns[tree["split_indices"]].tolist()
            tree["id"], tree["tree_param"]["num_feature"] = len(trees), str(self._width)
            trees.append(tree)
        learner = saved[0]["learner"]
        learner["learner_model_param"]["num_feature"] = str(self._width)
        model = learner["gradient_booster"]["model"]
        model["gbtree_model_param"]["num_trees"] = str(rounds)
        model |= {"trees": trees, "tree_info": [0] * rounds, "iteration_indptr": list(range(rounds + 1))}
        return xgboost.Booster(model_file=bytearray(json.dumps(saved[0]).encode()))

    def _predict(self, matrices: Sequence[xgboost.DMatrix]) -> NDArray[np.float32]:
        """Return the margins that each block's trees give to that block's matrix."""
        pairs = zip(self._boosters, matrices, strict=True)
        return np.stack([booster.predict(matrix, output_margin=True) for booster, matrix in pairs])

    def _derivatives(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Return the gradient and the Hessian of each row's loss: log loss, or else squared error."""
        if not self._is_logistic:
            return self.margins - self._outcomes, np.ones_like(self._weights)
        probabilities = expit(self.margins)
        return probabilities - self._outcomes, (probabilities * (1 - probabilities)).clip(_MIN_HESSIAN)

    def _total(self, by_block: NDArray[np.float32]) -> Margins:
        """Add up the blocks' margins, each of which includes the intercept."""
        total: Margins = by_block.sum(axis=0) - (len(by_block) - 1) * self._intercept
        return total


def stop_early(
    margins_after: Callable[[int], Margins], outcomes: Outcomes, weights: NDArray[np.float64], patience: int
) -> tuple[int, Margins]:
    """Boost until the log loss of unseen rows has not fallen for `patience` rounds.

    `margins_after(rounds)` boosts that far and scores those rows. Returns the best number of rounds, and its margins.
    """
    weights = weights * (outcomes >= 0)
    signs = np.where(outcomes == 1, -1, 1)
    best_loss, best = np.inf, (0, np.zeros(len(outcomes), np.float32))
    for rounds in range(_ROUNDS_PER_CHECK, MAX_ROUNDS + 1, _ROUNDS_PER_CHECK):
        margins = margins_after(rounds)
        loss = np.average(np.logaddexp(0, signs * margins), weights=weights)
        if loss < best_loss - _MIN_IMPROVEMENT:
            best_loss, best = loss, (rounds, margins)
        elif rounds - best[0] >= patience:
            break
    return best
