"""`pytest-ddp audit` around an audit that is a stand-in: its options, its output and its files."""

import json
import math
import re
import runpy
import shlex
import shutil
import signal
import subprocess
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest

from pytest_ddp._cli import page, session
from pytest_ddp._cli.main import main
from pytest_ddp._pytest import annotations
from pytest_ddp._rules.recording import Collector, Ending, Recording
from pytest_ddp.checks.auditing.main import chosen_checks
from pytest_ddp.checks.auditing.report import CHECKS, AuditReport, Entry, Plot
from pytest_ddp.trace import Finding

MARKUP = "[bold]<b id=job>'\"$title&amp;"


class Command:
    """Calls `main`. The audit finds the `entries`, and its request is kept."""

    def __init__(self, capsys):
        self._capsys, self.entries, self.request = capsys, [], None

    def audit(self, request, listener, *, wants_timeline):
        self.request, report = request, AuditReport(request.options.strict)
        entries = [replace(own, finding=listener.reworded(own.finding)) for own in self.entries]
        for entry in filter(report.add, entries):
            listener.found(entry)
        listener.running("run", "the first run", 7)
        report.conclude("run", "tried")
        report.conclude("preemption", f"give resume= {MARKUP}", is_checked=False)
        return report

    def __call__(self, words):
        try:
            code = main(["audit", *shlex.split(words)])
        except SystemExit as ending:
            code = ending.code
        self.out, self.err = self._capsys.readouterr()
        return code


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("GITHUB_ACTIONS", "GITHUB_WORKSPACE", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    Path("src").mkdir()
    for name in ("train.py", "src/2-train.py"):
        Path(name).write_text(f"import torch\nstep()  # {MARKUP}\n")
    monkeypatch.setattr(session, "audit", (command := Command(capsys)).audit)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    yield command
    for number, handler in handlers.items():
        signal.signal(number, handler)


def entry(message="it is wrong", **parts):
    finding = Finding("job-fails", message, where="train.py:2", **parts)
    return Entry(finding, "run", "pytest-ddp audit train.py", "train.py")


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "give it a script"),
        ("trian.py", "no script at 'trian.py'"),
        ("-m a/b", "a module's name"),
        ("--cwd nowhere train.py", "no folder"),
        ("--step 3 train.py", "unrecognized arguments: --step"),
        ("--steps", "expected one argument"),
        ("--steps train.py", "invalid int value"),
        ("--steps 0 train.py", "steps"),
        ("--world-size 1 train.py", "at least 2"),
        ("--world-size 3 train.py {8/world_size}", "no whole number"),
        ("--world-size 2 --nodes 3 train.py", "nodes"),
        ("--nodes 2 python train.py", "runs on one node"),
        ("--device tpu train.py", "'tpu'"),
        ("--env A train.py", "NAME=VALUE"),
        ("--only synk train.py", "'sync'"),
        ("--only sync --skip sync train.py", "no check left"),
        ("--rtol -1 train.py", "--rtol must be"),
        ("--order x train.py", "--order"),
        ("--resume {checkpoint} train.py", "needs a pattern"),
        ("torchrun --nproc-per-nodes 2 train.py", "unrecognized arguments"),
        ("--json train.py train.py", "--json would replace 'train.py'"),
        ("--html train.py train.py", "--html would replace 'train.py'"),
        ("--write-test train.py train.py", "--write-test would replace 'train.py'"),
        ("--html src train.py", "cannot write"),
        ("--html train.py/page train.py", "cannot write"),
        pytest.param(f"--html {'a' * 300} train.py", "cannot write", id="a long name"),
        ("--json a --html b --write-test src/../a train.py", "--json and --write-test name one"),
    ],
)
def test_a_wrong_call_says_why_and_runs_and_changes_nothing(command, words, message):
    before = files()
    assert command(words) == 2
    assert message in command.err
    assert (command.request, files()) == (None, before)


@pytest.mark.parametrize(
    ("words", "marker"),
    [
        ("train.py", {"world_size": 2}),
        ("--nodes 3 train.py", {"world_size": 3, "nodes": 3}),
        ("torchrun --nnodes 8 --nproc-per-node 8 train.py", {"world_size": 8, "nodes": 2}),
        ("--world-size=3 --nodes 1 torchrun --nnodes 2 train.py", {"world_size": 3}),
        ("--no-shared-disk train.py", {"world_size": 2, "shared_disk": False}),
        (
            "--accept flaky, --accept same-order train.py",
            {"world_size": 2, "accept": ["flaky", "same-order"]},
        ),
    ],
)
def test_the_launch_that_is_asked_for(command, words, marker):
    assert command(words) == 0
    assert command.request.marker == marker
    assert ("Using 8 ranks in place of 64" in command.out) == ("--nnodes 8" in words)


def test_options_end_where_the_command_begins(command):
    command(
        "--resume '--from \"a b\"' --resume -r --env A=1=2 --skip sync,rng -- A=0 train.py --strict"
    )
    job, options = command.request.job, command.request.options
    assert (job.command, job.environ) == (["train.py", "--strict"], {"A": "1=2"})
    assert job.resume == ["--from", "a b", "-r"]
    assert (options.strict, set(CHECKS) - set(options.checks)) == (False, {"sync", "rng"})


