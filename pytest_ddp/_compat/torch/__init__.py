"""Private parts of torch, one module for each subject."""
