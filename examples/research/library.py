"""The agents `search` and `read`, over a folder of Markdown files."""

import functools
import math
import posixpath
import re
import sys
from collections import Counter
from pathlib import Path

from handoffs import Hits, Note, Query, Reading

import muster

LINK = re.compile(r"\[([^\]]*)\]\(([^)\s]+)\)")
HITS = 3


def stems(text: str) -> list[str]:
    """The words of a text, so shortened that `leases` matches `lease`, and `retried` matches `retry`."""
    words = re.findall(r"\w+", LINK.sub(r"\1", text).lower())
    return [re.sub(r"(?<=...)(ies|ied|ing|ed|es|e|s|y)$", "", word) for word in words]


class Library:
    """Every section of every file, by a name such as `guides/local.md#secrets`."""

    def __init__(self, folder: Path) -> None:
        self.texts: dict[str, str] = {}
        self.openings: dict[str, str] = {}
        for path in sorted(folder.rglob("*.md")):
            file = path.relative_to(folder).as_posix()
            prose = re.sub(r"(?ms)^```.*?^```", "", path.read_text(encoding="utf-8", errors="replace"))
            for text in filter(str.strip, re.split(r"(?m)^(?=#+ )", prose)):
                heading = re.match(r"#+ (.*)", text)
                anchor = re.sub(r"[^\w -]", "", heading[1].lower()).replace(" ", "-") if heading else ""
                name = f"{file}#{anchor}"
                self.texts[name] = self.texts.get(name, "") + text
                self.openings.setdefault(file, name)
        if not self.texts:
            raise muster.Permanent(f"{folder} has no Markdown files; set DOCS to a folder that has")
        self.counts = {name: Counter(stems(text)) for name, text in self.texts.items()}
        self.sections_with = Counter(stem for counts in self.counts.values() for stem in counts)
        self.mean_length = sum(counts.total() for counts in self.counts.values()) / len(self.counts)

    def weight(self, stem: str) -> float:
        return math.log(1 + (len(self.texts) - self.sections_with[stem] + 0.5) / (self.sections_with[stem] + 0.5))

    def score(self, name: str, wanted: set[str]) -> float:
        """BM25, with its usual constants."""
        counts = self.counts[name]
        damping = 1.2 * (0.25 + 0.75 * counts.total() / self.mean_length)
        return sum(self.weight(stem) * counts[stem] / (counts[stem] + damping) for stem in sorted(wanted))

    def share(self, text: str, wanted: set[str]) -> float:
        found = wanted.intersection(stems(text))
        return round(sum(map(self.weight, found)) / sum(map(self.weight, wanted)), 2) if found else 0.0

    def follow(self, section: str, link: str) -> str | None:
        here, (there, _, anchor) = section.rpartition("#")[0], link.partition("#")
        file = posixpath.normpath(posixpath.join(posixpath.dirname(here), there)) if there else here
        name = f"{file}#{anchor}" if anchor else self.openings.get(file)
        return name if name in self.texts else None


@functools.cache
def library_in(folder: str) -> Library:
    return Library(Path(folder))


@muster.agent
def search(task: muster.Task[Query]) -> Hits:
    library, wanted = library_in(task.config["docs"]), set(stems(" ".join(task.input.words)))
    scores = {name: library.score(name, wanted) for name in library.texts if name not in task.input.skip}
    return Hits(sorted((name for name in scores if scores[name] > 0), key=lambda name: -scores[name])[:HITS])


@muster.agent
def read(task: muster.Task[Reading]) -> muster.Reply[Note]:
    library, wanted = library_in(task.config["docs"]), set(stems(" ".join(task.input.words)))
    section = task.input.section
    if section not in library.texts:
        raise muster.Permanent(f"there is no section {section}")
    # A row of a table and an item of a list each count as a paragraph.
    paragraphs = [" ".join(each.split()) for each in re.split(r"\n\n|\n(?=[|-] )", library.texts[section])]
    best = max(paragraphs, key=lambda each: (library.share(each, wanted), not each.startswith("#")))
    links = [link for each in paragraphs if library.share(each, wanted) >= 0.2 for _, link in LINK.findall(each)]
    note = Note(
        section,
        quote=LINK.sub(r"\1", best),
        words=[word for word in task.input.words if set(stems(word)) <= set(stems(best))],
        relevance=library.share(best, wanted),
        leads=list(dict.fromkeys(lead for link in links if (lead := library.follow(section, link)))),
    )
    return muster.Reply(note, sources=[section])


if __name__ == "__main__":
    {"search": search, "read": read}[sys.argv[1]].serve()
