"""GPT-2's byte-level BPE, with tiktoken's methods. The work is done in C++ (csrc/tokenizer); nothing imports torch."""

from gpt2rt._bpe import UnknownTokenError
from gpt2rt.tokenizer.api import Tokenizer

__all__ = ["Tokenizer", "UnknownTokenError"]
