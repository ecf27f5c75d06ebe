"""The `model_outputs` strategy: what a forward returns, and what DataParallel makes of it."""
