"""Run torch's `distributed_test` under its own harness and on ranks, and compare the outcomes.

`python tests/adoption/compare_with_torch.py [N]` takes every Nth test. All of them take torch's
harness over half an hour on two cores.
"""

import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

CONFTEST = "def pytest_collection_modifyitems(items):\n    items[:] = items[::{step}]\n"


def run(folder, *options):
    """Return each test's outcome, and the seconds that the run took."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:randomly", "--junitxml=run.xml"]
    start = time.perf_counter()
    subprocess.run([*command, *options], cwd=folder, capture_output=True, timeout=7200, check=False)
    seconds = time.perf_counter() - start
    cases = ElementTree.parse(folder / "run.xml").iter("testcase")
    return {case.get("name"): next((one.tag for one in case), "passed") for case in cases}, seconds


with tempfile.TemporaryDirectory() as name:
    project = Path(name)
    shutil.copy(Path(__file__).with_name("torchs_own_suite.py"), project / "test_torch.py")
    (project / "conftest.py").write_text(CONFTEST.format(step=int([*sys.argv, 1][1])))
    ours, our_seconds = run(project)
    theirs, their_seconds = run(project, "-p", "no:ddp")
print(f"on ranks:        {our_seconds:5.0f} s  {dict(Counter(ours.values()))}")
print(f"torch's harness: {their_seconds:5.0f} s  {dict(Counter(theirs.values()))}")
print(f"ratio: {our_seconds / their_seconds:.2f} (target 0.2)")
for test in sorted(test for test in theirs if theirs[test] != ours.get(test)):
    print(f"{test}: {theirs[test]}, but on ranks {ours.get(test)}")
sys.exit(ours != theirs)
