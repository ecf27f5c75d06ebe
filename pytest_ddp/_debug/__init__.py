"""The debugger inside a rank or a script's process. It imports no pytest."""
