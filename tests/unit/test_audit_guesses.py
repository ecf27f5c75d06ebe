"""What the audit reads from a job's source and command line, before it tries that on the job."""

import shlex
from fnmatch import fnmatch

import pytest

from pytest_ddp._protocol.replies import RankOutcome
from pytest_ddp.checks.auditing import arguments
from pytest_ddp.checks.auditing.source import Option, Source, is_refusal


@pytest.fixture
def script(tmp_path):
    def write(text, name="train.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        return str(tmp_path / name)

    return write


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("p.add_argument('-b', '--batch', default=8)", Option("--batch", 8, aliases=("-b",))),
        ("p.add_argument('--n', default=-1)", Option("--n", -1)),
        ("p.add_argument('--n', default=N, action='store')", Option("--n")),
        ("p.add_argument('--n', help='h', choices=['a'])", Option("--n", text="'h' ['a']")),
        ("p.add_argument('--n', action='store_true')", Option("--n", takes_value=False)),
        ("p.add_argument('--n', action='store_const')", Option("--n", takes_value=False)),
        ("p.add_argument('--n', action=BooleanOptionalAction)", Option("--n", takes_value=False)),
        ("click.option('--n', 'name', is_flag=True)", Option("--n", takes_value=False)),
        ("click.option('--n', is_flag=False)", Option("--n")),
        ("option('--n/--no-n')", Option("--n", takes_value=False)),
        ("p.add_argument('data', 3, *names)", None),
        ("print('--n')", None),
        ("p.add_argument('--n'", None),
    ],
)
def test_the_options_that_a_script_declares(script, code, expected):
    assert Source([script(code), "/no/such/file.py"]).options == [expected] * bool(expected)


@pytest.mark.parametrize(
    ("code", "reads"),
    [("e.get('SLURM_PROCID')", True), ("e['SLURM_JOB_ID']", False), ("# SLURM_PROCID", False)],
)
def test_a_script_that_takes_its_rank_from_slurm(script, code, reads):
    assert Source([script(code)]).reads_slurm == reads


def test_a_name_finds_a_file_only_if_no_other_has_it():
    source = Source(["a/train.py", "a/train.py", "a/utils.py", "b/utils.py"])
    assert [source.find(name) for name in ("train.py", "utils.py")] == ["a/train.py", ""]


def raised(path, line, summary="ValueError"):
    frames = f'File "/job/main.py", line 1, in <module>\n  File "{path}", line {line}, in main'
    return RankOutcome(0, "failed", summary, details=frames)


@pytest.mark.parametrize(
    ("code", "is_on_purpose"),
    [
        ("assert batch % n == 0", True),
        ("assert tp_size == 2", True),
        ("assert group.size() >= 2", True),
        ("assert torch.cuda.device_count() > 1", True),
        ("if len(data) % n:\n    raise ValueError(\n        'no')", True),
        ("raise ValueError('needs 8 GPUs')", True),
        ("raise ValueError('the loss is NaN')", False),
        ("raise ValueError('the loss is %s' % loss)", False),
        ("assert accuracy > 0.5, f'only {accuracy}%'", False),
        ("assert logits.size() == labels.size()", False),
        ("assert world_size > 1\nshare = data[world_size]", False),
    ],
)
def test_a_script_refuses_a_launch_or_crashes(script, code, is_on_purpose):
    assert is_refusal(raised(script(code), code.count("\n") + 1)) == is_on_purpose


@pytest.mark.parametrize(
    ("code", "summary", "is_on_purpose"),
    [
        ("raise ValueError(text)", "the mesh needs 4 ranks", True),
        ("assert n % world_size", "a bad shape", False),
        ("native()", "the mesh needs 4 ranks", False),
    ],
)
def test_a_library_refuses_only_by_its_words(script, code, summary, is_on_purpose):
    assert is_refusal(raised(script(code, "site-packages/lib.py"), 1, summary)) == is_on_purpose


@pytest.mark.parametrize(
    ("summary", "origin", "is_on_purpose"),
    [
        ("exited with code 1", "", True),
        ("died of SIGSEGV", "", False),
        ("", "timeout", False),
        ("", "diagnosis", False),
    ],
)
def test_an_end_with_no_traceback(summary, origin, is_on_purpose):
    assert is_refusal(RankOutcome(0, "failed", summary, origin=origin)) == is_on_purpose


