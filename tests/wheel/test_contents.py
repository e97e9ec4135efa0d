"""What is in the wheel, and the rules of its build."""

import hashlib
import os
import zipfile

import pytest
import tomllib
from container import SOURCE
from muster_wheel import check, nats_server
from muster_wheel.debian import Unavailable


def read_toml(path):
    return tomllib.loads((SOURCE / path).read_text())


def test_the_wheel_and_the_sdk_alone_are_one_package():
    whole = read_toml("pyproject.toml")["project"]
    del whole["readme"], whole["license-files"]
    assert whole == read_toml("sdk/python/pyproject.toml")["project"]
    crate = read_toml("Cargo.toml")["package"]
    for key in ["name", "version", "description", "license"]:
        assert whole[key] == crate[key]


def test_it_has_every_program_and_the_whole_sdk(wheel, source):
    names = zipfile.ZipFile(wheel).namelist()
    programs = {name.rpartition("/")[2] for name in names if ".data/scripts/" in name}
    assert programs == {program["name"] for program in read_toml("Cargo.toml")["bin"]} | {"muster-probe"}
    sdk = source / "sdk/python"
    files = {str(file.relative_to(sdk)) for file in (sdk / "muster").rglob("*") if file.is_file()}
    assert {name for name in names if not name.startswith("muster_agents-")} == files


def test_the_server_comes_with_its_licence_and_its_origin(wheel):
    archive = zipfile.ZipFile(wheel)
    data = {name.partition(".data/data/")[2]: archive.read(name) for name in archive.namelist()}
    assert b"Apache License" in data["share/doc/muster/nats-server/LICENSE"]
    digest = hashlib.sha256(data["libexec/muster/nats-server"]).hexdigest()
    assert digest in data["share/doc/muster/nats-server/ORIGIN"].decode()


def test_its_size(wheel):
    assert os.environ.get("PROFILE") == "dev" or wheel.stat().st_size < 60_000_000


def test_the_build_refuses_a_wheel_of_60_mb(tmp_path):
    wheel = tmp_path / "large.whl"
    wheel.touch()
    for size, faults in [(59_999_999, 0), (60_000_000, 1)]:
        os.truncate(wheel, size)
        assert len(list(check.size_faults(wheel))) == faults


def test_the_build_refuses_a_tag_that_promises_too_much(wheel, tmp_path):
    assert "manylinux_2_" in wheel.name
    assert list(check.platform_faults(wheel)) == []
    older = tmp_path / "muster_agents-0-py3-none-manylinux_2_5_x86_64.whl"
    older.symlink_to(wheel)
    assert any("/muster-leader needs glibc" in fault for fault in check.platform_faults(older))


def test_a_builder_can_supply_the_server(tmp_path):
    program = tmp_path / "nats-server"
    with pytest.raises(Unavailable, match="cannot run"):
        nats_server.supplied(program)
    program.touch(0o755)
    for says, error in [("hello", "is not nats-server"), ("nats-server: v2.9.10", "2.10 or later")]:
        program.write_text(f"#!/bin/sh\necho '{says}'\n")
        with pytest.raises(Unavailable, match=error):
            nats_server.supplied(program)
    program.write_text("#!/bin/sh\necho 'nats-server: v2.12.1'\n")
    with pytest.raises(Unavailable, match="LICENSE"):
        nats_server.supplied(program)
    (tmp_path / "LICENSE").write_text("the licence")
    server = nats_server.supplied(program)
    assert (server.program, server.notices["LICENSE"]) == (program.read_bytes(), b"the licence")
    assert b"nats-server 2.12.1" in server.notices["ORIGIN"]
