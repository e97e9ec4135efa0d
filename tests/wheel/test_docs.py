"""The tutorial and the README, followed from the wheel."""

import re
import shlex

from container import SOURCE

OFFLINE = "export PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheelhouse\n"


def test_the_tutorial(container):
    print(container.bash(OFFLINE + "cd /source; python3 -m tests.tutorial /dist/*.whl"))


def test_the_readme(container):
    """Runs its first commands, and then the blocks that start with the name of a file."""
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", (SOURCE / "README.md").read_text(), re.MULTILINE | re.DOTALL)
    script = OFFLINE + "mkdir readme; cd readme; ln -s /dist dist\n" + blocks[0][1]
    for _, text in blocks:
        if name := re.match(r"# (\w+\.\w+)\n", text):
            script += f"printf %s {shlex.quote(text)} >{name[1]}\n"
    said = container.bash(f"""{script}
        muster dev >dev.log 2>&1 &
        until grep -q http://127.0.0.1:7700 dev.log; do kill -0 $!; sleep 0.2; done
        python3 app.py
        kill $!; wait
    """)
    assert "Review: APPROVED" in said and said.endswith("Hello, Ada!")
