import gzip
import json
import subprocess
import sys

import pytest

from gpt2rt import Tokenizer

TEXT = "the cat [bold]naïve[/] 日本 🙂\n\nlast <|endoftext|>\n"


@pytest.fixture
def tokenize(cli, tiny_folder):
    return lambda *arguments: cli("tokenize", "--model", tiny_folder, *arguments)


@pytest.fixture
def tokenizer(tiny_folder):
    return Tokenizer.from_pretrained(tiny_folder)


@pytest.mark.parametrize("text", [TEXT, "", "x" * 5000])
def test_encode_count_and_decode(tokenize, tokenizer, text):
    ids = tokenizer.encode_ordinary(text)
    assert tokenize(text) == (0, " ".join(map(str, ids)) + "\n", "")
    assert json.loads(tokenize(text, "--json")[1]) == {"ids": ids, "n": len(ids)}
    assert tokenize(text, "--count")[1] == f"{len(ids)}\n"
    assert tokenize("--decode", str(ids))[1] == text
    assert json.loads(tokenize("--decode", "", *ids, "--json")[1]) == {"text": text}


def test_special_tokens_are_text_unless_allowed(tokenize, tokenizer):
    assert tokenize("<|endoftext|>", "--allow-special")[1] == f"{tokenizer.eot_token}\n"
    assert int(tokenize("<|endoftext|>", "--count")[1]) > 1


def test_files_in_blocks(tokenize, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr("gpt2rt.tokenizer.streams.BLOCK", 5)
    monkeypatch.setattr("gpt2rt.cli.tokenize._PRINTED", 3)
    ids, windows = tokenizer.encode_ordinary(TEXT), TEXT.replace("\n", "\r\n")
    (tmp_path / "a").write_bytes(gzip.compress(windows.encode("utf-16")))
    assert json.loads(tokenize("-f", tmp_path / "a", "--json")[1])["ids"] == ids
    (tmp_path / "ids").write_text(tokenize("-f", tmp_path / "a", "--keep-crlf")[1])
    assert tokenize("--decode", "-f", tmp_path / "ids")[1] == windows
    both = ("--count", "-f", tmp_path / "a", "-f", tmp_path / "a")
    assert json.loads(tokenize(*both, "--json")[1])["n"] == 2 * len(ids)
    assert tokenize(*both)[1].split()[-2:] == ["total", str(2 * len(ids))]


def test_a_pipeline_gives_the_text_back(tiny_folder):
    command = [sys.executable, "-m", "gpt2rt", "tokenize", "--model", tiny_folder]
    ids = subprocess.check_output(command, input=TEXT.encode())
    assert subprocess.check_output([*command, "--decode"], input=ids) == TEXT.encode()


def test_a_text_that_names_a_file_gets_a_warning(tokenize):
    status, _, err = tokenize(__file__)
    assert status == 0
    assert "--file reads the file" in err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["two", "words"], "put it in quotes"),
        (["text", "-f", "a"], "not both"),
        (["-f", "a", "-f", "b"], "only --count"),
        (["-f", "absent.txt"], "absent.txt: No such file"),
        (["caf\udce9"], "not valid UTF-8"),
        (["--decode", "--count", "1"], "--decode reads ids"),
        (["--decode", "1 2.5"], "'2.5' is not a token id"),
        (["--decode", "99999"], "token id 99999 is not in the vocabulary"),
    ],
)
def test_mistakes(tokenize, arguments, cause):
    status, out, err = tokenize(*arguments)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert cause in err
