from pathlib import Path
from typing import Annotated, Any

import typer

from gpt2rt.cli.common import Json, print_json, print_table, progress
from gpt2rt.cli.flags import ConfigFile, flags_from
from gpt2rt.data.options import PrepareOptions


@flags_from(PrepareOptions)
def prepare(
    inputs: Annotated[list[Path], typer.Argument(metavar="INPUT...", help="Text, JSONL or Parquet files, or folders.")],
    *,
    config: ConfigFile = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Tokenize a corpus into shards for `gpt2rt train`, with a held-out split."""
    from gpt2rt.data.prepare import prepare as write_shards

    options = PrepareOptions.gather(config, **flags)
    plain = all(path.is_file() and path.suffix in (".txt", ".jsonl") for path in inputs)  # only then is the total known
    with progress("tokenizing", sum(path.stat().st_size for path in inputs) if plain else None) as advance:
        statistics = write_shards(inputs, options, advance)
    if as_json:
        return print_json(statistics)
    dropped = {f"dropped, {cause}": count for cause, count in statistics.pop("dropped").items() if count}
    rows = [(name.replace("_", " "), f"{count:,}") for name, count in (statistics | dropped).items()]
    print_table(("", "count"), rows, align="<>")
