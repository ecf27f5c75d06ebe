"""torch's own DataParallel, run on CPU stand-ins for GPUs."""
