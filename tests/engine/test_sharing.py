"""One engine among coroutines, threads and processes."""

import asyncio
import gc
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import pytest

from gpt2rt import Engine, Tokenizer
from gpt2rt.engine.live import LiveEngine
from tests.engine.oracle import random_ids
from tests.engine.toy import ToyRunner, is_idle

SAMPLED = {"temperature": 1.0, "seed": 2, "ignore_eos": True}


@pytest.fixture(scope="module")
def engine(tiny_folder):
    return Engine.from_pretrained(tiny_folder, "cpu", "fp32")


@pytest.fixture
def toy(tiny_folder):
    return LiveEngine(ToyRunner(), Tokenizer.from_pretrained(tiny_folder))


def test_coroutines_get_what_generate_gives(engine):
    whole = engine.generate("the", 60, **SAMPLED)[0].text
    letters = [letter for letter in whole[20:] if letter.isascii()]
    options, reports = SAMPLED | {"stop": [whole[:2] + "never", letters[0], letters[-1]]}, []

    async def joined():
        return "".join([piece async for piece in engine.astream("the", 60, **options)])

    async def both():
        beams = engine.agenerate(["a", "b"], 5, num_beams=2, progress=lambda *report: reports.append(report))
        return await asyncio.gather(joined(), beams)

    (stopped,) = engine.generate("the", 60, **options)
    assert asyncio.run(both()) == [stopped.text, engine.generate(["a", "b"], 5, num_beams=2)]
    assert stopped.finish_reason == "stop" and reports[-1] == (2, 2)


@pytest.mark.parametrize("ending", ["cancel", "close", "drop"])
def test_a_coroutine_that_leaves_frees_its_slot(toy, ending):
    left = threading.Event()

    def stall(token_ids, logits):
        assert len(token_ids) < 5 or left.wait(60)
        return logits

    async def leave():
        options = {"logits_processor": stall, "logit_bias": {64: 100}}
        if ending == "cancel":
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(toy.agenerate("a", 100, **options), 0.05)
        else:
            stream = toy.astream("a", 100, **options)
            assert set(await anext(stream)) == {"a"}
            if ending == "close":
                await stream.aclose()

    asyncio.run(leave())
    left.set()
    assert not toy.scheduler.pending() and is_idle(toy) and toy.scheduler.runner.steps <= 5 + 1


def test_an_error_reaches_its_coroutine_and_no_other(toy):
    async def both():
        failing = toy.agenerate("a", logits_processor=lambda ids, logits: 1 / 0)
        return await asyncio.gather(failing, toy.agenerate("b"), return_exceptions=True)

    error, completions = asyncio.run(both())
    assert isinstance(error, ZeroDivisionError) and completions == toy.generate("b")


@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.parametrize("reads", [0, 1])
@pytest.mark.parametrize("method", ["stream", "stream_tokens"])
def test_a_stream_that_is_dropped_or_closed_frees_its_slot(toy, method, reads, closed):
    stream = getattr(toy, method)("a", 100)
    assert toy.scheduler.pending() and stream.gi_suspended  # closing one that has not started runs no clean-up
    for _ in range(reads):
        next(stream)
    if closed:
        stream.close()
    else:
        del stream
    before = toy.scheduler.runner.steps
    assert not toy.scheduler.pending() and not toy.scheduler._arrivals
    assert is_idle(toy) and toy.scheduler.runner.steps == before + 1


def test_results_are_freed_without_the_garbage_collector(toy):
    gc.disable()
    try:
        vectors = weakref.ref(toy.embed(["a", "b"]))
        assert vectors() is None
    finally:
        gc.enable()


def test_threads_with_any_options_get_what_they_would_alone(engine):
    kinds = [{}, SAMPLED, {"num_beams": 3, "n": 2}, SAMPLED | {"min_p": 0.1, "n": 3}, {"no_repeat_ngram_size": 1}]
    prompts = random_ids(*range(1, 100, 5))
    calls = [partial(engine.generate, prompt, 20, **kinds[i % len(kinds)]) for i, prompt in enumerate(prompts)]
    calls += [engine.reset_prefix_cache, lambda: engine.score([(prompts[3], prompts[9])])[0].ranks]
    with ThreadPoolExecutor(len(calls)) as threads:
        assert list(threads.map(lambda call: call(), calls)) == [call() for call in calls]


# Processes


def test_a_pickle_holds_the_source_and_works_in_another_process(tiny_folder, monkeypatch):
    monkeypatch.chdir(tiny_folder.parent)
    engine = Engine.from_pretrained(tiny_folder.name, "cpu", "int8", 1, cache_bytes=10**6, speculate=False)
    monkeypatch.undo()
    assert len(pickle.dumps(engine)) < 1000
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(repr, engine).result() == repr(engine)
        assert pool.submit(engine.generate, "the").result() == engine.generate("the")
    with pytest.raises(TypeError, match="came from from_pretrained"):
        pickle.dumps(Engine(ToyRunner()))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_datasets_map(engine):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"text": ["a", "the", "cat", "of"]})

    def continued(batch):
        return {"new": [completion.token_ids for completion in engine.generate(batch["text"], 4)]}

    assert list(rows.map(continued, batched=True, num_proc=2)["new"]) == continued(rows[:])["new"]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_while_another_thread_generates(engine):
    expected, done = engine.generate("the", 20), threading.Event()

    def work():
        while not done.is_set():
            engine.generate(["a", "b", "c"], 100, ignore_eos=True)

    with ThreadPoolExecutor(1) as threads:
        worker = threads.submit(work)
        try:
            for _ in range(3):
                engine.generate("of", 2)
                if not (child := os.fork()):
                    signal.signal(signal.SIGALRM, signal.SIG_DFL)
                    signal.alarm(60)
                    try:
                        os._exit(
                            [engine.generate("the", 20), asyncio.run(engine.agenerate("the", 20))] != [expected] * 2
                        )
                    finally:
                        os._exit(2)
                assert os.waitpid(child, 0)[1] == 0
        finally:
            done.set()
        worker.result()


EXIT = """
import asyncio, atexit, sys, threading

@atexit.register  # before the engine's own handler is registered, and so run after it
def report():
    print([thread.name for thread in threading.enumerate() if thread.daemon])

import gpt2rt

engine = gpt2rt.Engine.from_pretrained(sys.argv[1], "cpu")
stream, loop = engine.stream("a", 100), asyncio.new_event_loop()
task = loop.create_task(engine.agenerate("a", 100, n=100_000, ignore_eos=True))
loop.run_until_complete(asyncio.sleep(0.05))
"""


def test_exit_waits_for_the_step_in_progress_and_no_more(tiny_folder):
    done = subprocess.run([sys.executable, "-c", EXIT, tiny_folder], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (0, "[]\n"), done.stderr
