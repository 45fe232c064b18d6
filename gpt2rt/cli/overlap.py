from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from gpt2rt.cli.common import Json, print_json, print_table, progress

_FIELD = "The field of its records to read. By default `text`, or else all."


class Command(TyperCommand):
    """Lets --train and --test take several paths each, as a shell's wildcard gives them."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spread: list[str] = []
        current = ""
        for argument in args:
            if argument.startswith("-"):
                current = argument.partition("=")[0]
            elif current in ("--train", "--test") and spread[-1] != current:
                spread.append(current)
            spread.append(argument)
        return super().parse_args(ctx, spread)


def overlap(
    train: Annotated[list[Path], typer.Option(metavar="PATH...", help="The corpus: text, JSONL, Parquet or folders.")],
    test: Annotated[list[Path], typer.Option(metavar="PATH...", help="The test set. An item is a record or a line.")],
    ngram: Annotated[int, typer.Option(min=1, max=100, help="Words in an n-gram.")] = 8,
    worst: Annotated[int, typer.Option(min=0, help="How many of the most overlapping items to list.")] = 10,
    train_field: Annotated[str | None, typer.Option(help=_FIELD)] = None,
    test_field: Annotated[str | None, typer.Option(help=_FIELD)] = None,
    as_json: Json = False,
) -> None:
    """Measure the share of a test set's 8-grams that a training corpus holds."""
    from gpt2rt.data.overlap import measure

    plain = all(path.is_file() and path.suffix == ".txt" for path in train)  # only then is the total known
    with progress("reading the corpus", sum(path.stat().st_size for path in train) if plain else None) as advance:
        report = measure(
            train, test, order=ngram, worst=worst, train_field=train_field, test_field=test_field, advance=advance
        )
    metrics = {"overlap": report.held / report.ngrams, "items_overlapping": report.overlapping / report.items}
    if as_json:
        counts = {name: getattr(report, name) for name in ("ngrams", "held", "corpus_words", "false_positive_rate")}
        items = [item._asdict() for item in report.worst]
        return print_json(
            {"version": 1, "n": report.items, "metrics": metrics, "ngram": ngram, **counts, "worst": items}
        )

    print(f"overlap {metrics['overlap']:.6f}: {report.held:,} of {report.ngrams:,} {ngram}-grams are in the corpus")
    print(f"{report.overlapping:,} of {report.items:,} items have one. The corpus has {report.corpus_words:,} words")
    if report.worst:
        print()
        rows = [
            (
                f"{item.overlap:.3f}",
                f"{item.held} of {item.ngrams}",
                f"{item.file}, {item.unit} {item.number}",
                item.text,
            )
            for item in report.worst
        ]
        print_table(("overlap", f"{ngram}-grams", "item", "text"), rows)
