"""Options, markers and the launcher's variables, and the settings that they give a test."""
