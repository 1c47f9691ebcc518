"""MIHST's equations written out literally. The tests hold the fast code to these, and the benchmarks time both."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from forechart.features.sequences import Sequence
from forechart.models.mihst.network.label_attention import LabelAttention
from forechart.models.mihst.network.mihst import Network
from forechart.models.mihst.network.transformer import CausalLayer

EncodeLabs = Callable[[Tensor, Tensor, Tensor], Tensor]  # signals, values, bins


def label_attention(module: LabelAttention, hidden: Tensor, positions: list[int]) -> Tensor:
    """Step 5: one masked multi-head attention per time point."""
    logits = []
    for last in positions:
        later = (torch.arange(len(hidden)) > last)[None]
        attended, _ = module.attention(
            module.queries[None], hidden[None], hidden[None], key_padding_mask=later, need_weights=False
        )
        logits.append((attended[0] * module.readout).sum(-1) + module.bias)
    return torch.stack(logits)


def tp_berta(saved: dict[str, Tensor], heads: int, tokens: Tensor, values: Tensor) -> Tensor:
    """Equation 1 from a checkpoint's own tensors. Each row of `tokens` is CLS, a name padded with 1, and a bin."""

    def embedding(name: str, rows: Tensor) -> Tensor:
        return functional.embedding(rows, saved[f"tpberta.embeddings.{name}_embeddings.weight"])

    def project(name: str, vectors: Tensor) -> Tensor:
        return functional.linear(
            vectors,
            saved[f"tpberta.intra_attention.{name}.weight"],
            saved[f"tpberta.intra_attention.{name}.bias"],
        )

    def stream(vectors: Tensor) -> Tensor:
        norm = [saved[f"tpberta.embeddings.LayerNorm.{part}"] for part in ("weight", "bias")]
        scale = torch.cat([torch.ones(len(tokens), length - 1), values[:, None]], dim=1)
        return functional.layer_norm(vectors, vectors.shape[-1:], *norm, eps=1e-5) * scale[..., None]

    def by_head(vectors: Tensor) -> Tensor:
        return vectors.unflatten(-1, (heads, -1)).transpose(1, 2)

    length = tokens.shape[1]
    typed = embedding("word", tokens) + embedding("token_type", torch.tensor([0] * (length - 1) + [1]))
    placed = stream(typed + embedding("position", torch.tensor([*range(length - 1), 0])))
    attended = functional.scaled_dot_product_attention(
        by_head(project("W_q", placed[:, :1])),
        by_head(project("W_k", placed)),
        by_head(project("W_v", stream(typed))),
        (tokens != 1)[:, None, None],
    )
    return project("W_out", attended.flatten(1))


def transformer_layer(layer: CausalLayer, hidden: Tensor) -> Tensor:
    """Step 4, through torch's own layer with the same weights."""
    theirs = nn.TransformerEncoderLayer(
        hidden.shape[1],
        layer.heads,
        layer.expand.out_features,
        dropout=0,
        norm_first=layer.pre_norm,
        device="meta",
    )
    names = {
        "self_attn.in_proj_": layer.projections,
        "self_attn.out_proj.": layer.output,
        "linear1.": layer.expand,
        "linear2.": layer.contract,
        "norm1.": layer.attention_norm,
        "norm2.": layer.feed_forward_norm,
    }
    weights = {prefix + part: getattr(ours, part) for prefix, ours in names.items() for part in ("weight", "bias")}
    mask = nn.Transformer.generate_square_subsequent_mask(len(hidden), dtype=hidden.dtype)
    return torch.func.functional_call(theirs, weights, (hidden, mask))


def stay_logits(network: Network, stay: Sequence, encode_labs: EncodeLabs) -> Tensor:
    """All five steps for one stay, with no time embedding."""
    dtype = network.empty_state.dtype
    signals, bins = (torch.tensor(array, dtype=torch.long) for array in (stay.signals, stay.bins))
    mapped = network.modality_mapper(encode_labs(signals, torch.tensor(stay.values, dtype=dtype), bins))
    chunk_at = {int(position): number for number, position in enumerate(stay.chunk_position)}
    windows: list[list[Tensor]] = [[]]
    chunks_in_window = 0
    for position in range(len(stay.hours)):
        if position in chunk_at:
            if chunks_in_window == network.shape.max_chunks:
                windows, chunks_in_window = [*windows, []], 0
            number = chunk_at[position]
            vector = network.text_mapper(
                (torch.tensor(stay.chunks[number], dtype=dtype) - network.text_mean) / network.text_scale
            )
            vector = vector + network.note_types[stay.chunk_type[number]] + network.chunk_orders[chunks_in_window]
            chunks_in_window += 1
        else:
            events = mapped[torch.tensor(stay.event_position == position)]
            vector = events.max(0).values if len(events) else torch.zeros_like(network.empty_state)
        windows[-1].append(vector + network.empty_state if position == 0 else vector)
    hidden = []
    for window in map(torch.stack, windows):
        for layer in network.layers:
            window = transformer_layer(layer, window)
        hidden.append(window)
    return label_attention(network.label_attention, torch.cat(hidden), stay.moment_position.tolist())


def stay_loss(logits: Tensor, outcomes: Tensor, weights: Tensor) -> Tensor:
    p = logits.sigmoid()
    return -(weights * (outcomes * p.log() + (1 - outcomes) * (1 - p).log()).mean(1)).sum()


def random_checkpoint(width: int, words: int) -> dict[str, Tensor]:
    """The keys of TP-BERTa's checkpoint, with some of those that must be ignored."""
    shapes = {"word": words, "position": 64, "token_type": 5}
    saved = {f"tpberta.embeddings.{name}_embeddings.weight": torch.randn(rows, width) for name, rows in shapes.items()}
    saved |= {f"tpberta.embeddings.LayerNorm.{part}": torch.randn(width) for part in ("weight", "bias")}
    for name in ("W_q", "W_k", "W_v", "W_out"):
        saved[f"tpberta.intra_attention.{name}.weight"] = torch.randn(width, width) / width**0.5
        saved[f"tpberta.intra_attention.{name}.bias"] = torch.randn(width)
    return saved | {
        "tpberta.embeddings.position_ids": torch.arange(514)[None],
        "classifier.weight": torch.zeros(1, width),
    }
