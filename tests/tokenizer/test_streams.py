import io
from dataclasses import replace

import pytest

from gpt2rt import Tokenizer
from gpt2rt.tokenizer import streams
from gpt2rt.tokenizer.formats import AddedToken
from tests.tokenizer.texts import soup


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(streams, "BLOCK", 7)


def ids_by_blocks(tokenizer, text):
    blocks = list(streams.text_blocks(io.StringIO(text, newline=""), "text", tokenizer))
    return [id for block in blocks for id in tokenizer.encode(block, allowed_special="all")], len(blocks)


def test_blocks_change_no_id(learned):
    ids, blocks = ids_by_blocks(learned, soup(5000))
    assert ids == learned.encode(soup(5000), allowed_special="all")
    assert blocks > 100


@pytest.mark.parametrize("token", [AddedToken("New York", 3000, False), AddedToken("York", 3000, False, rstrip=True)])
def test_no_cut_divides_an_added_token(learned, token):
    definition = learned._definition()
    tokenizer, text = Tokenizer(replace(definition, added=[token])), "in New York " * 20
    assert ids_by_blocks(tokenizer, text)[0] == tokenizer.encode(text)


@pytest.mark.parametrize("form", [str, lambda ids: " ".join(map(str, ids)), lambda ids: ",\r\n".join(map(str, ids))])
def test_no_cut_divides_an_id(form):
    ids = list(range(0, 50_000, 321))
    assert [id for block in streams.id_blocks(io.StringIO(form(ids)), "ids") for id in block] == ids


def test_input_with_nowhere_to_cut_is_read_no_further_than_the_limit(learned, monkeypatch):
    monkeypatch.setattr(streams, "_LONGEST_BLOCK", 100)
    assert ids_by_blocks(learned, "7" * 100)[0] == learned.encode("7" * 100)
    file = io.StringIO("7" * 1000)
    with pytest.raises(ValueError, match="pipe has over 100 characters with no break"):
        list(streams.text_blocks(file, "pipe", learned))
    with pytest.raises(ValueError, match="pipe does not hold token ids"):
        list(streams.id_blocks(file, "pipe"))
    assert file.tell() < 250
