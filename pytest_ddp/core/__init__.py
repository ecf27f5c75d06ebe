"""Pure logic: no processes, and no imports of pytest or torch."""
