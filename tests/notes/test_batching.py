import numpy as np
import pytest
import transformers

from forechart.notes.batching import CPU_LIMITS, GPU_LIMITS, batches
from forechart.notes.config import EncoderConfig
from forechart.notes.encoder import TextEncoder
from support import tiny_encoder

LONGFORMER = transformers.LongformerConfig(attention_window=[512] * 12)
LENGTHS = np.random.default_rng(0).lognormal(3.5, 1, 500).clip(2, 4096).astype(int).tolist()


@pytest.mark.parametrize("limits", [CPU_LIMITS, GPU_LIMITS])
def test_a_batch_is_bounded_by_the_tokens_that_longformer_computes(limits, tmp_path, monkeypatch):
    monkeypatch.setattr("forechart.notes.pretrained.CPU_LIMITS", limits)
    encoder = TextEncoder.load(EncoderConfig(source=str(tiny_encoder(tmp_path, "longformer")), chunk_tokens=100))
    computed = []
    encoder.network.embeddings.register_forward_hook(lambda _, __, output: computed.append(output.shape[:2].numel()))
    chunks = [tuple(range(4, 4 + length)) for length in (2, 3, 16, 17, 97, 100)]
    together = encoder.encode(chunks)
    assert max(computed) <= limits.tokens
    assert np.array_equal(encoder.encode(chunks[1::2]), together[1::2])


@pytest.mark.parametrize("limits", [CPU_LIMITS, GPU_LIMITS])
@pytest.mark.parametrize(("network", "block"), [(transformers.BertConfig(), 1), (LONGFORMER, 512)])
def test_filling_costs_a_small_multiple_of_the_tokens(limits, network, block):
    planned = list(batches([(5,) * length for length in LENGTHS], limits, network, 4096))
    assert sorted(index for batch, _ in planned for index in batch) == list(range(len(LENGTHS)))
    computed = [len(tokens) * -(-tokens.shape[1] // block) * block for _, tokens in planned]
    assert max(computed) <= 4096
    assert sum(computed) < 3 * sum(-(-length // block) * block for length in LENGTHS)
