"""docs/start/tutorial.md, word for word, from the wheel."""


def test_the_tutorial(container):
    print(container.bash("cd /source; PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheelhouse python3 -m tests.tutorial /dist/*.whl"))
