"""The engine as its users see it. It turns their calls into requests, and leaves the rest to the scheduler."""

import inspect
import os
import warnings
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Sequence
from contextlib import aclosing, closing
from dataclasses import fields
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from gpt2rt.config import GPT2Config
from gpt2rt.engine import params
from gpt2rt.engine.engine_loop import EngineLoop
from gpt2rt.engine.generation import Generation
from gpt2rt.engine.inputs import Encoder, Prompt, as_list, as_prompts
from gpt2rt.engine.params import GenerationOptions
from gpt2rt.engine.request import Request
from gpt2rt.engine.results import Completion, Score
from gpt2rt.engine.runners import devices
from gpt2rt.engine.runners.protocol import Runner, Speculate
from gpt2rt.engine.scheduler import Scheduler
from gpt2rt.engine.scoring import Embedding, Scoring
from gpt2rt.engine.sequence import TextStream
from gpt2rt.utils.options import checked
from gpt2rt.weights import hub
from gpt2rt.weights.checkpoint import read
from gpt2rt.weights.settings import Settings

if TYPE_CHECKING:
    from gpt2rt.tokenizer import Tokenizer

Progress = Callable[[int, int], object]  # called with the work done so far and the total
Method = TypeVar("Method", bound=Callable[..., Any])


def _takes_options(method: Method) -> Method:
    """Spells out a method's `**options` for `help` and `inspect`."""
    signature = inspect.signature(method)
    own = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
    options = [
        inspect.Parameter(entry.name, inspect.Parameter.KEYWORD_ONLY, default=entry.default, annotation=entry.type)
        for entry in fields(GenerationOptions)
        if entry.name not in signature.parameters
    ]
    method.__signature__ = signature.replace(parameters=own + options)  # type: ignore[attr-defined]
    return method


def _text_reader(generation: Generation) -> Callable[[], str]:
    """Each call gives the text of the one sequence that has become final since the last: none until it starts."""
    stream: TextStream | None = None

    def new_text() -> str:
        nonlocal stream
        if stream is None and (seq := generation.sequences()[0]):
            stream = TextStream(seq)
        return stream.read() if stream else ""

    return new_text


