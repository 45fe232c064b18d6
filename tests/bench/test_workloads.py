import json
from dataclasses import replace
from functools import partial
from importlib import metadata
from types import SimpleNamespace

import pytest
import torch

from gpt2rt import reference
from gpt2rt.bench import Inputs, Mismatch, decode, graphed, hardware, harness, roofline, speculation, train
from gpt2rt.config import PRESETS
from gpt2rt.engine.runners.cpu import CpuRunner

pytestmark = pytest.mark.usefixtures("hurry")


@pytest.fixture
def inputs(tiny_folder):
    return Inputs(model=str(tiny_folder))


def test_the_command_checks_and_reports_every_implementation(cli, tiny_folder, tmp_path):
    arguments = "bench", "decode", "train", "--model", tiny_folder, "--device", "cpu", "--rounds", 1
    status, out, _ = cli(*arguments, "--json", "--out", tmp_path / "report.json")
    report = json.loads(out)
    assert status == 0
    assert report == json.loads((tmp_path / "report.json").read_text())
    assert report["machine"]["versions"]["torch"] == metadata.version("torch")
    assert torch.__version__.startswith(report["machine"]["versions"]["torch"])  # PyPI's build adds "+cu130"
    names = [result["workload"] for result in report["results"]]
    assert names == ["prefill 1 x 64", "decode 1 x 32 + 64", "decode 8 x 32 + 32", "train 4 x 128"]
    rows = {row["name"]: row for row in report["results"][1]["rows"]}
    assert list(rows) == ["reference", "gpt2rt fp32", "gpt2rt fp16", "gpt2rt int8"]
    assert rows["gpt2rt fp32"]["check"] == "64 of 64 tokens the reference's best"
    assert rows["gpt2rt int8"]["path"].startswith("C++")


def test_no_run_finds_the_prompts_of_the_one_before(inputs, monkeypatch):
    from benches import bench_harness, bench_patch, bench_scheduler

    prefill, tokens = CpuRunner.prefill, []

    def counted(runner, chunks):
        tokens[-1] += sum(len(chunk.tokens) for chunk in chunks)
        return prefill(runner, chunks)

    monkeypatch.setattr(CpuRunner, "prefill", counted)
    generation = decode.fitted(inputs, 1, 32, 2)
    request = SimpleNamespace(args=("the cat sat on the mat, and then", " left"))
    for setup in (
        partial(generation.engine, "fp32"),
        next(speculation.workloads(inputs)).implementations["gpt2rt"],
        list(bench_scheduler.workloads(inputs))[-1].implementations["one call"],
        partial(bench_patch.generate, generation, "fp32", patched=True),
        partial(bench_harness.ours, inputs, [request]),
    ):
        tokens.append(0)
        run = setup().run
        for _ in range(2):
            tokens.append(0)
            run()
        assert tokens[-2] == tokens[-1] > 0, setup


def test_random_weights_need_only_a_configuration(cli, awkward_config, tmp_path):
    (tmp_path / "config.json").write_text(awkward_config.to_json())
    arguments = "--model", tmp_path, "--random-weights", "--device", "cpu", "--rounds", 1
    status, out, _ = cli("bench", "decode", "train", "--only", "4 x", *arguments)
    assert status == 0
    assert "train 4 x 97" in out
    assert "decode" not in out
    assert "1.00x" in out


def test_a_failed_check_is_shown_and_fails_the_command(cli, tiny_folder, monkeypatch):
    monkeypatch.setattr(train, "make_step", lambda model, options: lambda *_: (torch.tensor(torch.nan),) * 2)
    status, out, err = cli("bench", "train", "--model", tiny_folder, "--device", "cpu", "--rounds", 1)
    assert status == 1
    assert "FAILED: Mismatch: the loss is nan" in out
    assert err.endswith("failed, and so not timed: gpt2rt in train 4 x 128\n")


def test_the_command_says_that_a_busy_machines_figures_cannot_be_trusted(cli, tiny_folder, monkeypatch):
    monkeypatch.setattr(harness.LoadMeter, "other_load", lambda meter: 0.5)
    monkeypatch.setattr(hardware, "limits", lambda device: hardware.Limits(1, 1))
    status, out, _ = cli(
        "bench", "decode", "--only", "decode 1", "--model", tiny_folder, "--device", "cpu", "--rounds", 3
    )
    assert status == 0
    assert "These cannot be trusted: other work took 50% of the cores." in out
    assert "?1.00x" in out
    assert "A ratio marked ? cannot be trusted: other work took 50% of the cores." in out
    assert "reference passes the limit" in out


def test_speculation_is_timed_on_and_off_and_held_to_the_same_bits(inputs):
    _, sampled, *_ = speculation.workloads(inputs)
    assert sampled.name == "speculation 1 x 24 + 32, fp32, temperature 0.8"
    plain, auto = harness.measure(sampled, rounds=1).rows
    assert "speculative" not in plain.path
    assert auto.check == "128 equal tokens and log-probabilities"
    with pytest.raises(Mismatch):
        sampled.check([([1], [-0.5])], [([1], [-0.50000006])])
    assert decode.Generation(inputs, 1, 4, 4).engine("fp32", speculate=True).beyond_limit == decode.SPECULATION


def test_the_report_does_not_replace_the_text(cli, tiny_folder, tmp_path):
    (text := tmp_path / "text.txt").write_text("the cat")
    status, _, err = cli("bench", "decode", "--model", tiny_folder, "--text", text, "--out", text)
    assert status == 1 and "is the text to read" in err and text.read_text() == "the cat"


