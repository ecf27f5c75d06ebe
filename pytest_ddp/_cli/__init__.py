"""The `pytest-ddp` command. It is the one private package that builds on `checks`.

`main.py` reads the options, and `launchers.py` the command that follows them. `session.py` makes
the audit, `terminal.py` shows it, and `results.py` and `page.py` write the files asked for.

`watch.py` is the loop of `pytest-ddp watch`, and `changes.py` says when to run. `keeper.py` is the
process that forks each run, with the libraries of `kept_imports.py` and the hook of `file_log.py`.
"""