@pytest.mark.parametrize(
    ("words", "options", "expected"),
    [
        ("--batch-size 4", [], ["--batch-size @", "--batch-size 4"]),
        (
            "--seed=4 data.bs=4",
            [],
            ["--seed=4 data.bs=@", "--seed=4 data.bs=4", "--seed=@ data.bs=4"],
        ),
        ("-b 8", [Option("--batch", 4, aliases=("-b",))], ["-b 8", "-b @"]),
        ("--lr=1 4", [], ["--lr=1 4", "--lr=1 @"]),
        ("batch 8 --batch=x 8", [Option("--seed"), Option("--layers", 2)], ["batch 8 --batch=x 8"]),
        ("--batch 0", [], ["--batch 0"]),
        ("--batch {8/world_size} --n 4", [], ["--batch {8/world_size} --n 4"]),
        ("'{8 / world_size}' --n 4", [], ["{8 / world_size} --n 4"]),
        ("", [Option("--batch", 4), Option("--layers", 4)], ["--batch @", ""]),
        ("", [Option("--micro_batch")], ["--micro_batch @", ""]),
        ("", [Option("--batch-norm", None, False), Option("--batch-first", True)], [""]),
        ("", [Option("--batch-accum", 2), Option("--accumulate", 3)], ["", "--batch-accum @"]),
        *(
            ("", [Option(flag, 4)], [""])
            for flag in ("--eval-batch", "--batch-val", "--global_batch", "--batches", "--blocks")
        ),
    ],
)
def test_the_guesses_at_the_batch_size_in_their_order(words, options, expected):
    argv = ["train.py", *shlex.split(words)]
    guesses = arguments.batch_guesses(argv, options, rows=4, passes=2)
    commands = [" ".join(guess.command(argv, 16)[1:]) for guess in guesses]
    assert commands == [text.replace("@", "{16/world_size}") for text in expected]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([Option("--resume", None, False)], ["--resume: a"]),
        ([Option("--resume", "")], ["--resume @: a", "--resume @: b"]),
        (
            [Option("--resume", text="'auto'")],
            ["--resume auto: a", "--resume @: a", "--resume @: b"],
        ),
        (
            [Option(flag, None, False) for flag in ("--load", "--restore")],
            ["--restore: a", "--load: a"],
        ),
        ([Option("--resume-step", 0), Option("--no-resume"), Option("--checkpoint-dir")], []),
        ([Option("--continue"), Option("--restart", aliases=("-r",))], []),
    ],
)
def test_the_guesses_at_how_to_resume_in_their_order(options, expected):
    guesses = arguments.resume_guesses(["t.py", "--continue=1", "-r"], options, ["a", "b"])
    found = [f"{' '.join(own.arguments)}: {own.pattern}" for own in guesses]
    assert found == [text.replace("@", "{checkpoint}") for text in expected]


def test_a_flag_that_only_loads_may_be_for_fine_tuning():
    guesses = (arguments.ResumeGuess([flag], "") for flag in ("--resume", "--load"))
    assert [guess.says_resume for guess in guesses] == [True, False]


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ("best.pt model.pt s2.pt s10.pt last.pt", "last.pt s#.pt"),
        ("out/final.pt out/model.pt", "out/model.pt out/final.pt out"),
        ("c2/model.pt c2/optimizer.pt c4/model.pt", "c# c#/model.pt c#/optimizer.pt"),
        ("c2/model.pt c4/model.pt", "c#/model.pt c#"),
        ("v0/best.pt v0/last.pt", "v#/last.pt v#/best.pt v#"),
    ],
)
def test_the_patterns_for_checkpoints_in_their_order(paths, expected):
    assert arguments.checkpoint_patterns(paths.split()) == expected.replace("#", "*[0-9]").split()


def test_a_pattern_matches_its_series_and_no_temporary_name():
    (pattern,) = arguments.checkpoint_patterns(["[a]step-4"])
    assert [fnmatch(name, pattern) for name in ("[a]step-12", "[a]step-4.tmp")] == [True, False]


def test_a_word_that_the_script_compares_its_option_with_is_a_way_to_resume(tmp_path):
    script = 'parser.add_argument("--resume-from")\nif args.resume_from == "latest": pass'
    (path := tmp_path / "train.py").write_text(script)
    first, *_ = arguments.resume_guesses(["train.py"], Source([str(path)]).options, ["last.pt"])
    assert first.arguments == ["--resume-from", "latest"]
