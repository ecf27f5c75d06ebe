"""`python -m pytest_ddp` is the `pytest-ddp` command."""

import sys

from pytest_ddp._cli.main import main

sys.exit(main())
