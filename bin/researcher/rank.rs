//! Scores every passage against the question, and works out a confidence for the best ones.

use super::corpus::File;
use super::english::{GUIDE_FILES, HISTORY_FILES, HISTORY_NOTES};
use super::markup::Passage;
use super::query::{Hits, Query};
use super::sentences::sentences;

/// How many of the best passages are scored again, sentence by sentence.
const SHORTLIST: usize = 200;
/// The number of words, stop words aside, against which a passage counts as long or short.
const TYPICAL_WORDS: f64 = 25.0;
/// This is added to the number of passages, so that in a tiny folder one mention does not make a word count as common.
const PRIOR_PASSAGES: f64 = 200.0;
/// The factor on the weight of a term that only frames the question, or that names the subject of the whole folder.
const FRAMING_WEIGHT: f64 = 0.25;

pub struct Ranking<'a> {
    /// Best first.
    pub matches: Vec<Match<'a>>,
    pub weights: Weights,
    pub unknown_words: Vec<String>,
}

/// A passage on the shortlist.
pub struct Match<'a> {
    pub file: &'a File,
    /// The passage's index in its document.
    pub index: usize,
    pub score: f64,
    pub confidence: f64,
    /// Whether the heading or signature is the question's subject, so that all below it bears on the answer.
    pub title_matches: bool,
    /// Whether the passage is the first of its section.
    pub opens_section: bool,
}

/// Each term's share of the question. They sum to 1.
pub struct Weights(Vec<f64>);

impl Weights {
    /// The weighted sum of `credit` over the indexes of the terms.
    pub fn sum(&self, credit: impl Fn(usize) -> f64) -> f64 {
        self.0.iter().enumerate().map(|(term, weight)| weight * credit(term)).sum()
    }
}

/// Where the terms stand in and around one passage.
struct Evidence<'a> {
    file: &'a File,
    index: usize,
    body: Hits,
    /// The nearest heading, or the name in the nearest signature.
    title: Hits,
    /// The signature's parameters, the headings further up and the file's name.
    context: Hits,
    /// The passages before and after it in its section.
    nearby: Hits,
    /// How many passages of its section come before it, fragments aside.
    position: usize,
    /// A factor on the score for the kind of file and of passage, whatever terms it has.
    prior: f64,
}

pub fn rank<'a>(files: &'a [File], query: &mut Query) -> Ranking<'a> {
    let all: Vec<_> = files.iter().flat_map(|file| collect_evidence(file, query)).collect();
    let weights = term_weights(&all, query);
    let absent = |term| all.iter().all(|e| e.body.and(e.title).and(e.context).credit(term) == 0.0);
    let unknown = query.terms.iter().enumerate().filter(|&(index, term)| !term.framing && absent(index));
    let unknown_words = unknown.map(|(_, term)| term.word.clone()).collect();

    let mut scored: Vec<_> = all.iter().map(|e| (e.score(&weights), e)).filter(|(score, _)| *score > 0.0).collect();
    scored.sort_by(|a, b| b.0.total_cmp(&a.0));
    let mut matches: Vec<_> =
        scored.iter().take(SHORTLIST).map(|(score, e)| e.rescore(*score, &weights, query)).collect();
    matches.sort_by(|a, b| b.score.total_cmp(&a.score));
    Ranking { matches, weights, unknown_words }
}

fn collect_evidence<'a>(file: &'a File, query: &mut Query) -> Vec<Evidence<'a>> {
    let document = &file.document;
    let names: Vec<_> = document.sections.iter().map(|s| query.scan(&without_parameters(&s.title))).collect();
    let titles: Vec<_> = document.sections.iter().map(|section| query.scan(&section.title)).collect();
    let bodies: Vec<_> = document.passages.iter().map(|passage| query.scan(&passage.text)).collect();
    let path = query.scan(file.name.split('.').next().unwrap_or_default());
    let path_has = |marks: &[&str]| marks.iter().any(|mark| file.name.to_lowercase().contains(mark));
    let is_history = path_has(&HISTORY_FILES);
    let guide_factor = if path_has(&GUIDE_FILES) { 1.12 } else { 1.0 };
    let history_factor =
        |passage| if !query.asks_history && (is_history || is_version_note(passage)) { 0.6 } else { 1.0 };
    let neighbours = if query.wide { 3 } else { 1 };

    // The passages seen so far in each section. The first entry is for those outside every section.
    let mut counts = vec![0; document.sections.len() + 1];
    let evidence = document.passages.iter().enumerate().map(|(index, passage)| {
        let around = index.saturating_sub(neighbours)..bodies.len().min(index + neighbours + 1);
        let nearby = around.filter(|&n| n != index && document.passages[n].section == passage.section);
        let count = &mut counts[passage.section.map_or(0, |section| section + 1)];
        let position = *count;
        *count += usize::from(!is_fragment(passage));
        Evidence {
            file,
            index,
            body: bodies[index],
            title: passage.section.map(|section| names[section]).unwrap_or_default(),
            context: document.enclosing(passage).map(|section| titles[section]).fold(path, Hits::and),
            nearby: nearby.map(|n| bodies[n]).fold(Hits::default(), Hits::and),
            position,
            prior: guide_factor * history_factor(passage) * form_factor(passage),
        }
    });
    evidence.collect()
}

