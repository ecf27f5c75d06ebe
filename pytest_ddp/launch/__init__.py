"""Starting, connecting and ending processes."""
