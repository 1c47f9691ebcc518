import json
import shutil

import numpy as np
import pytest
import sentencepiece
import torch
import transformers
from safetensors.torch import load_file, save_file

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
    return TextEncoder.load(EncoderConfig(source=str(folder), precision="float32"))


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
    assert (encoder.config.precision, encoder.config.normalise) == ("int8", True)


def test_the_cache_is_by_content_and_recipe_and_outlives_its_process(encoder, tmp_path, monkeypatch):
    loaded = TextEncoder.load(EncoderConfig(source=encoder))
    first = NoteVectors(loaded, tmp_path)(NOTES)
    monkeypatch.setattr(TextEncoder, "encode", lambda *_: pytest.fail("encoded again"))
    again = NoteVectors(loaded, tmp_path)(NOTES[::-1])
    assert all(np.array_equal(a.vectors, b.vectors) for a, b in zip(first, again[::-1], strict=True))
    with pytest.raises(pytest.fail.Exception):
        NoteVectors(loaded.with_config(pooling="first"), tmp_path)(NOTES)


@pytest.mark.parametrize(("chunk_tokens", "is_remembered"), [(24, True), (64, False)])
def test_the_chunks_kept_for_reuse_are_bounded_by_their_tokens(encoder, monkeypatch, chunk_tokens, is_remembered):
    monkeypatch.setattr("forechart.notes.vectors._MAX_RECENT_TOKENS", 50)
    vectors = NoteVectors(TextEncoder.load(EncoderConfig(source=encoder, chunk_tokens=chunk_tokens)))
    vectors(["Stable."])
    encoded, encode = [], vectors.encoder.encode
    monkeypatch.setattr(vectors.encoder, "encode", lambda chunks: encoded.extend(chunks) or encode(chunks))
    vectors(["Stable. "])  # another note, with the same chunk
    assert len(encoded) == (0 if is_remembered else 1)


def resaved(encoder, folder, file, change):
    """Copy an encoder, with a change to one of its JSON files."""
    shutil.copytree(encoder, folder)
    content = json.loads((folder / file).read_text())
    change(content)
    (folder / file).write_text(json.dumps(content))
    return str(folder)


@pytest.mark.parametrize("precision", ["int8", "float32"])
def test_any_other_weight_or_rule_is_refused(encoder, tmp_path, precision):
    config = TextEncoder.load(EncoderConfig(source=encoder, precision=precision)).config
    cased = resaved(encoder, tmp_path / "cased", "tokenizer.json", lambda saved: saved.update(normalizer=None))
    heads = resaved(encoder, tmp_path / "heads", "config.json", lambda saved: saved.update(num_attention_heads=4))
    edited = resaved(encoder, tmp_path / "edited", "config.json", lambda saved: saved.update(hidden_dropout_prob=0.5))
    assert TextEncoder.load(config.with_source(edited)).config.weights == config.weights
    weights = load_file(f"{edited}/model.safetensors")
    weights["embeddings.word_embeddings.weight"][0, 1] += 1e-3
    save_file(weights, f"{edited}/model.safetensors", {"format": "pt"})
    for other in (cased, heads, edited):
        with pytest.raises(StudyError, match="not the one"):
            TextEncoder.load(config.with_source(other))


def other_network(encoder, folder, architecture, model_class=transformers.AutoModel, **sizes):
    """Save a network of another architecture beside a copy of an encoder's tokenizer."""
    words = transformers.AutoConfig.from_pretrained(encoder).vocab_size
    shutil.copytree(encoder, folder)
    config = transformers.AutoConfig.for_model(architecture, vocab_size=words, num_hidden_layers=1, **sizes)
    model_class.from_config(config).save_pretrained(folder)
    return str(folder)


T5 = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_heads": 2}
BART = {"d_model": 16, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "decoder_layers": 1}


@pytest.mark.parametrize(
    ("architecture", "model_class", "sizes"),
    [
        ("t5", transformers.AutoModelForSeq2SeqLM, T5),
        ("t5", transformers.AutoModelForTextEncoding, T5),
        ("bart", transformers.AutoModel, BART),
    ],
)
def test_a_fine_tuned_encoder_decoder_loads_again(encoder, tmp_path, architecture, model_class, sizes):
    source = other_network(encoder, tmp_path / "source", architecture, model_class, **sizes)
    original = TextEncoder.load(EncoderConfig(source=source))
    before = NoteVectors(original)(NOTES[:1])[0].vectors
    original.pool(torch.tensor([original.chunk(NOTES[:1])[0][0].tokens]))[0, 0].backward()
    torch.optim.SGD(original.network.parameters(), lr=1).step()
    tuned = original.with_config()
    copy = NoteVectors.for_model(tuned.store_in(tmp_path / "model", fine_tuned=True), tmp_path / "model", None, None)
    assert np.array_equal(copy(NOTES[:1])[0].vectors, NoteVectors(tuned)(NOTES[:1])[0].vectors)
    assert not np.array_equal(copy(NOTES[:1])[0].vectors, before)


