"""Every use of a private API, one module per library."""
