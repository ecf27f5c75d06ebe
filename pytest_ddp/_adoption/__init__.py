"""Running tests that were written for other harnesses, with their bodies unedited."""
