"""A library that looks at the script's output as it loads must see it in every launch."""

import pytest

SETUPS = {
    "transformers": "sys.stderr = sys.stdout",
    "lightning.pytorch": "logging.basicConfig(stream=sys.stdout)",
}


@pytest.mark.parametrize("library", SETUPS)
def test_a_library_logs_to_where_the_script_has_sent_its_output(ddp_group, tmp_path, library):
    pytest.importorskip(library)
    (tmp_path / "train.py").write_text(
        f"import logging, sys, torch\n{SETUPS[library]}\nimport {library}\n"
        f"logging.getLogger({library!r}).warning('hello')\n"
    )
    for _ in range(2):
        (result,) = ddp_group.using(world_size=1).run_script("train.py", cwd=tmp_path)
        assert "hello" in result.stdout
