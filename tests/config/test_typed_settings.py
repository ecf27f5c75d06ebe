"""Settings as people type them, in each kind of file. No process is started."""

from dataclasses import replace

import pytest
from _pytest.config import _prepareconfig
from harness import REPOSITORY

from pytest_ddp._config import options
from pytest_ddp._config.keys import OPTIONS
from pytest_ddp._config.settings import MARKER_ARGUMENTS

pytestmark = pytest.mark.filterwarnings("error")

needs_pytest_9 = pytest.mark.skipif(pytest.version_tuple < (9,), reason="new in pytest 9")
INI_FILES = [("pytest.ini", "[pytest]"), ("tox.ini", "[pytest]"), ("setup.cfg", "[tool:pytest]")]
TOML_FILES = [
    ("pyproject.toml", "[tool.pytest.ini_options]"),
    pytest.param("pyproject.toml", "[tool.pytest]", marks=needs_pytest_9),
    pytest.param("pytest.toml", "[pytest]", marks=needs_pytest_9),
]


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Return the options that a file and a command line give, in a run from a subfolder."""
    (tmp_path / "tests").mkdir()
    monkeypatch.chdir(tmp_path / "tests")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)

    def read(text, *args, name="pytest.ini", header="[pytest]"):
        (tmp_path / name).write_text(f"{header}\n{text}\n")
        config = _prepareconfig(["-s", "-p", "pytest_ddp.plugin", *args])
        try:
            options.read(config)
            return config.stash[OPTIONS]
        finally:
            config._ensure_unconfigure()

    return read


@pytest.mark.parametrize(("name", "header"), INI_FILES + TOML_FILES)
def test_one_text_means_the_same_in_every_file(read, tmp_path, name, header):
    text = """
ddp_world_size = [1, 3]  # not 2
ddp_backend = ["gloo", 'nccl',]
ddp_timeout = 30 # it's "enough"
ddp_gpu_wait = "2m"
ddp_node_wait = 1.5
ddp_debug_rank = 0
ddp_device = ""
ddp_fresh = true  # always
ddp_strict = "yes"
ddp_explore = 0
ddp_releases = 1
ddp_timeline = false
ddp_lease_dir = "my #1 ; leases"  # shared
ddp_release_cache = ['old']
"""
    assert read(text, name=name, header=header) == replace(
        read("", name=name, header=header),
        world_sizes=(1, 3),
        driven_sizes=(1, 3),
        backends=("gloo", "nccl"),
        timeout=30,
        gpu_wait=120,
        node_wait=1.5,
        debug_rank=0,
        fresh=True,
        strict=True,
        releases=True,
        lease_dir=str(tmp_path / "my #1 ; leases"),
        release_cache=str(tmp_path / "old"),
    )


@pytest.mark.parametrize("sizes", ['"1, 3"', "'1', '3'", "(1, 3)", "1 3 ; two", "\n  1  # a\n  3"])
def test_lists_in_an_ini_file(read, sizes):
    assert read(f"ddp_world_size = {sizes}").world_sizes == (1, 3)


@pytest.mark.parametrize("word", ["", "False", "off", "no  # later", "None", '""', "0"])
def test_words_that_name_no_folder(read, word):
    keys = ("ddp_timeline", "ddp_lease_dir", "ddp_release_cache")
    assert read("\n".join(f"{key} = {word}" for key in keys)) == read("")


def test_folders(read, tmp_path, monkeypatch):
    monkeypatch.setenv("JOB", "7")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert read("ddp_timeline = '~/$JOB'").timeline == str(tmp_path / "7")
    assert read("ddp_timeline = al's#1  # al's").timeline == str(tmp_path / "al's#1")
    assert read("ddp_timeline = ./false").timeline == str(tmp_path / "false")
    assert read("ddp_timeline = a", "--ddp-timeline=b #2").timeline == str(tmp_path / "tests/b #2")
    assert read("ddp_timeline = a", "-oddp_timeline=b #2").timeline == str(tmp_path / "b #2")
    assert read("ddp_timeline = a", "--ddp-timeline=off").timeline == ""


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("ddp_timeline = true", "ddp_timeline must be the path of one folder, got 'true'"),
        ("ddp_release_cache = [a, b]", "ddp_release_cache must be the path of one folder"),
        ("ddp_releases = maybe", "ddp_releases must be true or false, got 'maybe'"),
        ("ddp_world_size = []", "ddp_world_size must be a whole number"),
        ("ddp_timeline = '$DDP_NOT_SET/pages'", "DDP_NOT_SET is not set"),
        ("ddp_timeline = {path = 'x'}", "must be the path of one folder"),
        ("ddp_timeout = [1, 2]", "ddp_timeout must be a number of seconds"),
    ],
)
def test_what_is_refused(read, line, message):
    with pytest.raises(pytest.UsageError, match=message):
        read(line)


@pytest.mark.parametrize(
    "codes",
    [
        "same-samples same-dropout",
        "same-samples, Same-Dropout  # both are known",
        "[same-samples] [same-dropout]",
        """["same-samples", 'same-dropout',]""",
        "(same-samples, same-dropout)",
        "\n  same-samples  # ours\n  ; same-order\n  same-dropout",
        '[\n  "same-samples",\n  "same-dropout",\n  ]',
    ],
)
def test_codes_to_accept_in_an_ini_file(read, codes):
    assert read(f"ddp_accept = {codes}").accept == ("same-samples", "same-dropout")


@pytest.mark.parametrize(("name", "header"), TOML_FILES)
@pytest.mark.parametrize("codes", ['["same-samples", "same-order"]', '"same-samples, same-order"'])
def test_codes_to_accept_in_toml(read, name, header, codes):
    accepted = read(f"ddp_accept = {codes}", name=name, header=header).accept
    assert accepted == ("same-samples", "same-order")


def test_codes_to_accept_add_up(read):
    given = ["--ddp-accept=same-order,unchecked", "--ddp-accept", "['same-noise']", "--ddp-accept="]
    accepted = read("ddp_accept = same-samples", *given).accept
    assert accepted == ("same-samples", "same-order", "unchecked", "same-noise")
    assert read("ddp_accept = []").accept == read("").accept == ()


def test_the_manual_lists_every_setting():
    manual = (REPOSITORY / "docs" / "reference.md").read_text()
    assert [name for name in MARKER_ARGUMENTS if f"`{name}`" not in manual] == []
    assert [name for name in options._OPTIONS if f"`--ddp-{name}" not in manual] == []
