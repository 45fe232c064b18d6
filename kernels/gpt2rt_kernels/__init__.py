"""Triton kernels for GPT-2, one op to a module. `gpt2rt.ops` holds their PyTorch twins and picks between the two."""
