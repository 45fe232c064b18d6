"""Triton's interpreter, which runs the kernels where there is no GPU."""

import os
from importlib.util import find_spec
from unittest import mock


def enable():
    """Must come before any kernel is defined."""
    os.environ["TRITON_INTERPRET"] = "1"
    if find_spec("triton") is None:
        return

    import numpy as np
    from triton.runtime import interpreter

    launch, patch_language = interpreter.GridExecutor.__call__, interpreter._patch_lang

    def quick_launch(self, *args, **kwargs):
        """Triton patches its whole language anew at each call of a device function, which is most of a test's time."""
        scopes = {}

        def patch_once(function):
            if function.__module__ not in scopes:
                scopes[function.__module__] = patch_language(function)
            return scopes[function.__module__]

        with mock.patch.object(interpreter, "_patch_lang", patch_once), np.errstate(all="ignore"):  # as on a GPU
            return launch(self, *args, **kwargs)

    interpreter.GridExecutor.__call__ = quick_launch
