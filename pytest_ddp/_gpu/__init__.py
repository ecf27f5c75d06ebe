"""Finding GPUs, choosing among them, and sharing them with other runs on the host."""
