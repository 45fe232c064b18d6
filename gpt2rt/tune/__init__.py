"""Adapting a model to a task: GPT-1's fine-tuning, P-tuning, and predicting with what they learn."""
