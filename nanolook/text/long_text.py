"""Tokenizes a text of any length in bounded memory.

A tokenizer needs about 250 bytes for each character, so the text is encoded in parts. It is cut
where a token ends, and each part is encoded after the end of the one before, so the ids are those
of the whole text. A cut can change them only inside a word of thousands of characters, and they
then still spell the same text.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator

Encode = Callable[[str], list[int]]
_PART = 1 << 15  # characters, at most
_CONTEXT = 256  # characters on each side of a cut; far more than a token has
_TRIES = 64


def encode_after(encode: Encode, context: str, text: str) -> list[int]:
    """The ids that `text` has after `context`, where it gets no start-of-text space."""
    before = encode(context) if context else []
    ids = encode(context + text)
    return ids[len(before) :] if ids[: len(before)] == before else encode(text)


def encode_long(encode: Encode, chunks: Iterable[str], context: str = "") -> Iterator[list[int]]:
    """The ids of all the chunks joined, a part at a time. No more is read than is asked for."""
    held = ""
    for chunk in chunks:
        for start in range(0, len(chunk), _PART):
            held += chunk[start : start + _PART]
            while len(held) > _PART + _CONTEXT:
                cut = _find_cut(encode, held)
                yield encode_after(encode, context, held[:cut])
                context = held[cut - _CONTEXT : cut]
                held = held[cut:]
    yield encode_after(encode, context, held)


def encode_whole(encode: Encode, text: str) -> list[int]:
    return list(itertools.chain.from_iterable(encode_long(encode, [text])))


def encode_more(encode: Encode, earlier: str, text: str) -> list[int] | None:
    """The ids that `text` adds to those of `earlier`. None if a token would span the two."""
    context = earlier[-_CONTEXT:]
    before = encode(context)
    ids = encode_whole(encode, context + text)
    return ids[len(before) :] if ids[: len(before)] == before else None


def _find_cut(encode: Encode, text: str) -> int:
    """A position that no token spans. The end of a word is preferred."""
    positions = range(_PART, _PART // 2, -1)
    word_ends = (i for i in positions if text[i].isspace() and not text[i - 1].isspace())
    for cut in itertools.chain(itertools.islice(word_ends, _TRIES), positions[:_TRIES]):
        before = encode(text[cut - _CONTEXT : cut])
        if encode(text[cut - _CONTEXT : cut + _CONTEXT])[: len(before)] == before:
            return cut
    return _PART
