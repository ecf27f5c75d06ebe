"""The `saved_checkpoints` strategy: ways to save and load a model, and which of them work."""