/// Inverse passage frequency, as in BM25. A word that no document has weighs most, and is never matched.
fn term_weights(all: &[Evidence], query: &Query) -> Weights {
    let by_file: Vec<_> = all.chunk_by(|a, b| std::ptr::eq(a.file, b.file)).collect();
    let rarity = query.terms.iter().enumerate().map(|(index, term)| {
        // Synonyms make a word only a little more common.
        let passages_with_term: f64 = all.iter().map(|e| e.body.and(e.title).credit(index).powi(4)).sum();
        let rarity = ((all.len() as f64 + PRIOR_PASSAGES) / (passages_with_term + 1.0)).ln();
        // A name that most files mention is the subject of the whole folder, so the answer need not repeat it.
        let mentions = by_file.iter().filter(|file| file.iter().any(|e| e.body.and(e.context).credit(index) > 0.0));
        let is_theme = term.word.starts_with(char::is_uppercase) && by_file.len() < 2 * mentions.count();
        if term.framing || (is_theme && by_file.len() > 1) { rarity * FRAMING_WEIGHT } else { rarity }
    });
    let rarity: Vec<_> = rarity.collect();
    let total: f64 = rarity.iter().sum();
    Weights(rarity.into_iter().map(|weight| weight / total).collect())
}

pub fn is_version_note(passage: &Passage) -> bool {
    HISTORY_NOTES.iter().any(|opening| passage.text.starts_with(opening))
}

/// A few words that are no sentence, such as a bare link or a byline.
fn is_fragment(passage: &Passage) -> bool {
    passage.text.split(' ').nth(3).is_none() && !passage.text.ends_with('.')
}

/// A factor on the score. Fragments, bare code and introductions to something left out make poor answers.
fn form_factor(passage: &Passage) -> f64 {
    if is_fragment(passage) || passage.text.starts_with("    ") {
        0.75
    } else if passage.text.ends_with(':') {
        0.9
    } else {
        1.0
    }
}

/// `join(a, b), split(s)` becomes `join, split`. An aside in a heading has a space before it, and stays.
pub fn without_parameters(title: &str) -> String {
    let mut name = String::new();
    let mut depth = 0_usize;
    for c in title.chars() {
        match c {
            '(' if depth > 0 || !name.ends_with(' ') => depth += 1,
            ')' if depth > 0 => depth -= 1,
            _ if depth == 0 => name.push(c),
            _ => {}
        }
    }
    let mut names: Vec<_> = name.split(", ").collect();
    names.dedup();
    names.join(", ")
}

impl<'a> Evidence<'a> {
    /// How surely the passage is about a term, given what one of its sentences says.
    fn credit(&self, sentence: Hits, term: usize) -> f64 {
        let fields = [(sentence, 1.0), (self.title, 1.0), (self.context, 0.85), (self.body, 0.65), (self.nearby, 0.4)];
        fields.iter().map(|(hits, weight)| weight * hits.credit(term)).fold(0.0, f64::max)
    }

    /// High when the title has much of the question and little else.
    fn title_fit(&self, weights: &Weights) -> f64 {
        self.title.density() * weights.sum(|term| self.title.credit(term))
    }

    /// 1 for the first passage of a section and less for later ones, because a section gives its main point first.
    fn earliness(&self) -> f64 {
        1.0 / (1.0 + self.position as f64)
    }

    /// The score of the passage as a whole, which is cheap enough to work out for all of them.
    fn score(&self, weights: &Weights) -> f64 {
        let own = self.body.and(self.title);
        if own.density() == 0.0 {
            return 0.0;
        }
        let coverage = weights.sum(|term| self.credit(self.body, term));
        let length = 0.7 + 0.3 * f64::from(self.body.words) / TYPICAL_WORDS;
        let body = weights.sum(|term| {
            let frequency = self.body.credit(term) + 0.5 * f64::from(self.body.repeats(term));
            frequency / (frequency + length)
        });
        let context = weights.sum(|term| self.context.credit(term));
        let phrases = weights.sum(|term| 0.5 * (f64::from(own.in_phrase(term)) + f64::from(own.in_order(term))));
        let title = self.title_fit(weights) * (0.4 + 0.6 * self.earliness());
        self.prior
            * coverage.powf(1.5)
            * (0.4 + body + title + 0.35 * context + 0.3 * phrases + 0.15 * self.earliness())
    }

    /// Reads the passage sentence by sentence, to tell one about the question from one that mentions its words.
    fn rescore(&self, score: f64, weights: &Weights, query: &mut Query) -> Match<'a> {
        let is_single_term = query.terms.iter().filter(|term| !term.framing).count() == 1;
        let mut confidence = 0.0_f64;
        let mut directness = 0.0_f64;
        for (place, sentence) in sentences(&self.file.document.passages[self.index].text).into_iter().enumerate() {
            let own = query.scan(sentence);
            let coverage = weights.sum(|term| self.credit(own, term));
            let is_connected =
                |term| is_single_term || own.and(self.title).in_phrase(term) || self.context.credit(term) > 0.0;
            let cohesion =
                weights.sum(|term| self.credit(own, term) * f64::from(is_connected(term))) / coverage.max(1e-9);
            let prose = query.scan(sentence.lines().next().unwrap_or_default());
            let sentence_focus = prose.density().sqrt() * weights.sum(|term| prose.credit(term));
            let focus = sentence_focus.max(self.title_fit(weights));
            confidence = confidence.max(coverage.powf(1.5) * (0.58 + 0.2 * cohesion + 0.2 * focus));
            let prominence = if place == 0 { 0.5 + 0.5 * self.earliness() } else { 0.4 };
            directness = directness.max(sentence_focus * prominence * coverage);
        }
        Match {
            file: self.file,
            index: self.index,
            score: score + 0.7 * self.prior * directness,
            confidence: (confidence * 100.0).round() / 100.0,
            title_matches: self.title_fit(weights) >= 0.4,
            opens_section: self.position == 0,
        }
    }
}
