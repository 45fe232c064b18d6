import json

import pytest
import torch

from gpt2rt import Tokenizer, reference
from tests.tasks.samples import jsonl, write


class Oracle:
    """The plain PyTorch model, one text at a time."""

    def __init__(self, folder):
        self.model, self.tokenizer = reference.GPT2.from_pretrained(folder), Tokenizer.from_pretrained(folder)
        self.encode = self.tokenizer.encode_ordinary

    @torch.no_grad()
    def table(self, context, continuation):
        """The log-probability of every token, in the place of each one of the continuation."""
        logits = self.model(torch.tensor([(context + continuation)[:-1]])).logits[0]
        return logits[len(context) - 1 :].log_softmax(-1)

    def logprob(self, context, continuation):
        context, continuation = (self.encode(x) if isinstance(x, str) else x for x in (context, continuation))
        return self.table(context, continuation)[range(len(continuation)), continuation].sum().item()


@pytest.fixture(scope="session")
def oracle(tiny_folder):
    return Oracle(tiny_folder)


@pytest.fixture
def run(cli, tiny_folder, tmp_path):
    """Evaluates a task on some rows, a text or a path. Returns the JSON result, and the saved predictions."""

    def run(task, data, *flags, model=tiny_folder):
        if isinstance(data, list | str):
            data = write(tmp_path, {"data.jsonl": jsonl(data)} if isinstance(data, list) else {"data.txt": data})
        saved = tmp_path / "out" / "predictions.jsonl"
        options = ("--data", data, "--model", model, "--device", "cpu", "--predictions", saved, "--json")
        status, out, err = cli("eval", task, *options, *flags)
        assert status == 0, err
        return json.loads(out), [json.loads(line) for line in saved.read_text().splitlines()]

    return run
