"""The inside of a process that runs a user's script. Nothing here imports pytest."""
