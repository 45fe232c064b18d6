"""From a caller's prompts, contexts and continuations to checked token ids."""

from array import array
from collections.abc import Iterable, Mapping, Sequence, Set
from contextlib import suppress
from numbers import Number
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from gpt2rt.config import GPT2Config

if TYPE_CHECKING:
    from gpt2rt.tokenizer import Tokenizer

Prompt: TypeAlias = str | Sequence[int]
Ids: TypeAlias = "array[int]"  # of type "I": a ninth of a list's memory, and it sorts and slices like one

# A prompt that is longer than both of these allow is refused without being tokenized.
_ALWAYS_COUNTED = 2**20  # characters
_LONGEST_TOKEN = 256  # characters; twice GPT-2's


def common_prefix(a: Ids, b: Ids) -> int:
    length = min(len(a), len(b))
    if not length or a[0] != b[0]:
        return 0
    differs = np.frombuffer(a, np.uint32, length) != np.frombuffer(b, np.uint32, length)
    first = int(differs.argmax())
    return first if differs[first] else length


def as_list(values: Any, name: str) -> list[Any]:
    """An ordered collection as a list. Arrays and tensors give Python numbers."""
    if hasattr(values, "tolist"):
        values = values.tolist()
    if isinstance(values, list):
        return values
    if not isinstance(values, Iterable) or isinstance(values, str | bytes | bytearray | Mapping | Set):
        raise TypeError(f"{name} must be a list, not {type(values).__name__}")
    return list(values)


def as_prompts(prompts: Any) -> list[Any]:
    """A bare string is one prompt, and so is a flat list of ids."""
    if isinstance(prompts, str):
        return [prompts]
    prompts = as_list(prompts, "prompts")
    return [prompts] if prompts and isinstance(prompts[0], Number) else prompts


class Encoder:
    def __init__(self, config: GPT2Config, tokenizer: "Tokenizer | None") -> None:
        self.config, self.tokenizer = config, tokenizer
        # A model with its own small vocabulary often keeps GPT-2's 50256 in its configuration.
        end_of_text = None
        with suppress(KeyError):
            end_of_text = tokenizer.eot_token if tokenizer else None
        self.eos = self._first_known(config.eos_token_id, end_of_text)
        self.bos = self._first_known(config.bos_token_id, self.eos)

    def ids(self, value: Any, name: str, allow_special: bool = False) -> Ids:
        if isinstance(value, str):
            if self.tokenizer is None:
                raise ValueError(f"{name} is text, but this model came with no tokenizer: pass token ids")
            encoder = self.tokenizer
            value = encoder.encode(value, allowed_special="all") if allow_special else encoder.encode_ordinary(value)
        elif not isinstance(value, list):
            try:
                value = as_list(value, name)
            except TypeError:
                raise TypeError(f"{name} must be a string or a list of token ids, not {type(value).__name__}") from None
        size = self.config.vocab_size
        try:
            ids = array("I", value)
            if not ids or max(value) < size:
                return ids
        except TypeError as error:
            raise TypeError(f"{name} must hold integer token ids: {error}") from None
        except OverflowError:
            pass
        stray = next(token for token in value if not 0 <= token < size)
        raise ValueError(f"{name} has token id {stray}, which is outside the model's vocabulary of {size}")

    def prompt(self, value: Any, name: str, allow_special: bool) -> Ids:
        context = self.config.n_positions
        if isinstance(value, str) and len(value) > max(_ALWAYS_COUNTED, _LONGEST_TOKEN * context):
            raise ValueError(f"{name} has {len(value):,} characters, and the model's context is {context} tokens")
        ids = self.ids(value, name, allow_special) or self._start(name)
        if len(ids) > context:
            raise ValueError(f"{name} has {len(ids)} tokens, and the model's context is {context}")
        return ids

    def pair(self, value: Any, name: str, allow_special: bool) -> tuple[Ids, int]:
        """The ids of a context and its continuation, joined, and how many of them are the context's."""
        if isinstance(value, str) or not isinstance(value, Sequence) or len(value) != 2:
            raise TypeError(f"{name} must be a pair (context, continuation): score takes a list of such pairs")
        context, continuation = value
        if isinstance(context, str) and isinstance(continuation, str) and continuation:
            ids = self.ids(context + continuation, name, allow_special)  # whole, as the model saw text in training
            split = self._count_inside(ids, self.ids(context.rstrip(" "), name, allow_special))
        else:
            ids = self.ids(context, f"the context of {name}", allow_special)
            split = len(ids)
            ids += self.ids(continuation, f"the continuation of {name}", allow_special)
        return (ids, split) if split or not ids else (self._start(f"the context of {name}") + ids, 1)

    def _count_inside(self, ids: Ids, opening: Ids) -> int:
        """How many tokens of a text lie wholly in its opening, which on its own may be cut into other tokens."""
        assert self.tokenizer is not None
        count = common_prefix(ids, opening)
        room = len(self.tokenizer.decode_bytes(opening[count:].tolist()))
        while count < len(ids) and (room := room - len(self.tokenizer.decode_bytes([ids[count]]))) >= 0:
            count += 1
        return count

    def _start(self, name: str) -> Ids:
        if self.bos is None:
            raise ValueError(f"{name} is empty, and the model has no end-of-text token to start from")
        return array("I", [self.bos])

    def _first_known(self, *tokens: int | None) -> int | None:
        return next((token for token in tokens if token is not None and 0 <= token < self.config.vocab_size), None)
