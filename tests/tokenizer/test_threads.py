import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gpt2rt import Tokenizer
from gpt2rt.tokenizer.formats import Definition
from tests.tokenizer.texts import english, soup


@pytest.mark.parametrize(
    "text",
    [soup(250_000, seed=3), "we'll " * 100_000, " \n" * 150_000 + "a", "日" * 100_000 + "1"],
    ids=["soup", "contractions", "space", "one word"],
)
@pytest.mark.parametrize("allowed", [(), "all"])
def test_sharing_a_text_changes_no_id(learned, text, allowed):
    options = {"allowed_special": allowed, "disallowed_special": ()}
    alone = learned.encode_to_numpy(text, num_threads=1, **options)
    assert np.array_equal(learned.encode_to_numpy(text, num_threads=3, **options), alone)


def test_sharing_a_batch_changes_no_id(learned):
    texts = ["", english(), *english().split("\n"), "", soup(100_000), ""]
    rows = [[*learned.encode_ordinary(text, num_threads=1), learned.eot_token] for text in texts]
    ids, lengths = learned.encode_documents(texts, append_eot=True, num_threads=4)
    assert lengths.tolist() == list(map(len, rows))
    assert ids.tolist() == [id for row in rows for id in row]
    assert learned.encode_ordinary_batch(texts, num_threads=1000) == [row[:-1] for row in rows]


def test_an_error_on_one_thread_is_raised_and_spoils_nothing():
    tokenizer = Tokenizer(Definition({"a": 0, "Ġ": 1, "aa": 2, "Ġaa": 3}, ["a a", "Ġ aa"], []))
    for threads in (1, 3):
        with pytest.raises(ValueError, match="the byte 0x62, for which this vocabulary has no token"):
            tokenizer.encode(" aaa" * 200_000 + " aaaaa b", num_threads=threads)
        assert tokenizer.encode(" aaaaa aaa") == [3, 2, 0, 3, 0]


def test_callers_share_one_tokenizer(learned):
    texts = [soup(3000, seed) for seed in range(24)]
    expected = list(map(learned.encode_ordinary, texts))
    shared = Tokenizer(learned._definition())
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(shared.encode_ordinary, texts * 4)) == expected * 4


def test_a_long_call_releases_the_gil(learned):
    """Python is told never to take the GIL from this thread, so the other runs only if a call gives it up."""
    ready, ran, interval = threading.Event(), [], sys.getswitchinterval()
    other = threading.Thread(target=lambda: ran.append(ready.wait()))
    other.start()
    sys.setswitchinterval(1000)
    try:
        ready.set()
        assert any(learned.encode_ordinary(english(), num_threads=1) and ran for _ in range(1000))
    finally:
        sys.setswitchinterval(interval)
        other.join()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_during_a_call_can_encode(learned):
    text, stop = english(), threading.Event()
    expected = learned.encode_ordinary(text)

    def keep_busy():
        while not stop.is_set():
            learned.encode_to_numpy(text, num_threads=2)

    busy = threading.Thread(target=keep_busy)
    busy.start()
    try:
        for _ in range(3):
            if (child := os.fork()) == 0:
                status = 1
                try:
                    signal.alarm(300)  # a deadlock fails the test, and does not hang it
                    status = int(learned.encode_ordinary(text, num_threads=2) != expected)
                finally:
                    os._exit(status)
            assert os.waitpid(child, 0)[1] == 0
    finally:
        stop.set()
        busy.join()
