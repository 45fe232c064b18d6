"""The kernels of a one-token step, and the sampler. `step.py` puts them in order and is the place to start reading."""
