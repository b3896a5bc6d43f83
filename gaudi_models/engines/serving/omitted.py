"""Finding the tokens that llama.cpp omits from its answer: those that end inside a character."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

TokenBytes = Mapping[int, bytes]

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_LONGEST_GAP = 32  # bytes; the ways to spell a gap grow fast with its length


def token_bytes_of(tokenizer: Any) -> TokenBytes:
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    vocabulary = tokenizer.get_vocab()
    if "<0x80>" in vocabulary:  # SentencePiece spells what it lacks with one token for each byte.
        return {
            token: bytes.fromhex(found[1])
            if (found := _BYTE_TOKEN.fullmatch(text))
            else text.replace("▁", " ").encode()
            for text, token in vocabulary.items()
        }
    byte_of = {sign: byte for byte, sign in bytes_to_unicode().items()}
    return {
        token: bytes(map(byte_of.__getitem__, text))
        for text, token in vocabulary.items()
        if set(text) <= byte_of.keys()
    }


def with_omitted(entries: Sequence[tuple[int, bytes]], generated: int, token_bytes: TokenBytes) -> list[list[int]]:
    """Returns each entry's token behind the omitted ones, up to the first entry for which those are not certain.

    An entry is a token, and the bytes of all tokens since the entry before it.
    """
    ids = {spelling: token for token, spelling in token_bytes.items()}
    ways = [_ways(token, text, token_bytes, ids) for token, text in entries]
    fewest = [min(map(len, each), default=1) for each in ways]
    # A longer spelling is possible only if the row has that many tokens to spare.
    spare, runs = generated - sum(fewest), []
    for each, least in zip(ways, fewest, strict=True):
        possible = [way for way in each if len(way) - least <= spare]
        if len(possible) != 1:
            break
        runs += possible
    return runs


def _ways(token: int, text: bytes, token_bytes: TokenBytes, ids: Mapping[bytes, int]) -> list[list[int]]:
    if text.isascii():
        return [[token]]
    own = token_bytes.get(token)
    if not own or not text.endswith(own) or len(text) - len(own) > _LONGEST_GAP:
        return []
    return [[*way, token] for way in _spellings(text.removesuffix(own), 0, ids)]


def _spellings(gap: bytes, start: int, ids: Mapping[bytes, int]) -> Iterator[list[int]]:
    if start == len(gap):
        yield []
    for end in range(start + 1, len(gap) + 1):
        # A token that ends a character would have had an entry of its own.
        if gap[start:end] in ids and gap[:end].decode(errors="replace").endswith("\N{REPLACEMENT CHARACTER}"):
            yield from ([ids[gap[start:end]], *rest] for rest in _spellings(gap, end, ids))
