"""MIHST's equations, written literally for the tests, and as masked batches for the benchmarks' baselines."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from forechart.features.sequences import Sequence
from forechart.models.mihst.network.label_attention import LabelAttention
from forechart.models.mihst.network.mihst import Batch, Network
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


def masked_multihead_attention(module: LabelAttention, hidden: Tensor) -> Tensor:
    """Step 5 at every position, by one call of torch's attention with a query for each label and position."""
    positions, labels = torch.arange(len(hidden)), len(module.queries)
    later = positions > positions.repeat_interleave(labels)[:, None]
    queries = module.queries.repeat(len(hidden), 1)
    attended, _ = module.attention(queries[None], hidden[None], hidden[None], attn_mask=later, need_weights=False)
    return (attended[0].unflatten(0, (-1, labels)) * module.readout).sum(-1) + module.bias


def masked_softmax_attention(module: LabelAttention, hidden: Tensor, positions: Tensor) -> Tensor:
    """Step 5 with one head, by one masked softmax, with each projection and score computed once.

    `hidden` is [stays, positions, width], `positions` is [stays, moments], and the logits are [stays, moments, labels].
    """
    attention = module.attention
    of_query, of_key, of_value = zip(attention.in_proj_weight.chunk(3), attention.in_proj_bias.chunk(3), strict=True)
    queries = functional.linear(module.queries, *of_query) * attention.head_dim**-0.5
    scores = queries @ functional.linear(hidden, *of_key).mT  # [stays, labels, positions]
    values = module.readout @ attention.out_proj.weight @ functional.linear(hidden, *of_value).mT
    later = torch.arange(hidden.shape[1]) > positions[:, None, :, None]
    weights = scores[:, :, None].masked_fill(later, -torch.inf).softmax(-1)  # [stays, labels, moments, positions]
    return (weights @ values[..., None])[..., 0].mT + module.readout @ attention.out_proj.bias + module.bias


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
        hidden.shape[-1],
        layer.heads,
        layer.expand.out_features,
        dropout=0,
        batch_first=True,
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
    mask = nn.Transformer.generate_square_subsequent_mask(hidden.shape[-2], dtype=hidden.dtype)
    return torch.func.functional_call(theirs, weights, (hidden, mask), {"is_causal": True})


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


def padded_logits(network: Network, batch: Batch, encode_labs: EncodeLabs) -> Tensor:
    """All five steps as a padded, masked batch. Each stay is one window, and has as many moments as the others."""
    mapped = network.modality_mapper(encode_labs(batch.signals, batch.values, batch.bins))
    offsets = torch.searchsorted(batch.event_position, torch.arange(len(batch.hours)))
    merged = functional.embedding_bag(batch.event_result, mapped, offsets, mode="max")
    chunks = network.text_mapper((batch.chunks - network.text_mean) / network.text_scale)
    chunks = chunks + network.note_types[batch.chunk_type] + network.chunk_orders[batch.chunk_order]
    merged = merged.index_add(0, batch.chunk_position, chunks)
    merged[batch.stay_starts] += network.empty_state
    hidden = nn.utils.rnn.pad_sequence(merged.split(batch.window_lengths), batch_first=True)
    for layer in network.layers:
        hidden = transformer_layer(layer, hidden)
    positions = batch.moment_position.view(len(hidden), -1) - batch.stay_starts[:, None]
    return masked_softmax_attention(network.label_attention, hidden, positions).flatten(0, 1)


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
