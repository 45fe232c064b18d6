"""One transformers program, before and after `gpt2rt.patch`: `generate` at batch 1, and a training step."""

from dataclasses import asdict
from functools import partial

import torch
import transformers

import gpt2rt
from gpt2rt.bench import Contender, decode, train
from gpt2rt.integrations.transformers import last_path

STOCK, PATCHED = "transformers", "patched"


def workloads(inputs):
    generation = next(each for each in decode.generations(inputs) if each.batch == 1 and each.new > 1)
    for precision in ("fp16", "fp32") if inputs.on_gpu else ("fp32",):
        yield before_and_after(
            generation.workload(), f"generate in {precision}", partial(generate, generation, precision)
        )

    training = train.fitted(inputs, *((32, 1024) if inputs.on_gpu else (4, 256)))
    yield before_and_after(training.workload(), "transformers", partial(train_step, training))


def before_and_after(workload, label, contender):
    contenders = {STOCK: partial(contender, patched=False), PATCHED: partial(contender, patched=True)}
    return workload.among(contenders, f"patch, {label}")


def load(config, inputs, patched):
    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**asdict(config)))
    state = {
        name if name.startswith("lm_head") else f"transformer.{name}": torch.from_numpy(
            (array.T if ".c_" in name else array).astype("float32", order="C")
        )
        for name, array in inputs.tensors.items()
    }
    model.load_state_dict(state, strict=False, assign=True)
    model.tie_weights()
    model.to(inputs.device)
    return gpt2rt.patch(model, strict=True) if patched else model


def describe(model, patched):
    return last_path(model).ran_on if patched else f"transformers {transformers.__version__}"


def generate(generation, precision, *, patched):
    inputs = generation.inputs
    model = load(inputs.config, inputs, patched).eval().to(torch.float16 if precision == "fp16" else torch.float32)

    def run(new=generation.new):
        ids = generation.prompts.to(inputs.device)
        with decode.growing_cache_attention():
            options = {"max_new_tokens": new, "eos_token_id": None, "pad_token_id": 0}
            ids = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        return decode.Answer(ids[:, generation.prompt :].tolist(), precision)

    run(1)
    return Contender(run, describe(model, patched), generation.floor(precision))


def train_step(training, *, patched):
    model = load(training.config, training.inputs, patched).train()
    ids, targets = training.data()

    def loss():
        return model(ids, attention_mask=torch.ones_like(ids), labels=ids, shift_labels=targets, use_cache=False).loss

    with torch.no_grad():
        model(ids[:1, :1])
    return training.plain_step(model, loss, describe(model, patched))


def test_patched_against_stock(contest):
    contest()
