"""The `pytest-ddp` command. It is the one private package that builds on `checks`.

`main.py` reads the options, and `launchers.py` the command that follows them. `session.py` makes
the audit, `terminal.py` shows it, and `results.py` and `page.py` write the files asked for.
"""
