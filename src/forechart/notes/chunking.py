"""Splitting a note into chunks that fit a text encoder. No token is lost, and none is repeated."""

import re
from bisect import bisect_left, bisect_right
from dataclasses import dataclass

from tokenizers import Tokenizer

from forechart.errors import StudyError

# Short chunks are meant to hold one statement, so they end with a sentence where they can.
_SENTENCE_CHUNKS_BELOW = 256
_SENTENCE_END = re.compile(r"[.!?;](?=\s)|\n\s*\n")
# Failing that they end with a line. A list's items then stay whole, and one that many notes have is encoded once.
_LINE_END = re.compile(r"\n")
_MIN_FILL = 0.25  # a chunk ends at a boundary only if it is then more than this full


@dataclass(frozen=True)
class Chunk:
    """A run of a note's tokens, and the characters of the note that it covers."""

    tokens: tuple[int, ...]  # with the encoder's special tokens and prompt
    start: int
    stop: int


class Chunker:
    """Splits notes into chunks of at most `chunk_tokens` tokens, special tokens and the prompt included.

    Models of format 1 do not split `at_lines`.
    """

    def __init__(self, tokenizer: Tokenizer, chunk_tokens: int, prompt: str = "", *, at_lines: bool = True) -> None:
        self._tokenizer = tokenizer
        before, self._suffix = _special_tokens(tokenizer)
        self._prefix = before + prompt_tokens(tokenizer, prompt)
        self.prefix_length = len(self._prefix)
        self._capacity = chunk_tokens - len(self._prefix) - len(self._suffix)  # in tokens of text
        if self._capacity < 1:
            raise StudyError(f"The encoder's prompt fills a chunk of {chunk_tokens} tokens.", "Raise chunk_tokens.")
        boundaries = [_SENTENCE_END, _LINE_END] if at_lines else [_SENTENCE_END]
        self._boundaries = boundaries if chunk_tokens < _SENTENCE_CHUNKS_BELOW else []

    def __call__(self, texts: list[str]) -> list[list[Chunk]]:
        """Return the chunks of each text, in order."""
        self._tokenizer.encode_special_tokens = True  # "[SEP]" in a note is text; pickling forgets this setting
        encoded = self._tokenizer.encode_batch(texts, add_special_tokens=False)
        return [self._split(text, note.ids, note.offsets) for text, note in zip(texts, encoded, strict=True)]

    def _split(self, text: str, tokens: list[int], offsets: list[tuple[int, int]]) -> list[Chunk]:
        """Split one tokenized note. `offsets` holds each token's start and stop in the text."""
        boundaries = []
        if len(tokens) > self._capacity:
            token_starts = [start for start, _ in offsets]
            for pattern in self._boundaries:
                boundaries.append([bisect_left(token_starts, match.end()) for match in pattern.finditer(text)])
        chunks, first = [], 0
        while first < len(tokens):
            stop = self._chunk_stop(first, len(tokens), boundaries)
            chunk_tokens = (*self._prefix, *tokens[first:stop], *self._suffix)
            chunks.append(Chunk(chunk_tokens, offsets[first][0], offsets[stop - 1][1]))
            first = stop
        return chunks

    def _chunk_stop(self, first: int, note_length: int, boundaries: list[list[int]]) -> int:
        """Return where the chunk that starts at token `first` stops: at the best kind of boundary, or when full."""
        full_at = first + self._capacity
        if full_at >= note_length:
            return note_length
        for stops in boundaries:
            last = bisect_right(stops, full_at) - 1
            if last >= 0 and stops[last] - first > _MIN_FILL * self._capacity:
                return stops[last]
        return full_at


def prompt_tokens(tokenizer: Tokenizer, prompt: str) -> list[int]:
    """Return a prompt's tokens, less a last space, which most tokenizers count as part of the next word."""
    tokenizer.encode_special_tokens = False
    return list(tokenizer.encode(prompt.rstrip(" "), add_special_tokens=False).ids)


def _special_tokens(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """Return the tokens that a tokenizer puts before and after a text, by encoding one with and without them."""
    plain = tokenizer.encode("a", add_special_tokens=False).ids
    with_special = tokenizer.encode("a").ids
    start = with_special.index(plain[0])
    return with_special[:start], with_special[start + len(plain) :]
