"""Texts that try the splitting rule, for the tokenizer's tests."""

import random
import sys
from functools import cache
from pydoc_data.topics import topics

from hypothesis import strategies

# Each class in each width of UTF-8, the contractions and their near misses, and what Python alone takes for space.
FRAGMENTS = [
    *"abdelmrstvLS019'!.-_ \n\t\r\x00\x0b\x1c\x1f\x7f\x85\xa0\xad",
    *"éßЖ²٣½\u0301\u1680\u180e\u2003\u200b\u2028\u3000\ufeff日本あ한Ⅷ１—’𝐀𝟘𠀀🙂\U0010ffff",
    *("'s", "'t", "'d", "'m", "'ll", "'ve", "'re", "'LL", "'l", "''", "  ", "\n\n", "\r\n", " the", "ing", "2024"),
    *("<|endoftext|>", "<|endof", "x" * 17, " " * 30, "=" * 61, "日本語" * 7),
]

awkward = strategies.lists(strategies.sampled_from(FRAGMENTS), max_size=120).map("".join)
with_surrogates = strategies.text(
    strategies.characters(exclude_categories=()) | strategies.sampled_from("\ud83d\ude42 a")
)
any_text = awkward | strategies.text()


def soup(fragments, seed=0):
    return "".join(random.Random(seed).choices(FRAGMENTS, k=fragments))


@cache
def english():
    return "\n\n".join(topics.values())


@cache
def every_character():
    return [chr(point) for point in range(sys.maxunicode + 1) if not 0xD800 <= point <= 0xDFFF]