def test_a_lost_gpu_ends_the_run_and_keeps_what_was_measured(cli, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "usable", lambda device: False)
    arguments = "--model", tiny_folder, "--device", "cpu", "--rounds", 1, "--skip", "gpt2rt"
    status, _, err = cli("bench", "decode", *arguments, "--out", tmp_path / "report.json")
    (result,) = json.loads((tmp_path / "report.json").read_text())["results"]
    assert [(row["name"], row["ratio"]) for row in result["rows"]] == [("reference", 1)]
    assert status == 1
    assert "decode 8 x 32 + 32, as a kernel's fault ended the CUDA context" in err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["speed"], "no benchmark 'speed'"),
        (["decode", "--device", "tpu"], "device must be"),
        (["decode", "--device", "cuda:99"], "no device cuda:99"),
        (["decode", "--random-weights", "--model", "gpt5"], "random weights need"),
        (["decode", "--threads", "1000000"], "threads must be between"),
        (["decode", "--random-weights", "--only", "nothing"], "no workload has 'nothing'"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(cli, arguments, cause):
    status, out, err = cli("bench", *arguments)
    assert (status, out) == (1, "")
    assert cause in err


@pytest.mark.parametrize("suite", ["decode", "train"])
def test_a_model_too_large_for_the_machine_is_refused_before_it_is_made(cli, tiny_config, tmp_path, suite):
    (tmp_path / "config.json").write_text(replace(tiny_config, n_layer=1000, n_embd=16384, n_head=128).to_json())
    status, _, err = cli("bench", suite, "--model", tmp_path, "--random-weights", "--device", "cpu")
    assert status == 1
    assert "the implementations of" in err


def test_the_decode_check_catches_one_wrong_token(inputs):
    generation = decode.Generation(inputs, 2, 8, 8)
    answer = generation.eager().run()
    assert generation.check(answer, answer) == "16 of 16 tokens the reference's best"
    first, second = answer.tokens
    wrong = decode.Answer([first, [*second[:-1], (second[-1] + 1) % 301]], "int8")
    with pytest.raises(Mismatch, match="misses being the reference's best"):
        generation.check(wrong, answer)
    with pytest.raises(Mismatch, match="2 rows of 8 tokens"):
        generation.check(answer._replace(tokens=[first]), answer)


def test_sampled_tokens_pass_only_as_sampled(inputs):
    generation = decode.Generation(inputs, 2, 8, 8)
    answer = generation.engine("fp32", **decode.SAMPLING).run()
    assert generation.check(answer, answer) == "16 of 16 tokens in the reference's top 50"
    with pytest.raises(Mismatch):
        generation.check(answer._replace(top_k=1), answer)


def test_a_mixed_step_runs_in_bf16_and_is_held_to_amx(inputs):
    plain, mixed = train.Training(inputs, 2, 16), train.Training(inputs, 2, 16, mixed=True)
    losses = [training.baseline(compiled=False).run().loss.item() for training in (plain, mixed)]
    assert losses[0] != losses[1]
    assert mixed.options.dtype == torch.bfloat16
    limits = hardware.Limits(1, 1, amx_flops=8)
    assert plain.roofline(limits) == 8 * mixed.roofline(limits)


def test_the_training_check_catches_a_step_that_learns_nothing(inputs, monkeypatch):
    def idle(model, options, make_step=train.make_step):
        step = make_step(model, options)
        return lambda batches, count, lr: step(batches, count, 0.0)

    monkeypatch.setattr(train, "make_step", idle)
    rows = harness.measure(train.Training(inputs, 2, 16).workload(), rounds=1).rows
    assert rows[0].error is None
    assert "the loss is" in rows[1].error


@pytest.mark.parametrize("new_tokens", [1, 2, 9])
@pytest.mark.parametrize("compiled", [False, True])
def test_the_graphed_reference_generates_as_the_plain_one(tiny_folder, device, monkeypatch, new_tokens, compiled):
    if device == "cpu":  # the same pieces, traced whole but with no graph and no code generation
        monkeypatch.setattr(graphed, "capture", lambda work, before=None: work)
        monkeypatch.setattr(graphed, "_COMPILE", {"fullgraph": True, "dynamic": False, "backend": "eager"})
    torch.compiler.reset()
    model = reference.GPT2.from_pretrained(tiny_folder).to(device)
    generate = graphed.GraphedReference(model, torch.zeros(3, 7).long().to(device), new_tokens, compiled=compiled)
    for prompts in torch.randint(301, (2, 3, 7), device=device):
        assert generate(prompts).tolist() == model.generate(prompts, new_tokens)[:, 7:].tolist()


@pytest.mark.parametrize(("gibibytes", "batch"), [(80, 32), (24, 8), (8, 1)])
def test_the_training_batch_fits_the_card(gibibytes, batch):
    assert train.fitting_batch(PRESETS["gpt2"], 1024, gibibytes * 2**30) == batch
    assert train.fitting_batch(PRESETS["gpt2-xl"], 1024, 80 * 2**30, alive=2) == 4


def test_the_roofline_agrees_with_the_usual_rules_of_thumb():
    config, limits = PRESETS["gpt2"], hardware.Limits(bandwidth=1, flops=1e9)
    matrices = 124_439_808 - 1024 * 768 - 121_344  # less the positions and the vectors
    assert roofline.training(limits._replace(flops=1), config, 1, 1) == pytest.approx(6 * matrices, rel=1e-3)
    assert roofline.generation(limits, config, 1, 1, 10, 2, 2) == pytest.approx(10 * 2 * matrices, rel=1e-3)


def test_a_short_text_gives_distinct_prompts(inputs, tmp_path):
    (tmp_path / "text").write_text("the cat", encoding="utf-16")
    ids = replace(inputs, text_file=tmp_path / "text").tokens(8, 32)
    assert ids[0, :3].tolist() == [83, 257, 295]  # "t", "he", " cat"
    assert len({tuple(row) for row in ids}) == 8
