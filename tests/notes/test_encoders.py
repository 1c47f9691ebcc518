import numpy as np
import pytest
import torch
import transformers

from forechart import StudyError
from forechart.notes.config import EncoderConfig
from forechart.notes.encoder import TextEncoder
from forechart.notes.vectors import NoteVectors
from forechart.synthetic.illnesses import ILLNESSES, ROUTINE
from support import tiny_encoder

SENTENCES = [*ROUTINE, *(phrase for illness in ILLNESSES for phrase in illness.phrases)]
NOTES = [" ".join(SENTENCES[first : first + 1 + first % 9]) for first in range(len(SENTENCES))]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(scope="module", params=["bert", "roberta", "longformer", "llama"])
def any_encoder(request, tmp_path_factory):
    folder = tiny_encoder(tmp_path_factory.mktemp(request.param), request.param)
    return TextEncoder.load(EncoderConfig(source=str(folder)))


@pytest.mark.parametrize("pooling", ["mean", "first", "last"])
def test_vectors_equal_those_of_each_chunk_alone(any_encoder, pooling):
    encoder = any_encoder.with_config(pooling=pooling)
    chunks = [chunk.tokens for chunks in encoder.chunk(NOTES[:9]) for chunk in chunks]
    for tokens, vector in zip(chunks, encoder.encode(chunks), strict=True):
        inputs = {"input_ids": torch.tensor([tokens])}
        if encoder.network.config.model_type == "longformer":
            inputs["global_attention_mask"] = torch.tensor([[1] + [0] * (len(tokens) - 1)])
        hidden = encoder.network(**inputs).last_hidden_state[0].detach()
        np.testing.assert_allclose(
            vector, {"mean": hidden.mean(0), "first": hidden[0], "last": hidden[-1]}[pooling], atol=3e-3
        )


def test_a_note_longer_than_the_context_is_chunked_and_never_cut(any_encoder):
    encoder, text = any_encoder.with_config(chunk_tokens=any_encoder.context_length), " ".join(SENTENCES * 6)
    (chunks,) = encoder.chunk([text])
    special = {0, 2}
    assert [t for chunk in chunks for t in chunk.tokens if t not in special] == encoder.tokenizer(
        text, add_special_tokens=False
    )["input_ids"]
    assert len(chunks) > 1
    assert np.isfinite(NoteVectors(encoder)([text])[0].vectors).all()
    with pytest.raises(StudyError, match="at most"):
        encoder.with_config(chunk_tokens=encoder.context_length + 1)


def test_a_real_encoders_vectors_are_the_same_to_the_bit_in_any_batch():
    encoder = TextEncoder.load(EncoderConfig(source=MINILM))
    together = NoteVectors(encoder)(NOTES)
    for number in (0, 7, 8, 20):
        assert np.array_equal(NoteVectors(encoder)([NOTES[number]])[0].vectors, together[number].vectors)
    assert len(encoder.config.revision) == 40


def test_the_cache_is_by_content_and_recipe_and_outlives_its_process(encoder, tmp_path, monkeypatch):
    loaded = TextEncoder.load(EncoderConfig(source=encoder))
    first = NoteVectors(loaded, tmp_path)(NOTES)
    monkeypatch.setattr(TextEncoder, "encode", lambda *_: pytest.fail("encoded again"))
    again = NoteVectors(loaded, tmp_path)(NOTES[::-1])
    assert all(np.array_equal(a.vectors, b.vectors) for a, b in zip(first, again[::-1], strict=True))
    with pytest.raises(pytest.fail.Exception):
        NoteVectors(loaded.with_config(pooling="first"), tmp_path)(NOTES)


def test_other_weights_under_the_same_name_are_refused(encoder):
    with pytest.raises(StudyError, match="not the one"):
        TextEncoder.load(EncoderConfig(source=encoder, weights="0" * 64))


def test_the_copy_of_an_encoder_that_came_with_a_decoder_loads_again(tmp_path):
    folder = tiny_encoder(tmp_path / "t5", "bert")
    words = transformers.AutoConfig.from_pretrained(folder).vocab_size
    config = transformers.T5Config(vocab_size=words, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    transformers.T5Model(config).save_pretrained(folder)
    original = TextEncoder.load(EncoderConfig(source=str(folder)))
    copy = NoteVectors.for_model(original.store_in(tmp_path / "model"), tmp_path / "model", None, None)
    assert np.array_equal(copy(NOTES[:1])[0].vectors, NoteVectors(original)(NOTES[:1])[0].vectors)
