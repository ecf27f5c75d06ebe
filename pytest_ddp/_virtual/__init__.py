"""Running torch's own DataParallel on the CPU, as if there were several GPUs."""
