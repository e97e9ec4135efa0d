"""Run with `python3 -m unittest`. It needs no broker."""

import unittest

from agent import Article, summarize

import muster
from muster.testing import Trial


class Summarize(unittest.TestCase):
    def test_the_fullest_sentence_is_the_summary(self) -> None:
        reply = Trial(summarize).run(Article("Bees dance. Bees dance to show the way."))
        self.assertEqual(reply.output, {"text": "Bees dance to show the way."})

    def test_an_empty_article_fails_for_good(self) -> None:
        with self.assertRaises(muster.Permanent):
            Trial(summarize).run(Article(""))
