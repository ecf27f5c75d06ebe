"""The inside of a rank's process. A script's rank (`script`, `warm`) imports no pytest."""
