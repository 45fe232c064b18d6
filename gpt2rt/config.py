"""The sizes and options of a GPT-2, under the names that config.json gives them."""

from dataclasses import dataclass
from typing import Literal

_GELU_FORMS: dict[str, Literal["tanh", "none"]] = {
    "gelu_new": "tanh",
    "gelu_fast": "tanh",
    "gelu_pytorch_tanh": "tanh",
    "gelu": "none",
}


@dataclass(frozen=True, kw_only=True)
class GPT2Config:
    """The defaults are those of the released 124M model."""

    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    n_inner: int | None = None
    activation_function: str = "gelu_new"
    resid_pdrop: float = 0.1
    embd_pdrop: float = 0.1
    attn_pdrop: float = 0.1
    layer_norm_epsilon: float = 1e-5
    initializer_range: float = 0.02
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True
    bos_token_id: int | None = 50256
    eos_token_id: int | None = 50256

    @property
    def head_size(self) -> int:
        return self.n_embd // self.n_head

    @property
    def mlp_width(self) -> int:
        return self.n_inner or 4 * self.n_embd

    @property
    def gelu_form(self) -> Literal["tanh", "none"]:
        """The activation, as the `approximate` argument of `torch.nn.functional.gelu`."""
        return _GELU_FORMS[self.activation_function]

    def attention_scale(self, layer: int) -> float:
        """The factor on query-key products in the given block."""
        scale = self.head_size**-0.5 if self.scale_attn_weights else 1.0
        return scale / (layer + 1) if self.scale_attn_by_inverse_layer_idx else scale
