"""Whether an encoder survives int8. Some, such as RoBERTa, have outliers that leave few levels for everything else."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from forechart.notes.int8.weights import MAX_BYTE, MAX_WEIGHT, MIN_SCALE, layer_modules

_MAX_ERROR = 0.2  # as a fraction of the differences between the sentences' vectors
_SENTENCES = (
    "Creatinine rose overnight, and fluids were started.",
    "No acute fracture or dislocation is seen.",
    "She reports poor sleep and low mood for several weeks.",
    "Blood pressure is 128/76 on lisinopril 10 mg daily.",
    "Extubated this morning without difficulty.",
    "Follow up with primary care in two weeks.",
)


def survives_int8(network: Any, tokenizer: Any) -> bool:
    """Return whether int8 barely changes the vectors of a few sentences.

    It is simulated in float64, where processors differ too little to round a value apart, so all give one answer.
    """
    inputs = tokenizer(list(_SENTENCES), truncation=True, max_length=network.config.max_position_embeddings - 2)
    longest = max(map(len, inputs["input_ids"]))
    tokens = torch.tensor([row + [-1] * (longest - len(row)) for row in inputs["input_ids"]])
    mask = (tokens >= 0)[..., None]
    exact, rounded = ((hidden * mask).sum(1) / mask.sum(1) for hidden in simulate_int8(network, tokens))
    return bool((rounded - exact).norm() < _MAX_ERROR * (exact - exact.mean(0)).norm())


@torch.no_grad()
def simulate_int8(network: Any, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Return the hidden states in float64, first exact, and then with the rounding of the int8 network."""
    inputs = {"input_ids": tokens.clamp(min=0), "attention_mask": tokens >= 0}
    with ExitStack() as undo:
        undo.callback(network.float)
        exact = network.double().eval()(**inputs).last_hidden_state
        for modules in layer_modules(network):
            for module in modules.values():
                if isinstance(module, torch.nn.Linear):
                    undo.enter_context(module.register_forward_hook(_rounded_linear))
        return exact, network(**inputs).last_hidden_state


def _rounded_linear(linear: Any, inputs: tuple[Tensor], _: Tensor) -> Tensor:
    lowest, highest = inputs[0].amin(-1, True).clamp(max=0), inputs[0].amax(-1, True).clamp(min=0)
    rows = lowest + _rounded(inputs[0] - lowest, (highest - lowest) / MAX_BYTE)
    weights = _rounded(linear.weight, linear.weight.abs().amax(1, True) / MAX_WEIGHT)
    return torch.nn.functional.linear(rows, weights, linear.bias)


def _rounded(values: Tensor, scales: Tensor) -> Tensor:
    scales = scales.clamp(min=MIN_SCALE)
    return (values / scales).round() * scales
