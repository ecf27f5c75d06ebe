"""Starting, connecting and ending the processes of ranks."""
