"""Describing everything that a release promises, as data.

When a release is made, `python tests/released/interface.py > tests/released/VERSION.json` records
it. The tests beside this file then hold every later commit to each such record.
"""

import ast
import dataclasses
import dis
import hashlib
import importlib
import inspect
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

PACKAGES = ("pytest_ddp", "pytest_ddp.checks", "pytest_ddp.strategies")
#: A Python block of the manual. After `<!-- fails -->`, the report that it must give follows.
EXAMPLE = re.compile(r"(<!-- fails -->\n)?```python\n(.*?)```(?(1).*?```text\n(.*?)```)", re.DOTALL)


def exported_names():
    """Map each exported name, and each public member of an exported class, to its parameters.

    What cannot be called has None for its parameters.
    """
    found = {}
    for package in map(importlib.import_module, PACKAGES):
        for name in package.__all__:
            value = getattr(package, name)
            found[f"{package.__name__}.{name}"] = parameters_of(value)
            for member in _public_members(value) if inspect.isclass(value) else ():
                attribute = getattr(value, member, None)
                parameters = parameters_of(attribute) if inspect.isroutine(attribute) else None
                found[f"{package.__name__}.{name}.{member}"] = parameters
    return found


def command_line():
    """Return the options, ini keys, marker arguments and fixtures that pytest shows to a user."""
    usage, markers, fixtures = (_ask_pytest(flag) for flag in ("--help", "--markers", "--fixtures"))
    scopes = re.findall(r"^(\w+)(?: \[(\w+) scope\])? -- .*pytest_ddp/", fixtures, re.MULTILINE)
    return {
        "options": sorted(set(re.findall(r"^  (--ddp-[a-z-]+=?)", usage, re.MULTILINE))),
        "ini keys": sorted(re.findall(r"^  (ddp_\w+ \(\w+\))", usage, re.MULTILINE)),
        "marker arguments": sorted(
            f"{marker}({argument}=)"
            for marker, arguments in re.findall(r"@pytest\.mark\.(ddp\w*)\((.*?)\)", markers)
            for argument in re.findall(r"(\w+)=", arguments)
        ),
        "fixtures": sorted(f"{name} ({scope or 'function'})" for name, scope in scopes),
    }


def manual_examples(pages):
    """Map a fingerprint of each example on these pages to its page and its first test."""
    return {
        _fingerprint(found[2] + (found[3] or "")): f"{page.name}: {_first_test(found[2])}"
        for page in pages
        for found in EXAMPLE.finditer(page.read_text())
    }


def example_files(paths):
    """Map a fingerprint of each file's code, without its docstrings and comments, to its name."""
    return {_fingerprint(_code_only(path.read_text())): path.name for path in paths}


def manual_pages(root):
    return [root / "README.md", *sorted(root.glob("docs/*.md"))]


def example_paths(root):
    """Leave out the model that the regression cases share, to which new cases add."""
    cases = (path for path in root.glob("pytest_ddp/regressions/*.py") if path.stem != "training")
    return sorted([*root.glob("docs/examples/*.py"), *cases])


def parameters_of(function):
    return [
        [each.name, each.kind.name, None if each.default is each.empty else _shown(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def _shown(default):
    return default.__name__ if callable(default) else re.sub(r" at 0x\w+", "", repr(default))


def _public_members(cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("pytest_ddp")]
    names = {name for base in own for name in vars(base)}
    if dataclasses.is_dataclass(cls):
        names |= {field.name for field in dataclasses.fields(cls)}
    if inspect.isfunction(cls.__init__):
        steps = dis.get_instructions(cls.__init__)
        names |= {step.argval for step in steps if step.opname == "STORE_ATTR"}
    return sorted(name for name in names if not name.startswith("_"))


def _ask_pytest(flag):
    plugins, environ = (
        ["-p", "pytest_ddp.plugin"],
        os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
    )
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "pytest", *plugins, "--color=no", "-v", flag]
        return subprocess.check_output(command, cwd=folder, env=environ, text=True, timeout=120)


def _first_test(code):
    return re.search(r"def (test_\w+)", code)[1]


def _code_only(source):
    """Leave out the words, and the range of releases that a case has been confirmed on."""
    source = re.sub(r'affected="[^"]*"', "affected=...", source)
    docstrings = {
        number
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        for number in range(node.lineno, node.end_lineno + 1)
    }
    lines = [line for n, line in enumerate(source.splitlines(), 1) if n not in docstrings]
    return "\n".join(line for line in lines if line.strip() and not line.strip().startswith("#"))


def _fingerprint(text):
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _record():
    root = Path(importlib.import_module("pytest_ddp").__file__).parent.parent
    return {
        "names": exported_names(),
        "command line": command_line(),
        "manual examples": manual_examples(manual_pages(root)),
        "example files": example_files(example_paths(root)),
    }


def _as_json(record):
    """Write one entry to a line, so that a reader can search the record."""
    sections = []
    for title, entries in record.items():
        lines = (f"    {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        sections.append(f"  {json.dumps(title)}: {{\n" + ",\n".join(lines) + "\n  }")
    return "{\n" + ",\n".join(sections) + "\n}"


if __name__ == "__main__":
    print(_as_json(_record()))
