from pydoc_data.topics import topics

import pytest

from gpt2rt.data.options import PrepareOptions
from gpt2rt.data.prepare import prepare


@pytest.fixture(autouse=True)
def _one_thread(one_thread):
    """For every test of this folder."""


@pytest.fixture(scope="session")
def data(tmp_path_factory, tiny_folder):
    """Real text in the tiny vocabulary: the start of Python's language reference, a paragraph to a document."""
    folder = tmp_path_factory.mktemp("data")
    (folder / "corpus.txt").write_text("".join(topics.values())[:60_000], encoding="utf-8")
    prepare([folder / "corpus.txt"], PrepareOptions(out=folder / "shards", tokenizer=tiny_folder, separator=r"\n\n"))
    return folder / "shards"


@pytest.fixture(scope="session")
def subject(data, tiny_folder):
    """The options that go on from the tiny model, which has dropout."""
    return {"data": data, "model": tiny_folder}
