"""Makes a GPT-2 of Hugging Face's transformers run on gpt2rt's ops and engine. See docs/from-transformers.md."""

from transformers.utils.versions import require_version

require_version("transformers>=5.17", "gpt2rt.patch needs it: pip install -U transformers")

from gpt2rt.integrations.transformers.patching import GPT2LMHeadModel, last_path, patch, unpatch  # noqa: E402
from gpt2rt.integrations.transformers.paths import CallPath  # noqa: E402

__all__ = ["CallPath", "GPT2LMHeadModel", "last_path", "patch", "unpatch"]
