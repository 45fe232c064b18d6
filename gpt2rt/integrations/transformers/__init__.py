"""Makes a GPT-2 of Hugging Face's transformers run on gpt2rt's ops and engine. See docs/from-transformers.md."""

from gpt2rt.integrations.transformers.patching import GPT2LMHeadModel, last_path, patch, unpatch
from gpt2rt.integrations.transformers.paths import CallPath

__all__ = ["CallPath", "GPT2LMHeadModel", "last_path", "patch", "unpatch"]
