"""gpt2rt inside other libraries. Nothing outside this package imports them."""
