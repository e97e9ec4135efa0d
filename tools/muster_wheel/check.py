"""The rules for a wheel that goes to other machines."""

import re
import subprocess
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

MAX_BYTES = 60_000_000
# Of the libraries that every manylinux system has, those that the programs may use.
LIBRARY = re.compile(r"(libc|libm|libdl|librt|libpthread|libresolv|libgcc_s|ld-linux[\w-]*)\.so\.\d")


def size_faults(wheel: Path) -> Iterator[str]:
    if (size := wheel.stat().st_size) >= MAX_BYTES:
        yield f"it has {size / 1e6:.1f} MB, and must stay under {MAX_BYTES / 1e6:.0f} MB"


def platform_faults(wheel: Path) -> Iterator[str]:
    """Holds every program against a manylinux tag. maturin chooses the tag, but does not look at the nats-server."""
    tag = re.search(r"manylinux_2_(\d+)_", wheel.name)
    if tag is None:
        return
    with zipfile.ZipFile(wheel) as archive, tempfile.TemporaryDirectory() as work:
        for name in archive.namelist():
            content = archive.read(name)
            if not content.startswith(b"\x7fELF"):
                continue
            program = Path(work, "program")
            program.write_bytes(content)
            needs = subprocess.check_output(["readelf", "--wide", "--dynamic", "--version-info", program], text=True)
            glibc = max(map(int, re.findall(r"GLIBC_2\.(\d+)", needs)), default=0)
            if glibc > int(tag[1]):
                yield f"{name} needs glibc 2.{glibc}, and the wheel's tag promises 2.{tag[1]}"
            for library in re.findall(r"\(NEEDED\).*\[(.*)\]", needs):
                if not LIBRARY.fullmatch(library):
                    yield f"{name} needs {library}, which not every system has"
