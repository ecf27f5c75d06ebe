"""The hooks for regression cases. Every pytest run loads this module."""
