from typing import Annotated, Any

import typer

from gpt2rt import tasks
from gpt2rt.cli.common import Json
from gpt2rt.cli.flags import ConfigFile, flags_from
from gpt2rt.tune.options import FinetuneOptions


@flags_from(FinetuneOptions)
def finetune(
    task: Annotated[
        str, typer.Argument(metavar="TASK", help="cola, mrpc, storycloze and others, or custom for your own rows.")
    ],
    *,
    config: ConfigFile = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Fine-tune a model with a linear head, by GPT-1's recipe. The same command resumes a run."""
    tasks.find_supervised(task)  # a wrong name matters more than a missing option
    options = FinetuneOptions.gather(config, **flags)
    from gpt2rt.cli import tuning

    tuning.run(task, options, as_json)
