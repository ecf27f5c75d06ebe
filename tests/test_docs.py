"""The manual's examples run, its reports are real, and it names all that is public."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from harness import REPOSITORY, needs_gloo_average

import pytest_ddp
from pytest_ddp import checks, strategies, trace
from pytest_ddp.trace import codes

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/**/*.md"))]
#: A Python block of the manual. After `<!-- fails -->`, the report that it must give follows.
EXAMPLE = re.compile(r"(<!-- fails -->\n)?```python\n(.*?)```(?(1).*?```text\n(.*?)```)", re.DOTALL)
MANUAL = "\n".join(page.read_text() for page in PAGES)
EXAMPLES = {
    f"{page.stem.replace('-', '_')}_{number}": (found[2], found[3])
    for page in PAGES
    if page.name != "codes.md"
    for number, found in enumerate(EXAMPLE.finditer(page.read_text()))
}
#: The page of codes has a first block that all its examples share, and then a block for each code.
_CODES_PAGE = (REPOSITORY / "docs" / "codes.md").read_text()
CODES_PRELUDE = EXAMPLE.search(_CODES_PAGE)[2]
CODE_EXAMPLES = dict(re.findall(r"(?s)\n### ([a-z-]+)\n.*?```python\n(.*?)```", _CODES_PAGE))


@pytest.fixture(scope="module")
def run(new_project):
    project = new_project()
    project.write(
        "conftest.py",
        """
        from hypothesis import settings

        settings.register_profile("seeded", derandomize=True, database=None)
        settings.load_profile("seeded")
        """,
    )
    for name, (code, _) in EXAMPLES.items():
        project.write(f"{name}/__init__.py", "")
        project.write(f"{name}/test_train.py", code)
    return project.run("--ddp-backend=gloo", "--ddp-strict")


@pytest.fixture(scope="module")
def run_of_codes(new_project):
    """Apart from the rest, of which one reads RANK on import and so changes how ranks start."""
    project = new_project()
    for code, example in CODE_EXAMPLES.items():
        project.write(f"codes/test_{code.replace('-', '_')}.py", CODES_PRELUDE + example)
    return project.run("--ddp-backend=gloo", "--ddp-strict")


def test_no_two_examples_share_a_name():
    blocks = [*(code for code, _ in EXAMPLES.values()), *CODE_EXAMPLES.values()]
    names = re.findall(r"def (test_\w+)", "".join(blocks))
    assert len(names) == len(set(names)) > 20


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_example(run, name):
    code, report = EXAMPLES[name]
    tests = re.findall(r"def (test_\w+)", code)
    results = [run[key] for key in run.results if re.sub(r".*::|\[.*", "", key) in tests]
    assert len(results) >= len(tests) > 0, run.output
    for result in results:
        assert result.outcome == ("failed" if report else "passed"), result.text
        expect_lines(report or "", result.text.replace(f"{name}/", ""))


def expect_lines(shown, text):
    for line in shown.splitlines():
        assert re.search(".*".join(map(re.escape, line.split("..."))), text), f"{line}\n{text}"


def sessions_in(console):
    """Return each command of a `console` block, with the output that is shown for it."""
    return re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", console)


@pytest.mark.slow
def test_the_tutorial(project):
    """Type its commands and make its changes. The README shows the first of its audits too."""
    script = Path(shutil.copy(REPOSITORY / "docs/examples/tutorial/train.py", project.path))
    modules = {"pytest-ddp": "pytest_ddp", "pytest": "pytest"}
    blocks, outputs = re.compile(r"(?s)```(console|diff)\n(.*?)```"), {}
    for kind, text in blocks.findall((REPOSITORY / "docs/tutorial.md").read_text()):
        if kind == "diff":
            old, new = (re.sub(rf"(?m)^[{sign}].*\n|^.", "", text) for sign in "+-")
            assert script.read_text().count(old) == 1
            script.write_text(script.read_text().replace(old, new))
            continue
        for command, shown in sessions_in(text):
            program, *words = shlex.split(command)
            start = [sys.executable, "-m", modules[program]] if program in modules else [program]
            run = project.command(*start, *words)
            expect_lines(shown, outputs.setdefault(command, run.stdout))
            assert run.returncode == shown.startswith("error")
            assert not (project.path / "last.pt").exists()
    ((command, shown),) = sessions_in(blocks.search(PAGES[0].read_text())[2])
    expect_lines(shown, outputs[command])


def test_each_code_has_an_example():
    assert sorted(CODE_EXAMPLES) == sorted([*codes.ACCEPTABLE, *codes.FATAL])


@pytest.mark.slow
@pytest.mark.parametrize("code", CODE_EXAMPLES)
def test_example_of_a_code(run_of_codes, code):
    """Its test is parametrized by `fixed`. Unfixed it gives this finding, and no other."""
    run, (name,) = run_of_codes, re.findall(r"def (test_\w+)", CODE_EXAMPLES[code])
    results = {key: run[key] for key in run.results if key.startswith(f"{name}[")}
    assert {"False" in key for key in results} == {False, True}, run.output
    for key, result in results.items():
        assert result.outcome == ("failed" if "False" in key else "passed"), result.text
        shown = {known for known in CODE_EXAMPLES if f" [{known}]" in result.text}
        if code == "sigterm-disagreement":  # It quotes the diagnosis as its evidence.
            shown.discard(codes.UNMATCHED_CALL)
        assert shown == ({code} if "False" in key else set()), result.text


KILLED_TRANSFORMER = "examples/transformer/test_transformer.py::test_it_survives_a_kill"


@pytest.mark.slow
def test_the_example_files(project):
    """In a run of their own, since after Lightning each rank would import all of this suite."""
    shutil.copytree(REPOSITORY / "docs" / "examples", project.path / "examples")
    run = project.run("--ddp-strict", "--strict-markers", "--deselect", KILLED_TRANSFORMER)
    run.expect_all_passed()
    assert len(run.results) >= len(list(project.path.glob("examples/**/test_*.py")))


@pytest.mark.thorough
def test_the_worked_project_survives_a_kill(project):
    shutil.copytree(REPOSITORY / "docs" / "examples", project.path / "examples")
    project.run("--ddp-strict", KILLED_TRANSFORMER).expect("test_it_survives_a_kill", "passed")


def github_anchor(heading):
    return re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")


@pytest.mark.parametrize(
    "page",
    [*PAGES, REPOSITORY / "CHANGELOG.md", REPOSITORY / "CONTRIBUTING.md"],
    ids=lambda page: str(page.relative_to(REPOSITORY)),
)
def test_links(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text())
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [github_anchor(heading) for heading in headings]


def test_everything_public_is_documented(project):
    options = set(re.findall(r"--ddp-[a-z-]+", project.run("--help").output))
    cases = (REPOSITORY / "pytest_ddp" / "regressions").glob("test_*.py")
    names = [*pytest_ddp.__all__, *checks.__all__, *strategies.__all__, *trace.__all__, *options]
    names += [path.stem.removeprefix("test_") for path in cases]
    assert len(options) > 10
    assert [name for name in names if name not in MANUAL] == []


CHANGES = re.findall(
    r"^\| `(.*)` \| `(.*)` \| `(.*)` \|$",
    (REPOSITORY / "docs" / "worked-project.md").read_text(),
    re.MULTILINE,
)


@needs_gloo_average
@pytest.mark.thorough
@pytest.mark.parametrize(("old", "new", "phrase"), CHANGES, ids=[row[1] for row in CHANGES])
def test_the_worked_project_catches_each_change(project, old, new, phrase):
    folder = shutil.copytree(REPOSITORY / "docs" / "examples" / "transformer", project.path / "it")
    script = (folder / "train.py").read_text()
    assert script.count(old) == 1
    (folder / "train.py").write_text(script.replace(old, new))
    run = project.run("-x")
    assert any(phrase in result.text for result in run.results.values()), run.output


def test_the_worked_projects_page_shows_its_real_tests():
    shown = re.search(r"(?s)```py\n(.*?)```", (REPOSITORY / "docs/worked-project.md").read_text())
    assert shown[1] in (REPOSITORY / "docs/examples/transformer/test_transformer.py").read_text()
