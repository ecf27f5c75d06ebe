"""What the processes say to each other, how it travels, and how outcomes become a verdict."""
