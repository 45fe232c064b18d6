import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from gpt2rt import GPT2, Predictor, Tokenizer, reference
from tests.checkpoints import TINY, make_checkpoint
from tests.tolerance import assert_close

PROMPT = torch.linspace(-1, 1, 128).reshape(2, 64).sin()
HEAD = {"head.weight": torch.linspace(0, 90, 128).reshape(2, 64).cos() / 8, "head.bias": torch.tensor([0.5, 0.0])}


def write_version_1(folder, model, readout="words", tensors=None, version="1", **changes):
    """Spelled out, so that it fails if a later release can no longer open what this one stored."""
    description = {
        "task": "custom",
        "columns": {"texts": ["body"], "label": "y", "choices": [], "regression": False, "labels": ["no", "yes"]}
        | {"first_choice": 0},
        "layout": {"templates": ["[P]{body} is[P]"], "readout": readout, "target": "label", "labels": ["no", "yes"]}
        | {"verbalizers": ["of", "the"] if readout == "words" else [], "max_length": 99, "center": 0.0, "spread": 1.0},
        "model": str(model),
        "fingerprint": "6bc00e00328b5718",
    }
    metadata = {"version": version, "description": json.dumps(description | changes)}
    save_file({"prompt/": PROMPT} if tensors is None else tensors, folder / "tuned.safetensors", metadata)
    return folder


@pytest.mark.parametrize("readout", ["words", "head"])
def test_version_1_opens(tiny_folder, tmp_path, readout):
    write_version_1(tmp_path, tiny_folder, readout, {"prompt/": PROMPT} | (HEAD if readout == "head" else {}))
    [prediction] = Predictor.from_pretrained(tmp_path, "cpu").predict("the cat")

    oracle, encode = reference.GPT2.from_pretrained(tiny_folder), Tokenizer.from_pretrained(tiny_folder).encode
    out = oracle(inputs_embeds=torch.cat([PROMPT[:1], oracle.wte.weight[encode("the cat is")], PROMPT[1:]])[None])
    state = (out.last_hidden_state[0, -1] - oracle.ln_f.bias) / oracle.ln_f.weight
    scores = (
        HEAD["head.weight"] @ state + HEAD["head.bias"] if readout == "head" else out.logits[0, -1, encode(" of the")]
    )
    assert list(prediction.probabilities) == ["no", "yes"] and prediction.label == ["no", "yes"][scores.argmax()]
    assert_close(list(prediction.probabilities.values()), scores.softmax(0))
    [narrow] = Predictor.from_pretrained(tmp_path, "cpu", "fp16").predict("the cat")
    assert narrow != prediction
    assert_close(list(narrow.probabilities.values()), scores.softmax(0), "float16")


def test_a_prompt_needs_its_own_model(tiny_folder, tmp_path):
    write_version_1(tmp_path, tmp_path / "gone")
    with pytest.raises(FileNotFoundError, match="gone"):
        Predictor.from_pretrained(tmp_path)
    assert Predictor.from_pretrained(tmp_path, model=shutil.copytree(tiny_folder, tmp_path / "copy")).predict([]) == []
    model = GPT2.from_pretrained(make_checkpoint(tmp_path / "other", TINY))
    model.h[1].mlp.c_fc.weight.data.view(torch.int32)[5, 5] ^= 1
    model.save_pretrained(tmp_path / "other")
    with pytest.raises(ValueError, match="other is not the model that"):
        Predictor.from_pretrained(tmp_path, model=tmp_path / "other")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": "2"}, "format version 2"),
        ({"version": "x"}, "damaged"),
        ({"layout": {"templates": []}}, "damaged"),
        ({"columns": 3}, "damaged"),
        ({"tensors": {}}, "holds no prompt"),
        ({"tensors": {"prompt/": PROMPT[:1]}}, "do not fit"),
        ({"tensors": {"prompt/": PROMPT} | HEAD}, "do not fit"),
        ({"tensors": {"prompt/": PROMPT * torch.nan}}, "not finite"),
    ],
)
def test_damage_is_named(tiny_folder, tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        Predictor.from_pretrained(write_version_1(tmp_path, tiny_folder, **changes)).predict("a")


def test_a_missing_or_cut_file_is_named(tiny_folder, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"holds no tuned\.safetensors"):
        Predictor.from_pretrained(tmp_path)
    path = write_version_1(tmp_path, tiny_folder) / "tuned.safetensors"
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match="truncated"):
        Predictor.from_pretrained(tmp_path)
