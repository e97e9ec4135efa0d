"""Refuses a framework that is missing or too old, and warns of one that is newer than any tested.

The integrations wrap private parts of their frameworks, so the extras allow only the versions that have been tested.
"""

import re
import warnings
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
    if release(installed) < oldest:
        raise ImportError(f"{needed}, and {installed} is installed; {remedy}", name=distribution)
    if release(installed) >= below:
        risk = "so a crash may repeat calls that had finished"
        warnings.warn(f"{needed}, and {installed} has not been tested, {risk}; {remedy}", RuntimeWarning, stacklevel=2)


def release(version: str) -> Version:
    """The numbers before any suffix: (2, 85, 0) for "2.85.0rc1"."""
    numbers = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, numbers[0].split("."))) if numbers else ()


def dotted(version: Version) -> str:
    return ".".join(map(str, version))
