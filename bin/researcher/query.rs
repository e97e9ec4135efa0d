//! Finds the key words of a question, called its terms, and finds those terms in a text.

use std::collections::HashMap;

use bm25::{DefaultTokenizer, Tokenizer};

use super::english::{FRAMING, HISTORY_WORDS, KINDS, STOP_WORDS, SYNONYMS, is_listed};

/// A set of terms is stored as the bits of a `u32`, so there can be no more than this.
pub const MAX_TERMS: usize = 32;
/// The credit for a synonym, a misspelling or part of a word. The word itself gets 1.
const LOOSE_CREDIT: f64 = 0.75;
/// How many key words apart two terms may stand and still count as a phrase.
const PHRASE_DISTANCE: usize = 3;

/// One key word of the question.
pub struct Term {
    /// As the question spells it.
    pub word: String,
    /// Whether it only frames the question, as "way" does in "a way to sort".
    pub framing: bool,
    stem: String,
    synonyms: Vec<String>,
}

/// The terms that a word or a text has. In each set of terms, bit `n` stands for the query's term `n`.
#[derive(Clone, Copy, Default)]
pub struct Hits {
    /// Terms that occur with the same stem.
    exact: u32,
    /// Terms that occur as a synonym or, in a wide search, as a misspelling or a compound.
    loose: u32,
    /// Terms that occur exactly, more than once.
    repeated: u32,
    /// Terms that stand close to the term before them in the question.
    phrased: u32,
    /// Those of them that also keep its order, which tells "text to number" from "number to text".
    ordered: u32,
    /// The number of words that are not stop words.
    pub words: u32,
    /// How many of those words are terms.
    matched: u32,
}

impl Hits {
    /// How well a term is matched: 1, [`LOOSE_CREDIT`] or 0.
    pub fn credit(self, term: usize) -> f64 {
        if self.has(term) { 1.0 } else { LOOSE_CREDIT * f64::from(self.loose >> term & 1) }
    }

    fn has(self, term: usize) -> bool {
        self.exact >> term & 1 == 1
    }

    /// The share of the words that are terms.
    pub fn density(self) -> f64 {
        f64::from(self.matched) / f64::from(self.words.max(1))
    }

    pub fn repeats(self, term: usize) -> bool {
        self.repeated >> term & 1 == 1
    }

    pub fn in_phrase(self, term: usize) -> bool {
        (self.phrased | self.phrased >> 1) >> term & 1 == 1
    }

    pub fn in_order(self, term: usize) -> bool {
        (self.ordered | self.ordered >> 1) >> term & 1 == 1
    }

    /// The hits of two texts together.
    pub fn and(self, other: Self) -> Self {
        Self {
            exact: self.exact | other.exact,
            loose: self.loose | other.loose,
            repeated: self.repeated | other.repeated | (self.exact & other.exact),
            phrased: self.phrased | other.phrased,
            ordered: self.ordered | other.ordered,
            words: self.words + other.words,
            matched: self.matched + other.matched,
        }
    }
}

/// The terms of one question. A query is made for each task, and then scans every passage and title of the documents.
/// Scanning needs `&mut` only because it fills the cache of words.
pub struct Query {
    pub terms: Vec<Term>,
    pub wide: bool,
    /// Whether the question is about versions or changes.
    pub asks_history: bool,
    stemmer: DefaultTokenizer,
    /// The hits of each word seen so far. Stemming is slow, and a million words of text have only some thousand
    /// different ones.
    cache: HashMap<String, Hits>,
}

impl Query {
    pub fn new(question: &str, wide: bool) -> Self {
        let stemmer = DefaultTokenizer::builder().stopwords(false).build();
        let framing_stems = stemmer.tokenize(FRAMING);
        let mut terms: Vec<Term> = Vec::new();
        for word in words(question).filter(|word| !is_listed(STOP_WORDS, word) || is_code(word, question)) {
            for stem in stemmer.tokenize(word) {
                if terms.len() < MAX_TERMS && terms.iter().all(|term| term.stem != stem) {
                    let groups = SYNONYMS.iter().map(|group| stemmer.tokenize(group));
                    let synonyms = groups.filter(|group| group.contains(&stem)).flatten().collect();
                    // "Work" frames a question, but "working directory" is its subject.
                    let frames = framing_stems.contains(&stem) && !word.ends_with("ing");
                    let is_named_by = |name: &Term| question.contains(&format!("the {} {word}", name.word));
                    let framing = frames || (is_listed(KINDS, word) && terms.last().is_some_and(is_named_by));
                    terms.push(Term { word: word.to_owned(), framing, stem, synonyms });
                }
            }
        }
        let asks_history = words(question).any(|word| is_listed(HISTORY_WORDS, word));
        Self { terms, wide, asks_history, stemmer, cache: HashMap::new() }
    }

    pub fn scan(&mut self, text: &str) -> Hits {
        let mut all = Hits::default();
        // The terms of each of the last few words, as a ring buffer.
        let mut recent = [0; PHRASE_DISTANCE];
        for word in words(text) {
            let mut hits = self.cache.get(word).copied().unwrap_or_else(|| self.scan_new_word(word));
            if hits.words > 0 {
                let here = hits.exact | hits.loose;
                let near = recent.iter().fold(0, |near, terms| near | terms);
                // A shift by one bit lines each term up with the term after it in the question.
                hits.ordered |= here & near << 1;
                hits.phrased |= hits.ordered | (near & here << 1);
                recent[all.words as usize % PHRASE_DISTANCE] = here;
                all = all.and(hits);
            }
        }
        all
    }

