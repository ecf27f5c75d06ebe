"""The parts that several checks share: messages, communication, and reading training state."""
