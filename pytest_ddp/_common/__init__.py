"""Small parts that every other package may use. They know nothing of pytest."""
