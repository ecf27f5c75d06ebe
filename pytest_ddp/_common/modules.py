"""Which modules a folder on the import path provides."""

from pathlib import Path


def modules_in(folder: str | Path) -> set[str]:
    """Name the folder's modules and regular packages, which hide others of the same names."""
    packages = {path.parent.name for path in Path(folder).glob("*/__init__.py")}
    return packages | {path.stem for path in Path(folder).glob("*.py")}
