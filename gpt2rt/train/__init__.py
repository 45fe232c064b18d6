"""The one training loop, with its optimisers and checkpoints. Importing this package does not import PyTorch."""