def test_a_decoder_is_loaded_in_its_precision_and_keeps_no_kv_cache(tmp_path):
    source = str(tiny_encoder(tmp_path / "llama", "llama"))
    loaded = TextEncoder.load(EncoderConfig(source=source, precision="bfloat16"))
    assert {weights.dtype for weights in loaded.network.parameters()} == {torch.bfloat16}
    assert loaded.network(torch.tensor([[0, 5]])).past_key_values is None
    copy = NoteVectors.for_model(loaded.store_in(tmp_path / "model"), tmp_path / "model", None, None)
    exact = NoteVectors.load(EncoderConfig(source=source, precision="float32"), None)
    np.testing.assert_allclose(copy(NOTES[:1])[0].vectors, exact(NOTES[:1])[0].vectors, atol=0.03)


def test_a_short_chunk_does_not_change_big_bird_for_later_ones(encoder, tmp_path):
    sizes = {"hidden_size": 12, "intermediate_size": 8, "block_size": 2, "num_random_blocks": 1}
    source = other_network(encoder, tmp_path / "big_bird", "big_bird", **sizes)
    loaded, long = TextEncoder.load(EncoderConfig(source=source, chunk_tokens=300)), tuple(range(2, 299))
    assert np.array_equal(loaded.encode([long])[0], loaded.encode([(0, 5, 2), long])[1])


def test_a_folder_with_only_a_sentencepiece_model(tmp_path):
    folder = tiny_encoder(tmp_path, "llama")
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    with (folder / "tokenizer.model").open("wb") as file:
        options = {"vocab_size": 200, "model_type": "bpe", "num_threads": 1, "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(SENTENCES), model_writer=file, **options)
    loaded = TextEncoder.load(EncoderConfig(source=str(folder), chunk_tokens=200))
    pieces = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model")).encode(NOTES[1])
    assert list(loaded.chunk(NOTES[1:2])[0][0].tokens[-len(pieces) :]) == pieces
    assert NoteVectors.for_model(loaded.store_in(tmp_path / "model"), tmp_path / "model", None, None)(NOTES[:1])


def sentence_transformer(encoder, folder, pooling, prompts):
    shutil.copytree(encoder, folder)
    modules = [{"type": f"sentence_transformers.models.{name}", "path": name} for name in ("Pooling", "Normalize")]
    (folder / "Pooling").mkdir()
    files = {"modules.json": modules, "Pooling/config.json": pooling, "config_sentence_transformers.json": prompts}
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return str(folder)


@pytest.mark.parametrize("precision", ["int8", "float32"])
@pytest.mark.parametrize(
    ("pooling", "expected"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda hidden: hidden[0]),
        ({"pooling_mode": "max"}, lambda hidden: hidden.amax(0)),
        ({"pooling_mode": "mean", "include_prompt": False}, lambda hidden: hidden[2:].mean(0)),
        ({"pooling_mode": ["weightedmean"]}, lambda hidden: torch.arange(1.0, len(hidden) + 1) @ hidden),
    ],
)
def test_a_sentence_transformers_own_pooling_and_prompt(encoder, tmp_path, pooling, expected, precision):
    prompts = {"prompts": {"query": "pain ", "document": "note "}, "default_prompt_name": "query"}
    source = sentence_transformer(encoder, tmp_path / "source", pooling, prompts)
    loaded = TextEncoder.load(EncoderConfig(source=source, precision=precision))
    hidden = loaded.network(torch.tensor([loaded.tokenizer(f"pain {NOTES[0]}")["input_ids"]])).last_hidden_state[0]
    vector = expected(hidden.detach())
    copy = NoteVectors.for_model(loaded.store_in(tmp_path / "model"), tmp_path / "model", None, None)
    np.testing.assert_allclose(copy(NOTES[:1])[0].vectors[0], vector / vector.norm(), atol=2e-3)


def test_the_studys_pooling_and_prompt_come_before_the_encoders(encoder, tmp_path):
    source = sentence_transformer(encoder, tmp_path / "e5-small-v2", {"pooling_mode": ["cls", "max"]}, {})
    with pytest.raises(StudyError, match="text_pooling"):
        TextEncoder.load(EncoderConfig(source=source))
    own = TextEncoder.load(EncoderConfig(source=source, pooling="last")).config
    assert (own.pooling, own.normalise, own.prompt) == ("last", False, "query: ")
    assert TextEncoder.load(EncoderConfig(source=source, pooling="last", prompt="")).config.prompt == ""


def test_a_lists_items_stay_whole_except_in_format_1(encoder):
    items = ["chest pain and fever", "no cough at night", "fever with chest pain"]
    text = "\n".join(items)

    def chunks(version):
        (found,) = TextEncoder.load(EncoderConfig(source=encoder, chunk_tokens=8, version=version)).chunk([text])
        return [text[chunk.start : chunk.stop] for chunk in found]

    assert chunks(2) == items
    assert chunks(1) == ["chest pain and fever\nno cough", "at night\nfever with chest pain"]
