"""Every use of a private API, sorted by library."""