@pytest.mark.parametrize(
    ("severity", "option", "code"),
    [("error", "", 1), ("warning", "", 0), ("warning", "--strict", 1)],
)
def test_the_exit_code_and_the_annotation_follow_the_severity(
    command, monkeypatch, severity, option, code
):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    command.entries = [entry("50% off", severity=severity, details="a\nb")]
    assert command(f"{option} train.py") == code
    start = f"::{'error' if code else 'warning'} file=train.py,line=2,title=job-fails::"
    assert command.out.splitlines()[-1].startswith(f"{start}{severity}: 50%25 off")
    assert "%0Aa%0Ab%0AReplay" in command.out


def test_an_interrupted_audit_has_no_verdict(command, monkeypatch):
    monkeypatch.setattr(session, "audit", lambda *_, **__: signal.raise_signal(signal.SIGTERM))
    assert command("--json out.json train.py") == 130
    assert ("without a verdict" in command.err, Path("out.json").exists()) == (True, False)


def test_the_terminal_shows_a_jobs_text_as_text_and_names_its_own_options(command):
    text = f"{MARKUP} \x1b[2J \udcff steps= "
    command.entries = [entry(text, details=text, remedy="name it in ignore=, or set steps=3")]
    command("train.py")
    assert command.out.count(f"{MARKUP} ?[2J \\udcff steps= ") == 2
    assert f"  2 | step()  # {MARKUP}\n" in command.out
    assert "Remedy: name it in --ignore, or set steps=3." in command.out
    assert f"\npreemption  not checked  give --resume {MARKUP}\n" in command.out
    assert "1 error and no warnings, from 1 of 2 checks" in command.out
    assert "::" not in command.out
    assert command.err == "run: the first run; about 10 s left\n"


def test_json_on_standard_output_is_alone_there(command):
    command.entries = [entry(MARKUP)]
    command("--json - train.py")
    assert [found["message"] for found in json.loads(command.out)["findings"]] == [MARKUP]
    assert MARKUP in command.err


def test_a_later_audit_replaces_its_reports_and_keeps_its_test(command):
    words = "--json out/a.json --html out/a.html --write-test out/test_a.py train.py"
    assert command(words) == 0
    with Path("out/test_a.py").open("a") as file:
        file.write("# An edit.\n")
    before, command.entries = files(), [entry("\udcff")]
    assert command(words) == 1
    assert {own.name for own, data in files().items() if before[own] != data} == {
        "a.json",
        "a.html",
    }
    assert "Left out/test_a.py as it is" in command.out


CALLS = [
    "train.py",
    "--only sync,data --strict --rtol 0 --ignore 'a.*' python -m package.train",
    "--cwd src --skip orders --timeout 1e20 --rtol inf srun -N2 -n4 python 2-train.py",
    "--checkpoint 'out/*.pt' --resume '--from {checkpoint}' --steps 4 --no-shared-disk train.py",
    "--accept same-dropout,same-order,same-noise --local-parameters head --device virtual "
    "--skip odd-ranks,nodes,srun,orders,world-sizes,preemption,wandb --ignore time "
    f"A={'a' * 40} B={'b' * 40} torchrun --nproc-per-node 4 train.py {'--layers=2 ' * 9}",
    shlex.join(["train.py", MARKUP, '{"a": 1}', "it's", '"""\n\\', "é\udcff"]),
]


@pytest.mark.parametrize("words", CALLS, ids=range(len(CALLS)))
def test_the_written_test_makes_the_same_audit(command, monkeypatch, words):
    assert command(f"--write-test tests/test_it.py {words}") == 0
    request, calls = command.request, []
    monkeypatch.setattr("pytest_ddp.checks.audit", lambda _, job, **more: calls.append((job, more)))
    (test,) = (v for k, v in runpy.run_path("tests/test_it.py").items() if k.startswith("test_"))
    test(None)
    ((job, more),) = calls
    assert test.pytestmark[0].kwargs == request.marker
    assert job.cwd.samefile(request.job.cwd or ".")
    assert vars(job) | {"cwd": request.job.cwd} == vars(request.job)
    checks = chosen_checks(more.get("only", ()), more.get("skip", ()))
    rest = more.get("strict", False), more.get("rtol"), more.get("ignore", [])
    assert type(request.options)(checks, "only" in more, *rest) == request.options


