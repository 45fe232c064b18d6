"""`encode_with_unstable`: which tokens at the end of a text could change if the text went on."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate

from gpt2rt import _bpe


def count_unstable(tokens: Sequence[bytes]) -> int:
    """How many at the end of `tokens`, which come from plain text, belong to its last piece or to space before it."""
    if not tokens:
        return 0
    left, start = len(_bpe.split(b"".join(tokens))[-1].encode()), len(tokens)
    while left > 0:
        start -= 1
        left -= len(tokens[start])
    while start > 0 and not (tokens[start - 1] + tokens[start]).strip(b" \n\t"):
        start -= 1
    return len(tokens) - start


def completions(core: _bpe.Tokenizer, ids: dict[bytes, int], plain: bytes, tail: bytes) -> list[list[int]]:
    """The ways in which `tail` could be encoded at the start of a longer text, each cut where it covers `tail`.

    `ids` has the ordinary tokens in sorted order, and `plain` is the treatment that matches no special token.
    """
    ordered = list(ids)

    def starting_with(prefix: bytes) -> Iterator[bytes]:
        for index in range(bisect_left(ordered, prefix), len(ordered)):
            if not ordered[index].startswith(prefix):
                return
            yield ordered[index]

    found: set[tuple[int, ...]] = {(ids[token],) for token in starting_with(tail)}
    for cut in range(max(1, len(tail) - max(map(len, ordered))), len(tail)):
        for token in starting_with(tail[cut:]):
            try:
                encoded = core.encode_to_list((tail[:cut] + token).decode(), plain, 1)
            except UnicodeDecodeError:  # the token ends inside a character
                encoded = core.merge(tail[:cut] + token)
            covered = list(accumulate(len(core.decode([id])) for id in encoded))
            found.add(tuple(encoded[: bisect_left(covered, len(tail)) + 1]))

    # Before anything that is not space, the last character of a run of space splits off.
    text = tail.decode()
    if len(text) > 1 and _is_space(text[-1]):
        found.add((*core.merge(text[:-1].encode()), *core.merge(text[-1].encode())))
    return sorted(map(list, found))


def _is_space(character: str) -> bool:
    return len(_bpe.split(f"\n{character}")) == 1
