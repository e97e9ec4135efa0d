"""Refuses a framework that is missing, or whose version is outside the tested range."""

import re
from importlib import metadata

Version = tuple[int, ...]


def require(distribution: str, *, extra: str, oldest: Version, below: Version) -> None:
    """Call it before importing the framework. The range must be that of the extra in pyproject.toml."""
    needed = f"Muster's integration needs {distribution}>={dotted(oldest)},<{dotted(below)}"
    remedy = f"install the extra `{extra}`, as with `pip install 'muster-agents[{extra}]'`"
    try:
        installed = metadata.version(distribution)
    except metadata.PackageNotFoundError:
        raise ModuleNotFoundError(f"{needed}, which is not installed; {remedy}", name=distribution) from None
    if not oldest <= release(installed) < below:
        raise ImportError(f"{needed}, and {installed} is installed; {remedy}", name=distribution)


def release(version: str) -> Version:
    """The numbers before any suffix: (2, 85, 0) for "2.85.0rc1"."""
    numbers = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, numbers[0].split("."))) if numbers else ()


def dotted(version: Version) -> str:
    return ".".join(map(str, version))
