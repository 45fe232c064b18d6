"""From raw text to token shards. Nothing here imports PyTorch."""