@pytest.mark.skipif(not shutil.which("ruff"), reason="needs ruff")
@pytest.mark.parametrize(
    "tool", ["check --extend-select=B,I,PT,UP", "format --diff", "format --diff --line-length=120"]
)
def test_ruff_has_nothing_to_say_of_the_written_tests(command, tool):
    for number, words in enumerate(CALLS):
        assert command(f"--write-test tests/test_{number}.py {words}") == 0
    words = ["ruff", *tool.split(), "--isolated", "--no-cache", "tests"]
    result = subprocess.run(words, capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stdout + result.stderr


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.text, self.attributes = "", []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.attributes += attrs

    def handle_data(self, data):
        self.text += data


def test_the_page_shows_a_jobs_text_as_text(command):
    ending = Ending("finished", "finished", None, 0.0, False)
    recording = Recording(
        Collector.for_timeline(1, is_for_page=True).copy(), {0: ending}, set(), False
    )
    finding = Finding(
        MARKUP, MARKUP, details=MARKUP, cause=MARKUP, remedy=MARKUP, where=f"{MARKUP}:2"
    )
    plot = Plot(MARKUP, {MARKUP: {1: 1.0}, "other": {1: 2.0}})
    found = Entry(finding, "run", MARKUP, str(Path("train.py").absolute()), None, recording, [plot])
    found.echoes = [entry(MARKUP)]
    report = AuditReport(False, [], [found], [MARKUP], recording)
    report.conclude("sync", MARKUP)
    shown = Page(page.render(report, MARKUP))
    frames = [Page(value) for name, value in shown.attributes if name == "srcdoc"]
    assert (shown.text.count(MARKUP), len(frames)) == (15, 2)
    for each in (shown, *frames):
        assert ("id", "job") not in each.attributes
        assert not {"src", "href"} & dict(each.attributes).keys()


@pytest.mark.parametrize(
    ("values", "step", "parting"),
    [
        ([1, 2, 3], 2, None),
        ([1, 2.0001, 3.0004], None, 3),
        ([9, 2, 9], None, 1),
        ([9, 2, 9], 2, 3),
        ([1, math.nan, math.inf], None, 2),
    ],
)
def test_a_plot_marks_only_a_step_in_which_its_lines_differ(values, step, parting):
    found = entry(step=step)
    found.plots = [Plot("loss", {"a": {1: 1, 2: 2, 3: 3}, "b": dict(enumerate(values, 1))})]
    html = page.render(AuditReport(entries=[found]), "")
    assert re.findall(r"they part in step (\d)", html) == [str(parting)] * bool(parting)
    assert (html.count("<polyline"), re.search(r"\b(nan|inf)\b", html)) == (2, None)


@pytest.mark.parametrize("lines", [{"a": {1: 1.0}}, {"a": {1: 1.0}, "b": {1: math.nan}}])
def test_a_page_leaves_out_what_it_has_no_data_for(lines):
    found = Entry(Finding("c", "m"), "run", plots=[Plot("loss", lines)])
    html = page.render(AuditReport(entries=[found]), "")
    assert not re.search("<svg|<pre|Timeline", html)


def test_the_ticks_of_a_narrow_axis_differ():
    found = entry()
    found.plots = [Plot("loss", {"a": {1: 10.811}, "b": {1: 10.813}})]
    html = page.render(AuditReport(entries=[found]), "")
    assert re.findall(r'"end">([^<]*)', html) == ["10.811", "10.812", "10.813"]


@pytest.fixture
def annotated(tmp_path, monkeypatch):
    """Return a function from the text of two equal reports to their annotations."""
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path))
    names = "t/near.py a/near.py a,b/one.py .venv/one.py site-packages/one.py a/two.py b/two.py"
    for path in map(tmp_path.joinpath, names.split()):
        path.parent.mkdir(exist_ok=True)
        path.touch()

    def of(text, outcome="failed"):
        report = pytest.TestReport("id", ("t/test.py", 4, "test"), {}, outcome, text, "call")
        return list(annotations.of_failures([report, report, "a warning"], tmp_path))

    return of


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "E   AssertionError: at near.py:3 [c-d]",
            ["error file=t/near.py,line=3,title=c-d::at near.py:3"],
        ),
        ("two.py:1 one.py:2 [c]", ["error file=a%2Cb/one.py,line=2,title=c::two.py:1 one.py:2"]),
        ("E   warning: 5% [c]", ["warning file=t/test.py,line=5,title=c::5%25"]),
        (
            "E   Failed: a [c]\nE   \nE   b [d]\nE   Remedy: do.",
            [
                "error file=t/test.py,line=5,title=c::a",
                "error file=t/test.py,line=5,title=d::b%0ARemedy: do.",
            ],
        ),
        (
            "def f():\n    x = [a]\n>   assert y == [a]\nE   assert x == [a]\nE    +  f [a]",
            [],
        ),
    ],
)
def test_the_annotations_of_a_failed_test(annotated, text, expected):
    assert annotated(text) == [f"::{line}" for line in expected]


def test_only_a_failure_on_github_is_annotated(annotated, monkeypatch):
    assert annotated("a [c]", "skipped") == []
    monkeypatch.delenv("GITHUB_ACTIONS")
    assert annotated("a [c]") == []


def test_no_text_ends_an_annotation_and_a_linked_workspace_is_seen_through(tmp_path, monkeypatch):
    (link := tmp_path / "link").symlink_to(tmp_path)
    monkeypatch.setenv("GITHUB_WORKSPACE", str(link))
    line = annotations.command("error", "a::b,c", "d\r\n::e", str(link / "t.py"), 1)
    assert line == "::error file=t.py,line=1,title=a%3A%3Ab%2Cc::d%0D%0A::e"