    /// Works out the hits of one word, and caches them.
    fn scan_new_word(&mut self, word: &str) -> Hits {
        let stems = self.stemmer.tokenize(&with_camel_parts(word));
        let mut hits = Hits::default();
        for (index, term) in self.terms.iter().enumerate() {
            let resembles = |stem: &String| term.synonyms.contains(stem) || (self.wide && resembles(&term.stem, stem));
            hits.exact |= u32::from(stems.contains(&term.stem)) << index;
            hits.loose |= u32::from(stems.iter().any(resembles)) << index;
        }
        hits.ordered = hits.exact & hits.exact << 1;
        if hits.exact | hits.loose == 0 {
            hits.words = u32::from(!is_listed(STOP_WORDS, word));
        } else {
            // `assertListEqual` counts as three words for the term "list", and as one if it is itself a term.
            let whole = self.terms.iter().any(|term| stems.first() == Some(&term.stem));
            hits.words = if whole { 1 } else { stems.len().max(2) as u32 - 1 };
            hits.matched = (hits.exact | hits.loose).count_ones().min(hits.words);
        }
        self.cache.insert(word.to_owned(), hits);
        hits
    }
}

/// Runs of letters and digits. A dot between digits is kept, so that 3.11 does not match 3 or 11.
pub fn words(text: &str) -> impl Iterator<Item = &str> {
    let mut rest = text;
    std::iter::from_fn(move || {
        rest = rest.trim_start_matches(|c: char| !c.is_alphanumeric());
        let digit = |at: usize| rest.as_bytes().get(at).is_some_and(u8::is_ascii_digit);
        let inside = |at, c: char| c.is_alphanumeric() || (c == '.' && digit(at - 1) && digit(at + 1));
        let end = rest.char_indices().find(|&(at, c)| !inside(at, c)).map_or(rest.len(), |(at, _)| at);
        let word;
        (word, rest) = rest.split_at(end);
        (!word.is_empty()).then_some(word)
    })
}

/// Whether the question uses a common word as a name, as in "the with statement" or "any()".
fn is_code(word: &str, question: &str) -> bool {
    let named = KINDS.split(' ').flat_map(|kind| ["the", "a"].map(|article| format!("{article} {word} {kind}")));
    named.chain([format!("`{word}`"), format!("{word}()")]).any(|form| question.contains(&form))
}

/// `TempDir` becomes `TempDir Temp Dir`.
fn with_camel_parts(word: &str) -> String {
    let mut parts = String::new();
    for c in word.chars() {
        if c.is_uppercase() && parts.ends_with(char::is_lowercase) {
            parts.push(' ');
        }
        parts.push(c);
    }
    if parts == word { parts } else { format!("{word} {parts}") }
}

/// Whether `stem` is a compound of the term, or differs from it by one typo. Short words are left out, because they
/// resemble too many others.
fn resembles(term: &str, stem: &str) -> bool {
    let (short, long) = if term.len() <= stem.len() { (term, stem) } else { (stem, term) };
    if short.len() < 5 || term.contains(|c: char| c.is_ascii_digit()) {
        return false;
    }
    if stem.starts_with(term) || stem.ends_with(term) || (short.len() >= 6 && long.starts_with(short)) {
        return true;
    }
    let common_start = short.bytes().zip(long.bytes()).take_while(|(a, b)| a == b).count();
    // After the common start, a typo is two letters swapped, or one letter added or replaced.
    let is_typo = match (&short.as_bytes()[common_start..], &long.as_bytes()[common_start..]) {
        ([a, b, left @ ..], [c, d, right @ ..]) if (a, b) == (d, c) && left == right => true,
        (left, [_, right @ ..]) => left == right || left.get(1..) == Some(right),
        _ => false,
    };
    is_typo && common_start > 0 && long.len() >= 6
}

#[cfg(test)]
mod tests {
    use super::*;

    fn terms(question: &str) -> Vec<String> {
        Query::new(question, false).terms.into_iter().map(|term| term.word).collect()
    }

    #[test]
    fn common_words_count_only_as_names() {
        assert_eq!(terms("What is new in 3.11 with os.path?"), ["new", "3.11", "os", "path"]);
        assert_eq!(terms("What does the with statement do?"), ["with", "statement"]);
    }

    #[test]
    fn a_word_matches_its_forms_and_less_so_its_synonyms() {
        let hits = Query::new("delete temporary cafés", false).scan("Removes the TemporaryDirectory of a Cafe");
        assert_eq!([0, 1, 2].map(|term| hits.credit(term)), [LOOSE_CREDIT, 1.0, 1.0]);
    }

    #[test]
    fn only_a_wide_search_forgives_a_slip() {
        assert_eq!(Query::new("timeuot", false).scan("timeout").credit(0), 0.0);
        assert_eq!(Query::new("timeuot", true).scan("timeout").credit(0), LOOSE_CREDIT);
        assert_eq!(Query::new("bread", true).scan("break thread").credit(0), 0.0);
    }
}
