"""The versions of a framework that an integration takes are those of its extra."""

import re
from pathlib import Path

import pytest
import tomllib

from muster.integrations._versions import require

SDK = Path(__file__).parents[1]


def test_a_framework_that_is_missing_or_too_old_is_refused_and_a_newer_one_gets_a_warning():
    with pytest.raises(ModuleNotFoundError, match=r"not installed.*muster-agents\[x\]"):
        require("no-such-framework", extra="x", oldest=(1,), below=(2,))
    with pytest.raises(ImportError, match="pytest>=1000,<1001"):
        require("pytest", extra="x", oldest=(1000,), below=(1001,))
    with pytest.warns(RuntimeWarning, match="has not been tested"):
        require("pytest", extra="x", oldest=(1,), below=(2,))


@pytest.mark.parametrize("extra", ["pydantic-ai", "langgraph", "openai-agents"])
def test_the_check_the_extra_and_the_oldest_tested_version_agree(extra):
    source = (SDK / "muster/integrations" / extra.replace("-", "_") / "__init__.py").read_text()
    name, *bounds = re.search(r'require\("(.*?)".*oldest=\((.*?)\), below=\((.*?)\)', source).groups()
    oldest, below = (bound.replace(", ", ".") for bound in bounds)
    extras = tomllib.loads((SDK / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert extras[extra] == [f"{name}>={oldest},<{below}"]
    assert re.search(rf"^{name}(\[.*\])?=={oldest}(\.0)?$", (SDK / "tests/frameworks/oldest.txt").read_text(), re.M)
