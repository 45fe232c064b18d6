from typing import Annotated, Any

import typer

from gpt2rt import tasks
from gpt2rt.cli.common import Json
from gpt2rt.cli.flags import ConfigFile, flags_from
from gpt2rt.tune.options import PtuneOptions


@flags_from(PtuneOptions)
def ptune(
    task: Annotated[
        str, typer.Argument(metavar="TASK", help="lama, cb, copa and others, or custom for your own rows.")
    ],
    *,
    config: ConfigFile = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Learn a continuous prompt, for a frozen model or along with it. The same command resumes a run."""
    tasks.find_supervised(task)  # a wrong name matters more than a missing option
    options = PtuneOptions.gather(config, **flags)
    from gpt2rt.cli import tuning

    tuning.run(task, options, as_json)
