"""Reads the tutorial as a list of steps.

| On the page | Is |
|---|---|
| an `sh` block | commands that must succeed |
| a `console` block | commands after `$ `, each with all that it prints. `# exits 3` gives another status than 0. |
| a `python` or `toml` block | an excerpt of the file that its first line names |
| an `ini` block | a file to write, which its first line names |
| a `diff` block | an edit of the file that its first line names |
| a link to 127.0.0.1 in angle brackets | a page that must load |

`…` stands for any text. A block after a comment that says "repeats" is tried until it holds.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

PARTS = re.compile(
    r"^(?:<!--(?P<comment>[^\n]*)-->\n)?```(?P<language>\w*)\n(?P<body>.*?)^```$|<(?P<url>http://127\.0\.0\.1[^>]*)>",
    re.MULTILINE | re.DOTALL,
)


@dataclass
class Command:
    text: str
    output: str = "…"
    repeats: bool = False

    @property
    def status(self) -> int:
        stated = re.search(r"# exits (\d+)$", self.text)
        return int(stated[1]) if stated else 0


@dataclass
class Excerpt:
    file: str
    text: str


@dataclass
class NewFile:
    file: str
    text: str


@dataclass
class Edit:
    file: str
    old: str
    new: str


@dataclass
class Link:
    url: str


Step = Command | Excerpt | NewFile | Edit | Link


def pattern(text: str) -> re.Pattern[str]:
    """A `…` on a line of its own also stands for no line at all."""
    return re.compile(".*?".join(map(re.escape, re.split(r"^ *…$\n?|…", text, flags=re.MULTILINE))), re.DOTALL)


def steps(page: str) -> Iterator[Step]:
    for part in PARTS.finditer(page):
        language, body = part["language"], part["body"]
        if part["url"]:
            yield Link(part["url"])
        elif language == "sh":
            yield from map(Command, body.splitlines())
        elif language == "console":
            yield from commands(body, repeats="repeats" in (part["comment"] or ""))
        else:
            yield file_step(language, body)


def commands(body: str, *, repeats: bool) -> Iterator[Command]:
    before, *entries = re.split(r"^\$ ", body, flags=re.MULTILINE)
    if before:
        raise ValueError(f"a console block must start with a command:\n{body}")
    for entry in entries:
        text, output = re.split(r"(?<!\\)\n", entry, maxsplit=1)
        yield Command(text, output, repeats)


def file_step(language: str, body: str) -> Step:
    heading, _, text = body.partition("\n")
    if not re.fullmatch(r"# \S+", heading):
        raise ValueError(f"this block must name its file in its first line:\n{body}")
    file = heading.removeprefix("# ")
    if language in ("python", "toml"):
        return Excerpt(file, text)
    if language == "ini":
        return NewFile(file, text)
    if language == "diff":
        lines = text.splitlines(keepends=True)
        old = "".join(line[1:] for line in lines if not line.startswith("+"))
        new = "".join(line[1:] for line in lines if not line.startswith("-"))
        return Edit(file, old, new)
    raise ValueError(f"nothing checks a block of the language {language!r}")
