"""What the agents hand to each other. The files in contracts/ are generated from these types."""

from dataclasses import dataclass


@dataclass
class Question:
    text: str


@dataclass
class Query:
    words: list[str]
    skip: list[str]
    """The sections that have been read already."""


@dataclass
class Hits:
    sections: list[str]
    """The best first. A section is named as in a link: `guides/local.md#secrets`."""


@dataclass
class Reading:
    section: str
    words: list[str]


@dataclass
class Note:
    section: str
    quote: str
    words: list[str]
    """Those of the question's words that the quote has."""
    relevance: float
    """From 0 to 1: their share of the question, in which a rare word counts for more."""
    leads: list[str]
    """The sections to which the relevant paragraphs link."""


@dataclass
class Brief:
    question: str
    notes: list[Note]
    rounds: list[list[str]]
    """The sections that each round has read."""
    not_found: list[str]
    file: str | None = None


@dataclass
class Verdict:
    publish: bool


@dataclass
class Publication:
    file: str


@dataclass
class Retraction:
    """An undo gets the input and the output of the call that it reverses. This one needs only the output."""

    output: Publication
