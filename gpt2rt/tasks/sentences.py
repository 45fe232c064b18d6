"""Splitting English or French prose into sentences, by its punctuation."""

import re

_TITLES = ("Mr", "Mrs", "Ms", "Dr", "St", "Prof", "Gen", "Gov", "Sen", "Rep", "Lt", "Col", "Sgt", "Jr", "Mme", "vs")
_NO_ABBREVIATION = r"(?<!(?<![\w'])[^\W\d]\.)" + "".join(rf"(?<!\b{title}\.)" for title in _TITLES)
_BREAK = re.compile(rf"""\n|(?<=[.!?]){_NO_ABBREVIATION} (?!»|'')|(?<=[.!?]["'”)]) |(?<=[.!?] ») """, re.IGNORECASE)


def sentences(text: str) -> list[str]:
    """A line break always ends one. The point after an initial or a title does not."""
    return [sentence.strip() for sentence in _BREAK.split(text) if sentence.strip()]
