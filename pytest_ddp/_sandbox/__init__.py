"""Keeping a repeated or killed run from the user's files and the network. It needs no pytest."""
