"""Labelling new rows with what `gpt2rt finetune` or `gpt2rt ptune` saved."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from gpt2rt import tasks
from gpt2rt.model import GPT2
from gpt2rt.records import Record
from gpt2rt.tasks.task import Example
from gpt2rt.tokenizer import Tokenizer
from gpt2rt.train.parallel import pick_device
from gpt2rt.train.run import MODEL, TUNED
from gpt2rt.tune import splits, store
from gpt2rt.tune.answers import Prediction, answer
from gpt2rt.tune.encoding import Encoder, truncation_notice
from gpt2rt.tune.network import Network, Vectors

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_ONE_TEXT = {"cola": "sentence", "sst2": "sentence", "lama": "sub_label"}


class Predictor:
    """Made by `from_pretrained`. Threads may share one."""

    def __init__(
        self, description: store.Description, networks: Mapping[str, Network], tokenizer: Tokenizer, dtype: torch.dtype
    ) -> None:
        columns = description.columns
        self._task = columns.task() if columns else tasks.find_supervised(description.task)
        self._networks, self._tokenizer, self._dtype = networks, tokenizer, dtype
        self._layout = description.layout
        self._encode = Encoder(self._task, description.layout, tokenizer)
        lone = columns and len(columns.texts) == 1 and not columns.choices
        self._text_column = columns.texts[0] if columns and lone else _ONE_TEXT.get(description.task)

    @classmethod
    def from_pretrained(
        cls,
        folder: str | os.PathLike[str],
        device: str = "auto",
        weights: str = "fp32",
        *,
        model: str | os.PathLike[str] | None = None,
    ) -> Self:
        """`weights` is the precision of the products. `model` says where a frozen model is, if it has moved."""
        if weights not in _DTYPES:
            raise ValueError(f"weights must be one of {', '.join(_DTYPES)} for a tuned model, not {weights!r}")
        folder, place = Path(folder).expanduser(), pick_device(device)
        description, tensors = store.load(folder)
        source = model or description.model or folder / MODEL
        gpt, tokenizer = GPT2.from_pretrained(source).requires_grad_(False), Tokenizer.from_pretrained(source)
        if store.fingerprint(gpt, tokenizer) != description.fingerprint:
            raise ValueError(f"{source} is not the model that {folder / TUNED} was learned with")
        networks = _networks(gpt, description, tensors, folder / TUNED)
        return cls(
            description, {name: net.to(place).eval() for name, net in networks.items()}, tokenizer, _DTYPES[weights]
        )

    def predict(self, rows: Iterable[Mapping[str, Any] | str] | os.PathLike[str]) -> list[Prediction]:
        """Label the rows of a file, or dicts with its columns. Where a task has one text, a row may be that string."""
        if isinstance(rows, os.PathLike):
            return self._predict(self._read(Path(rows)))
        rows = [rows] if isinstance(rows, str | Mapping) else rows
        records = [Record(self._fields(row), Path("rows"), "row", number) for number, row in enumerate(rows, start=1)]
        return self._predict(list(self._task.read(records)))

    def _read(self, path: Path) -> list[Example]:
        return splits.read(self._task, path, "test")

    def _scored(self, example: Example) -> bool:
        """Whether it counts in the metrics, as it did in tuning."""
        return example.solved and splits.answerable(example, self._tokenizer)

    def _fields(self, row: Mapping[str, Any] | str) -> dict[str, Any]:
        if isinstance(row, str) and self._text_column:
            return {self._text_column: row}
        if not isinstance(row, Mapping):
            raise TypeError(f"a row of {self._task.name} must be a dict of its columns, not a {type(row).__name__}")
        return {str(name): list(value) if isinstance(value, tuple) else value for name, value in row.items()}

    def _predict(
        self, examples: Sequence[Example], advance: Callable[[float], None] = lambda _: None
    ) -> list[Prediction]:
        items = list(map(self._encode, examples))
        if cut := [item for item in items if item.truncated]:
            warnings.warn(truncation_notice(cut, self._layout.max_length), stacklevel=3)
        places: dict[str, list[int]] = {}
        for place, example in enumerate(examples):
            places.setdefault(self._network_for(example), []).append(place)
        predictions: dict[int, Prediction] = {}
        for name, some in places.items():
            answers, _ = answer(self._networks[name], [items[i] for i in some], self._tokenizer, self._dtype, advance)
            predictions |= zip(some, answers, strict=True)
        return [predictions[place] for place in range(len(items))]

    def _network_for(self, example: Example) -> str:
        names = list(self._networks)
        if example.subset in names:
            return example.subset
        if len(names) == 1 and not (names[0] and example.subset):
            return names[0]
        raise example.record.error(f"'predicate_id' must be one of {', '.join(names)}, not {example.subset!r}")


def _networks(
    gpt: GPT2, description: store.Description, tensors: Mapping[str, Tensor], path: Path
) -> dict[str, Network]:
    layout, networks = description.layout, {}
    head = {name: tensor for name, tensor in tensors.items() if not name.startswith(store.PROMPT)}
    for name in sorted(tensors.keys() - head.keys()):
        with torch.random.fork_rng([]):
            network = Network(gpt, layout, Vectors(torch.empty(layout.slots, gpt.config.n_embd)))
        wanted = {key: tensor.shape for key, tensor in network.state_dict().items() if not key.startswith("gpt.")}
        own = head | {"slots.values": tensors[name]}
        if {key: tensor.shape for key, tensor in own.items()} != wanted:
            raise ValueError(f"{path} is damaged: its tensors do not fit its description")
        network.load_state_dict(own, strict=False)
        networks[name.removeprefix(store.PROMPT)] = network
    if not networks:
        raise ValueError(f"{path} is damaged: it holds no prompt")
    return networks
