from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from gpt2rt.cli.common import Device, Json, note, print_json, print_table, progress

_SHOWN = 5  # probabilities in a row of the table


def predict(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The --out of `gpt2rt finetune` or `gpt2rt ptune`.")],
    path: Annotated[Path, typer.Argument(metavar="PATH", help="Rows like those it learned from, labelled or not.")],
    model: Annotated[str | None, typer.Option("--model", "-m", help="Where a frozen model is, if it moved.")] = None,
    device: Device = "auto",
    weights: Annotated[str, typer.Option(help="The precision of the products: fp32, fp16 or bf16.")] = "fp32",
    as_json: Json = False,
) -> None:
    """Label rows with a tuned model or a learned prompt, and give the probabilities."""
    from gpt2rt.train import parallel
    from gpt2rt.tune.labeller import Labeller

    with parallel.join(device) as world:
        labeller = Labeller(folder, world.device, weights, model)
        if not (examples := labeller.read(path)):
            raise ValueError(f"{path} holds no rows")
        with progress("predicting", len(examples)) as advance:
            predictions = labeller.label(examples, advance)
    scored, metrics = labeller.score(examples, predictions)

    rows = [
        {"file": str(example.record.path), example.record.unit: example.record.number} | asdict(prediction)
        for example, prediction in zip(examples, predictions, strict=True)
    ]
    if as_json:
        return print_json({"version": 1, "n": len(rows), "scored": scored, "metrics": metrics, "predictions": rows})
    place = ["file"] * path.is_dir() + [examples[0].record.unit]
    header = (*place, "choice, from 0" if labeller.task.target == "choice" else "label", "probabilities")
    print_table(header, [(*(row.get(name, "") for name in place), *_shown(row)) for row in rows])
    if metrics:
        note(f"On {scored:,} labelled rows: " + ", ".join(f"{name} {value:.4f}" for name, value in metrics.items()))


def _shown(row: dict[str, Any]) -> tuple[str, str]:
    label, likeliest = row["label"], sorted(row["probabilities"].items(), key=lambda entry: -entry[1])[:_SHOWN]
    shown = f"{label:.6g}" if isinstance(label, float) else str(label)
    return shown, ", ".join(f"{name} {probability:.4f}" for name, probability in likeliest)
