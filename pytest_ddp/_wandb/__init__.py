"""The `wandb_server` fixture: a mock W&B service, and the test's handle on it."""