class Engine:
    """Generates and scores text, in batches of any size. Threads and coroutines that share one share its batch."""

    def __init__(self, runner: Runner, tokenizer: "Tokenizer | None" = None, *, cache_bytes: int | None = None) -> None:
        self.config: GPT2Config = runner.config
        self.tokenizer = tokenizer
        budget = devices.cache_budget(runner) if cache_bytes is None else checked(cache_bytes, "cache_bytes", int, 1)
        self.scheduler = Scheduler(runner, budget)
        self.loop = EngineLoop(self.scheduler)
        self.encoder = Encoder(runner.config, tokenizer)
        self.generation_config: dict[str, Any] = {}  # the checkpoint's; only its token ids are applied
        self._load: Callable[[], Self] | None = None

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        device: str = "auto",
        weights: str = "fp16",
        threads: int | None = None,
        *,
        backend: str = "auto",
        cache_bytes: int | None = None,
        speculate: Speculate = "auto",
        tokenizer: "Tokenizer | str | os.PathLike[str] | None" = None,
        revision: str | None = None,
        subfolder: str | None = None,
        adapter: str | os.PathLike[str] | None = None,
    ) -> Self:
        """Load a hub model or a folder. One without a tokenizer takes and gives token ids only.

        `weights` is fp32, fp16, bf16 (GPU) or int8 (CPU). `threads` is for a CPU. `cache_bytes` bounds the KV cache.
        `speculate` changes only the speed: "auto" drafts tokens where that pays, True always, and False never.
        `tokenizer` takes the place of the model's own. `adapter` names a LoRA adapter to merge into the model.
        """
        from gpt2rt.tokenizer.loading import for_model

        build = devices.choose_runner(device, weights, threads, backend, speculate)
        if cache_bytes is not None:
            checked(cache_bytes, "cache_bytes", int, 1)
        name = hub.qualified(name_or_folder, revision, subfolder)
        stored = read(name, adapter)
        chosen = for_model(name, adapter, tokenizer)
        engine = cls(build(stored.config, stored.tensors, stored.files), chosen, cache_bytes=cache_bytes)
        engine._apply_settings(stored.settings)
        keywords: dict[str, Any] = {"backend": backend, "cache_bytes": cache_bytes, "speculate": speculate}
        keywords |= {"tokenizer": None if tokenizer is None else chosen, "adapter": adapter and hub.absolute(adapter)}
        engine._load = partial(cls.from_pretrained, hub.absolute(name), str(device), weights, threads, **keywords)
        return engine

    def _apply_settings(self, settings: Settings) -> None:
        """Start and end texts where transformers does. The tokenizer decides only if the checkpoint does not."""
        config, tokenizer = self.config, self.tokenizer
        ends, starts = (settings.token_ids(config, name) for name in ("eos_token_id", "bos_token_id"))
        if settings.is_bare(config):  # GPT2Config's default stands for no choice in a smaller vocabulary
            ends = [id for id in ends if id < config.vocab_size]
        own = tokenizer.role_ids.get("eos") if tokenizer else None
        if own is not None and ends and own not in ends:
            warnings.warn(
                f"the checkpoint's eos_token_id is {ends if ends[1:] else ends[0]}, and its tokenizer's is {own}. "
                f"As in transformers, a text does not end at {own} unless that is among the stop tokens",
                stacklevel=3,
            )
        self.generation_config = settings.for_generation(config)
        self.encoder = Encoder(config, tokenizer, ends or (None if own is None else [own]), next(iter(starts), None))

    @property
    def description(self) -> str:
        """The path that runs. On a GPU it changes if a later probe steps down."""
        return self.scheduler.runner.description

    def __repr__(self) -> str:
        return f"<Engine: {self.config.n_layer} layers of width {self.config.n_embd} on {self.description}>"

    def __reduce__(self) -> tuple[Callable[[], Self], tuple[()]]:
        """A pickle holds the arguments of `from_pretrained`, and no weights."""
        if self._load is None:
            raise TypeError("only an Engine that came from from_pretrained can be pickled")
        return self._load, ()

    @_takes_options
    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        max_new_tokens: int | Sequence[int] = 32,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | Sequence[int] | None = None,
        stop: str | Iterable[str] = (),
        ignore_eos: bool = False,
        *,
        progress: Progress | None = None,
        **options: Any,
    ) -> list[Completion]:
        """Continue each prompt (a string or token ids) `n` times. The results are in the prompts' order.

        Temperature 0 is greedy. `seed` and `max_new_tokens` are one integer for all prompts or one for each.
        `<|endoftext|>` in a prompt is plain text unless `allow_special` is set. `progress` counts completions.
        """
        options.update(temperature=temperature, top_k=top_k, top_p=top_p, seed=seed, stop=stop, ignore_eos=ignore_eos)
        params.callback(progress, "progress")
        generation = self.plan(as_prompts(prompts), max_new_tokens, options, results_only=True)
        self._run(generation, progress)
        return generation.completions()

    @_takes_options
    async def agenerate(
        self,
        prompts: Prompt | Iterable[Prompt],
        max_new_tokens: int | Sequence[int] = 32,
        *,
        progress: Progress | None = None,
        **options: Any,
    ) -> list[Completion]:
        """`generate` for a coroutine. Cancelling it frees its slots."""
        params.callback(progress, "progress")
        generation = self.plan(as_prompts(prompts), max_new_tokens, options, results_only=True)
        async with aclosing(self.loop.aupdates(generation.request)) as updates:
            async for _ in updates:
                if progress:
                    progress(generation.finished, generation.total)
        return generation.completions()

    @_takes_options
    def stream(self, prompt: Prompt, max_new_tokens: int = 32, **options: Any) -> Generator[str, None, Completion]:
        """One completion's text, piece by piece. Takes the options of `generate`, and returns the `Completion`.

        It joins the batch at once, and so advances while other calls run. Closing or dropping it frees its slot.
        """
        generation = self._one(self.plan([prompt], max_new_tokens, options, streaming=True))
        new_text = _text_reader(generation)

        def pieces() -> Generator[str, None, Completion]:
            with closing(self._joined(generation.request)) as updates:
                yield ""  # taken below, since closing a generator that has not started runs no clean-up
                for _ in updates:
                    if piece := new_text():
                        yield piece
            return generation.completions()[0]

        next(started := pieces())
        return started

    @_takes_options
    def astream(self, prompt: Prompt, max_new_tokens: int = 32, **options: Any) -> AsyncGenerator[str, None]:
        """`stream` for `async for`. Cancelling or closing it frees its slot."""
        generation = self._one(self.plan([prompt], max_new_tokens, options, streaming=True))
        new_text = _text_reader(generation)

        async def pieces() -> AsyncGenerator[str, None]:
            async with aclosing(self.loop.aupdates(generation.request)) as updates:
                async for _ in updates:
                    if piece := new_text():
                        yield piece

        return pieces()

    def score(
        self,
        pairs: Iterable[tuple[Prompt, Prompt]],
        *,
        stride: int | None = None,
        allow_special: bool = False,
        progress: Progress | None = None,
        top_logprobs: int = 0,
    ) -> list[Score]:
        """The log-probability of each (context, continuation), given as strings or token ids.

        Past the model's context, a window of that size slides on by `stride` tokens (by default half of it), and
        scores the tokens that it has gained. `progress` counts the tokens scored.
        """
        params.callback(progress, "progress")
        scoring = self.plan_scoring(pairs, stride, allow_special, top_logprobs)
        self._run(scoring, progress)
        return scoring.scores()

    def embed(
        self,
        texts: Prompt | Iterable[Prompt],
        *,
        pooling: Literal["mean", "last"] = "mean",
        allow_special: bool = False,
        progress: Progress | None = None,
    ) -> NDArray[np.float32]:
        """(texts, n_embd): the mean of each text's final hidden states, or its last token's."""
        pooling = checked(pooling, "pooling", Literal["mean", "last"])
        allow_special = checked(allow_special, "allow_special", bool)
        params.callback(progress, "progress")
        ids = [self.encoder.prompt(text, f"text {i}", allow_special) for i, text in enumerate(as_prompts(texts))]
        embedding = Embedding(self.scheduler.runner, ids, pooling)
        self._check_fits(embedding.request)
        self._run(embedding, progress)
        return embedding.vectors

    def reset_prefix_cache(self) -> None:
        """Forget the tokens that earlier calls left, so that the next one computes its whole prompt."""
        self.scheduler.forget()

    def plan(
        self,
        prompts: list[Any],
        max_new_tokens: Any,
        options: dict[str, Any],
        *,
        streaming: bool = False,
        results_only: bool = False,
    ) -> Generation:
        """A checked call that has not started, for those who follow its request on `self.loop`."""
        given = GenerationOptions.from_keywords(options)
        generation = Generation(
            self.encoder, prompts, max_new_tokens, given, streaming=streaming, results_only=results_only
        )
        self._check_fits(generation.request)
        return generation

    def plan_scoring(self, pairs: Any, stride: int | None, allow_special: bool, top_logprobs: int) -> Scoring:
        window = self.config.n_positions
        stride = max(window // 2, 1) if stride is None else checked(stride, "stride", int, 1)
        if stride > window:
            raise ValueError(f"stride is {stride}, which would skip tokens: the model's context is {window}")
        allow_special = checked(allow_special, "allow_special", bool)
        top_logprobs = checked(top_logprobs, "top_logprobs", int, 0, params.MAX_TOP_LOGPROBS)
        texts = [self.encoder.pair(pair, f"pair {i}", allow_special) for i, pair in enumerate(as_list(pairs, "pairs"))]
        scoring = Scoring(self.scheduler.runner, texts, stride, top_logprobs)
        self._check_fits(scoring.request)
        return scoring

    def _check_fits(self, request: Request) -> None:
        if request.count and request.width > (most := self.scheduler.kv.capacity(request.length)):
            raise ValueError(f"num_beams is {request.width}, and a batch holds {most} sequences of this length")

    def _one(self, generation: Generation) -> Generation:
        if self.tokenizer is None:
            raise ValueError("this model came with no tokenizer, so it has no text to stream")
        if generation.total != 1:
            raise ValueError(f"a stream gives one completion, so n must be 1, not {generation.total}")
        return generation

    def _joined(self, request: Request) -> Generator[None, None, None]:
        """The updates of a request that is in the batch from now on, until they are closed or dropped."""
        next(updates := self.loop.updates(request))
        return updates

    def _run(self, call: Generation | Scoring | Embedding, progress: Progress | None) -> None:
        with closing(self._joined(call.request)) as updates:
            for _ in updates:
                if progress and call.total:
                    progress(call.finished, call.total)
