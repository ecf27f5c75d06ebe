"""Scripts get all that a test gets."""

import textwrap

import pytest
import torch

from pytest_ddp._process.first_imports import first_imports


@pytest.mark.slow
def test_scenarios(project):
    project.add("scripts").run("--ddp-strict").expect_all_passed()


@pytest.mark.slow
def test_coverage_needs_no_set_up(project):
    project.write(
        "code/train.py", "import os\nif os.environ['RANK'] == '1':\n    print('second')\n"
    )
    project.write(
        "test_it.py", "def test_it(ddp_group): ddp_group.run_script('train.py', cwd='code')"
    )
    run = project.run("--cov=code", "--cov-fail-under=100")
    run.expect_all_passed()


@pytest.mark.parametrize(
    ("source", "statements"),
    [
        ('"Doc."\nimport os, numpy\nSIZE = 2\nfrom torch import nn\nmain()', 2),
        ("import torch\nprint()\nimport lightning", 1),
        ("from package import clean", 1),
        ("import os\nos.environ['OMP_NUM_THREADS'] = '4'\nimport torch", 0),
        ("from package import setting\nimport torch", 0),
        ("import some_other_library\nimport torch", 0),
        ("def main():\n    import torch", 0),
        ("import torch\n(", 0),
    ],
)
def test_only_first_imports_are_made_ahead_of_time(project, source, statements):
    project.write("package/__init__.py", "")
    project.write("package/clean.py", "import torch")
    project.write("package/setting.py", "import os\nos.putenv('A', 'b')")
    path = project.write("train.py", textwrap.dedent(source))
    for argv in ([str(path)], ["-m", "train"]):
        found = first_imports(argv, str(project.path), [])
        assert (len(found.statements), found.has_torch) == (statements, statements > 0)


@pytest.mark.skipif(torch.__version__ < "2.8", reason="an older torch always holds the GIL there")
def test_races_as_a_group_is_made_or_freed_fail_nothing(project):
    project.add("group_lifetimes").run("--ddp-strict", "--ddp-timeout=100").expect_all_passed()
