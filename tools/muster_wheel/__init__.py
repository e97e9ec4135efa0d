"""The build backend that pip calls: maturin's, after `data` has put together the files that Cargo does not build.

`__main__` is `make wheel`, which builds a wheel for other machines too, and holds it to the rules of `check`.
"""

from collections.abc import Mapping
from typing import Any

import maturin

from . import data

get_requires_for_build_wheel = maturin.get_requires_for_build_wheel


class UnsupportedOperation(Exception):
    """The name by which a frontend knows that there is no source distribution."""


def build_wheel(
    wheel_directory: str, config_settings: Mapping[str, Any] | None = None, metadata_directory: str | None = None
) -> str:
    # This wheel is for the machine that builds it, where Muster can also use a nats-server that is installed.
    data.prepare(needs_server=False)
    return str(maturin.build_wheel(wheel_directory, config_settings, metadata_directory))


def build_sdist(sdist_directory: str, config_settings: Mapping[str, Any] | None = None) -> str:
    raise UnsupportedOperation("Muster has no source distribution; build the wheel from a checkout or a git URL")
