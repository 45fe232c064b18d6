"""The blocks of docs/benchmarks.md that are measured on a CPU."""

from benches.report import contests, sections
from benches.report.markdown import NOT_MEASURED, caption, table

MODELS = ("gpt2", "distilgpt2")


def generating(results):
    names = "transformers-decode", "patch", "llama-cpp", "ctranslate2"
    return contests.beside_peers(results, ("cpu/reference", "^(prefill|decode)"), *((f"cpu/{n}", "") for n in names))


def startup(results):
    rows = [
        [row.name, contests.seconds(row), contests.memory(row), contests.speed_cell(row, contest.peer)]
        for contest in results.contests("cpu/startup")
        for row in contest.rows
    ]
    yield table(["A new process prints 20 tokens", "Time", "Peak memory", "Ratio"], rows, "<>>>")
    yield caption(results, "cpu/startup")


def training(results):
    return contests.beside_peers(
        results, ("cpu/reference", "^train"), ("cpu/transformers-train", ""), ("cpu/trainer", "")
    )


def tokenizing_english(results):
    return contests.beside_peers(results, ("cpu/tokenizer-english", ""))


def tokenizing_languages(results):
    return contests.beside_peers(results, ("cpu/tokenizer-languages", "^(?!.*characters)"))


def preparing(results):
    return contests.beside_peers(results, ("cpu/prepare", ""), ("cpu/overlap", ""))


def scoring(results):
    return contests.beside_peers(results, ("cpu/harness", ""))


def scheduler(results):
    return contests.in_steps(results, "cpu/scheduler")


def scaling(results):
    by_batch, by_length = {"Generating by batch": r"decode (\d+) x"}, {"Prefill by length": r"prefill 1 x (\d+)"}
    return sections.scaling(results, "cpu", by_batch, by_length, {"Generating by size": "decode"})


def contributions(results):
    return sections.contributions(results, "cpu")


def kernels(results):
    return contests.beside_peers(results, ("cpu/kernels", ""))


def accuracy(results):
    def narrow(weights):
        return [
            (f"{weights} against fp32: KL divergence", "narrow", lambda found: f"{found[weights]['divergence']:.6f}"),
            (f"{weights} against fp32: same top token", "narrow", lambda f: f"{f[weights]['same_top_token']:.1%}"),
        ]

    figures = [
        ("Logits against transformers", "transformers", "{logits:.1e}".format_map),
        ("Gradient of the worst tensor against transformers", "transformers", "{worst_gradient:.1e}".format_map),
        ("Greedy texts equal to those of transformers", "transformers", "{equal_texts} of {prompts}".format_map),
        *narrow("fp16"),
        *narrow("int8"),
    ]
    names = [f"cpu/accuracy-{model}" for model in MODELS]
    stored = [results.read(name) for name in names]
    rows = [[label, *(show(s[key]) if s else NOT_MEASURED for s in stored)] for label, key, show in figures]
    yield table(["", *(f"`{model}`" for model in MODELS)], rows, "<>>")
    yield caption(results, *names)
