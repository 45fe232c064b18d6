"""Order, shared prefixes, the cache budget and interleaved calls, on a toy runner."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt2rt import Engine
from gpt2rt.engine.live import LiveEngine
from tests.checkpoints import TINY
from tests.engine.oracle import random_ids
from tests.engine.toy import ToyRunner, continuation, hashed, logprob

PHRASES = random_ids(1, 3, 9, 14)
texts = st.lists(st.sampled_from(PHRASES), min_size=1, max_size=5).map(lambda parts: [t for p in parts for t in p])
toys = st.builds(ToyRunner, max_rows=st.integers(1, 6), max_steps=st.integers(1, 9), max_prefill=st.integers(1, 90))


@settings(max_examples=150)
@given(toys, st.lists(st.tuples(texts, st.integers(0, 12)), max_size=14), st.integers(1, 3), st.integers(90, 900))
def test_any_prompts_come_back_in_order_inside_the_budget(runner, requests, n, budget):
    prompts, limits = [prompt for prompt, _ in requests], [limit for _, limit in requests]
    completions = Engine(runner, cache_bytes=budget).generate(prompts, limits, n=n)
    assert [c.token_ids for c in completions] == [continuation(*request) for request in requests for _ in range(n)]
    assert runner.largest_cache <= budget


@settings(max_examples=150)
@given(toys, st.lists(st.tuples(texts, texts), max_size=12), st.integers(1, 40), st.integers(1, 40))
def test_each_token_is_scored_once_in_the_first_window_that_reaches_it(runner, pairs, window, stride):
    runner.config, stride = replace(TINY, n_positions=window), min(stride, window)
    for (context, rest), score in zip(pairs, Engine(runner).score(pairs, stride=stride), strict=True):
        text, end, expected = context + rest, max(window + 1, len(context) + stride), []
        for i in range(len(context), len(text)):
            end += stride * (i == end)
            expected.append(logprob(text[max(min(end, len(text)) - 1 - window, 0) : i], text[i]))
        assert (score.token_ids, score.logprobs, score.logprob) == (rest, expected, sum(expected))
    assert runner.scored == sum(len(rest) for _, rest in pairs)  # the head runs nowhere else


@pytest.mark.parametrize("rows", [1, 3, 64])
class TestASharedPrefixIsComputedOnce:
    def test_samples_of_a_prompt(self, rows):
        runner = ToyRunner(max_rows=rows)
        Engine(runner).generate(random_ids(50), 4, n=20)
        assert runner.prefilled == 49  # a prompt's last token belongs to the first step

    def test_a_preamble_wherever_its_prompts_stand(self, rows):
        runner, preambles = ToyRunner(max_rows=rows), random_ids(60, 40)
        prompts = [preambles[i % 2] + [i] * 6 for i in range(30)]
        completions = Engine(runner).generate(prompts, 3)
        assert [c.token_ids for c in completions] == [continuation(prompt, 3) for prompt in prompts]
        assert runner.prefilled == 60 + 40 + 30 * 5

    def test_the_choices_of_questions_after_a_preamble(self, rows):
        runner, (preamble,) = ToyRunner(max_rows=rows), random_ids(60)
        pairs = [(preamble + [question] * 13, [choice] * 2) for choice in range(4) for question in range(5)]
        scores = Engine(runner).score(pairs)
        assert [score.greedy_ids[0] for score in scores] == [hashed(context) for context, _ in pairs]
        assert runner.prefilled == 60 + 5 * 12 + 20 * 2


def test_short_requests_do_not_wait_for_a_long_one():
    runner = ToyRunner(max_rows=2)
    Engine(runner).generate([[99 - i] for i in range(11)], [100] + [10] * 10)
    assert runner.steps == 100  # in batches of two it would be 150


def test_a_sequence_past_the_budget_is_refused_before_any_work():
    runner = ToyRunner()
    with pytest.raises(ValueError, match="needs 59 bytes of KV cache, and cache_bytes is 58"):
        Engine(runner, cache_bytes=58).generate([[1], [2] * 50], 10)
    with pytest.raises(ValueError, match="cache_bytes is 58"):
        Engine(runner, cache_bytes=58).score([([1], [2]), ([2] * 50, [3] * 10)])
    assert not runner.steps and not runner.prefilled


@given(toys, st.lists(texts, min_size=3, max_size=3), st.lists(st.integers(0, 3), max_size=30), st.integers(90, 400))
def test_paused_streams_block_nobody_and_lose_nothing(runner, prompts, turns, budget):
    engine = LiveEngine(runner, cache_bytes=budget)
    streams, seen = [engine.stream_tokens([prompt], 20) for prompt in prompts], [[], [], []]
    for turn in turns:
        if turn == 3:
            assert [c.token_ids for c in engine.generate(prompts, 3)] == [continuation(p, 3) for p in prompts]
        else:
            seen[turn] += next(streams[turn], [])
    for prompt, stream, tokens in zip(prompts, streams, seen, strict=True):
        assert tokens + [token for (token,) in stream] == continuation(prompt, 20)
    assert runner.largest_cache <= budget


def test_token_streams_go_step_by_step():
    steps = list(LiveEngine(ToyRunner(max_rows=2)).stream_tokens([[1], [2], [3]], [2, 0, 3]))
    assert list(zip(*steps, strict=True)) == [(*continuation([1], 2), None), (None,) * 3, (*continuation([3], 3),)]


def test_a_stream_works_only_as_it_is_read():
    runner = ToyRunner()
    stream = LiveEngine(runner).stream_tokens([[1]], 100)
    next(stream)
    stream.close()
    assert runner.steps == 1


def test_progress_rises_to_the_total():
    engine, generated, scored = Engine(ToyRunner()), [], []
    engine.generate(random_ids(*[3] * 9), 5, n=2, progress=lambda *report: generated.append(report))
    engine.score([([1], [2] * 300), ([3], [4])], progress=lambda *report: scored.append(report))
    for reports, total in ((generated, 18), (scored, 301)):
        assert len(reports) > 1 and reports == sorted(reports) and reports[-1] == (total, total)
