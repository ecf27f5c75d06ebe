"""`explore=True`: running a test that has passed again, under other legal orders of its ranks."""
