"""Recording what a rank does, as typed and timed events. Nothing here imports pytest."""
