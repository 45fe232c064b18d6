"""Templates: anchor words, `{fields}` of an example, and prompt slots, `[P]` or `[P*3]`, that hold learned vectors.

The answer follows the template's end. GPT-1's start, delimiter and extract tokens are slots too.
"""

import re
from itertools import pairwise
from typing import NamedTuple

MAX_SLOTS = 4096

_MARKS = re.compile(r"\{\{|\}\}|\[\[|\\[nt\\]|\{([^{}]+)\}|\[P(?:\s*\*([^\[\]]*))?\]|\[MASK\]")
_ESCAPES = {"{{": "{", "}}": "}", "[[": "[", r"\n": "\n", r"\t": "\t", "\\\\": "\\"}


class Field(NamedTuple):
    name: str
    spaced: bool  # whether a space comes first, which belongs to the field's first token


class Slot(NamedTuple):
    number: int  # from 0, in the order of the template


Piece = str | Field | Slot


def parse(template: str) -> list[Piece]:
    """A space belongs to the word after it, so there is none before a slot or the answer."""
    pieces: list[Piece] = []
    words, end, slots = "", 0, 0
    for mark in _MARKS.finditer(template):
        words, end = words + template[end : mark.start()], mark.end()
        if mark[0] in _ESCAPES:
            words += _ESCAPES[mark[0]]
        elif mark[0] == "[MASK]":
            if template[end:].strip():
                raise ValueError(f"GPT-2 reads from the left, so [MASK] can only end the template: {template!r}")
        elif mark[1]:
            pieces += [words.rstrip(" "), Field(mark[1], words.endswith(" "))]
            words = ""
        else:
            count = "1" if mark[2] is None else mark[2].strip()
            if not (count.isdecimal() and 0 < float(count) <= MAX_SLOTS - slots):
                raise ValueError(f"{mark[0][:20]} must count 1 slot or more, and a template may have {MAX_SLOTS:,}")
            pieces += [words.rstrip(" "), *map(Slot, range(slots, slots + int(count)))]
            words, slots = "", slots + int(count)
    return [piece for piece in (*pieces, (words + template[end:]).rstrip(" ")) if piece != ""]


def fields(template: str) -> list[str]:
    return list(dict.fromkeys(piece.name for piece in parse(template) if isinstance(piece, Field)))


def count_slots(template: str) -> int:
    return sum(isinstance(piece, Slot) for piece in parse(template))


def without_slots(template: str) -> str:
    """The manual prompt that is left. A space takes the place of slots that alone kept two fields apart."""
    manual, previous = "", None
    for before, piece in pairwise(["", *parse(template)]):
        if isinstance(piece, Field):
            spaced = piece.spaced or (isinstance(before, Slot) and isinstance(previous, Field))
            manual += " " * spaced + f"{{{piece.name}}}"
        elif isinstance(piece, str):
            manual += re.sub(r"[{}\[\\]", r"\g<0>\g<0>", piece)
        previous = previous if isinstance(piece, Slot) else piece
    return manual.lstrip(" ")
