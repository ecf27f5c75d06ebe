"""Starting and supervising ranks. Nothing here imports pytest, or needs a test."""
