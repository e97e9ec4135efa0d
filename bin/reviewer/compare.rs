//! Compares a statement with its source, sentence by sentence.

use super::review::Fault;
use super::sentences::sentences;

/// What is wrong with one statement. It becomes a `Reason` of the review.
#[derive(Debug)]
pub struct Objection {
    pub fault: Fault,
    pub why: String,
}

impl Objection {
    pub fn new(fault: Fault, why: String) -> Self {
        Self { fault, why }
    }
}

const NEGATIONS: &str = "neither never no nobody none nor not nothing unless without";
const NUMBERS: &str = "zero one two three four five six seven eight nine ten eleven twelve twenty thirty forty fifty \
                       hundred thousand million billion once twice half";
/// The only words that a statement may add to its source. Any other could turn "before" into "after".
const FILLERS: &str = "a also an are be is it its that the then this which";
/// Words that a statement may not drop, since it would claim more than its source.
const QUALIFIERS: &str = "except if may might only rarely sometimes until usually when";
/// A sentence with less than this share of its words in its source is a different sentence, not an altered one.
const MIN_SHARED_WORDS: f64 = 0.6;

/// The mean similarity of the statement's sentences to those of the passages, or the first objection.
pub fn compare(statement: &str, passages: &[&str]) -> Result<f64, Objection> {
    let sources: Vec<_> = passages.iter().flat_map(|passage| sentences(passage)).map(|s| (s, words(s))).collect();
    let claimed_sentences = sentences(statement);
    let mut total = 0.0;
    for sentence in &claimed_sentences {
        let claimed_words = words(sentence);
        // The prose of a passage may be quoted without the code that it introduces, and the other way round.
        let parts = sources.iter().filter_map(|(text, _)| text.split_once('\n')).flat_map(<[&str; 2]>::from);
        let candidates = sources.iter().cloned().chain(parts.map(|part| (part, words(part))));
        let scored =
            candidates.map(|(text, source_words)| (similarity(&claimed_words, &source_words), text, source_words));
        let Some((similarity, text, source_words)) = scored.max_by(|a, b| a.0.total_cmp(&b.0)) else {
            return Err(Objection::new(Fault::Unsupported, "the lines hold no text".to_owned()));
        };
        if let Some(Objection { fault, why }) = find_objection(&claimed_words, &source_words) {
            return Err(Objection::new(fault, format!("{why}; the source says \"{}\"", text.trim())));
        }
        total += similarity;
    }
    Ok(total / claimed_sentences.len() as f64)
}

/// The share of a reworded statement's words that its source has. Every number must be among them.
pub fn compare_reworded(statement: &str, source: &str) -> Result<f64, Objection> {
    let claimed_words = words(statement);
    let source_words = words(source);
    let added: Vec<_> = claimed_words.iter().filter(|word| !source_words.contains(word)).collect();
    match added.iter().find(|word| word.contains(|c: char| c.is_ascii_digit())) {
        Some(number) => Err(Objection::new(Fault::ChangedNumber, format!("it has {number} where the source does not"))),
        None => Ok(1.0 - added.len() as f64 / claimed_words.len().max(1) as f64),
    }
}

/// Compares the words of one sentence with those of the closest sentence of the source.
fn find_objection(claimed_words: &[String], source_words: &[String]) -> Option<Objection> {
    if claimed_words == source_words {
        return None;
    }
    let (added, dropped) = differences(claimed_words, source_words);
    let first_in = |words: &[&String], list| words.iter().find(|word| is_listed(list, word)).map(ToString::to_string);
    if ((claimed_words.len() - added.len()) as f64) < MIN_SHARED_WORDS * claimed_words.len() as f64
        || claimed_words.len() < source_words.len().min(3)
    {
        Some(Objection::new(Fault::Unsupported, "the lines do not say this".to_owned()))
    } else if let Some(number) = added.iter().find(|word| is_number(word)) {
        Some(Objection::new(Fault::ChangedNumber, format!("it has {number} where the source does not")))
    } else if let Some(word) = first_in(&added, NEGATIONS) {
        Some(Objection::new(Fault::ChangedNegation, format!("it adds \"{word}\"")))
    } else if let Some(word) = first_in(&dropped, NEGATIONS) {
        Some(Objection::new(Fault::ChangedNegation, format!("it drops \"{word}\"")))
    } else if let Some(word) = added.iter().find(|word| !is_listed(FILLERS, word)) {
        Some(Objection::new(Fault::Unsupported, format!("it has \"{word}\" where the source does not")))
    } else {
        first_in(&dropped, QUALIFIERS).map(|word| Objection::new(Fault::Unsupported, format!("it drops \"{word}\"")))
    }
}

/// From 0 for no words in common to 1 for the same words in the same order.
fn similarity(claimed_words: &[String], source_words: &[String]) -> f64 {
    if claimed_words == source_words {
        return 1.0;
    }
    let (added, dropped) = differences(claimed_words, source_words);
    1.0 - (added.len() + dropped.len()) as f64 / (claimed_words.len() + source_words.len()) as f64
}

/// The words added and dropped, by longest common subsequence. Order counts, so swapped words are a difference.
fn differences<'a>(claimed_words: &'a [String], source_words: &'a [String]) -> (Vec<&'a String>, Vec<&'a String>) {
    // The table below is quadratic in size. Text this long is not a sentence, so it counts as wholly different.
    if claimed_words.len().saturating_mul(source_words.len()) > 1 << 22 {
        return (claimed_words.iter().collect(), source_words.iter().collect());
    }
    let mut common = vec![vec![0_u32; source_words.len() + 1]; claimed_words.len() + 1];
    for (i, a) in claimed_words.iter().enumerate().rev() {
        for (j, b) in source_words.iter().enumerate().rev() {
            common[i][j] = if a == b { common[i + 1][j + 1] + 1 } else { common[i + 1][j].max(common[i][j + 1]) };
        }
    }
    let mut added = Vec::new();
    let mut dropped = Vec::new();
    let (mut i, mut j) = (0, 0);
    while i < claimed_words.len() && j < source_words.len() {
        if claimed_words[i] == source_words[j] {
            i += 1;
            j += 1;
        } else if common[i + 1][j] >= common[i][j + 1] {
            added.push(&claimed_words[i]);
            i += 1;
        } else {
            dropped.push(&source_words[j]);
            j += 1;
        }
    }
    added.extend(&claimed_words[i..]);
    dropped.extend(&source_words[j..]);
    (added, dropped)
}

/// Lower-case words with contractions spelt out. A number keeps its sign and its decimal point.
pub fn words(text: &str) -> Vec<String> {
    let mut text = text.to_lowercase().replace('’', "'");
    let contractions = [("cannot", "can not"), ("can't", "can not"), ("won't", "will not"), ("n't", " not")];
    for (short, long) in contractions {
        text = text.replace(short, long);
    }
    let mut words = Vec::new();
    let mut word = String::new();
    let mut chars = text.chars().chain([' ']).peekable();
    while let Some(c) = chars.next() {
        let marks_number = (c == '-' && word.is_empty()) || (c == '.' && word.ends_with(|c: char| c.is_ascii_digit()));
        if c.is_alphanumeric() || (marks_number && chars.peek().is_some_and(char::is_ascii_digit)) {
            word.push(c);
        } else if !word.is_empty() {
            words.push(std::mem::take(&mut word));
        }
    }
    words
}

pub fn is_negation(word: &str) -> bool {
    is_listed(NEGATIONS, word)
}

fn is_number(word: &str) -> bool {
    word.contains(|c: char| c.is_ascii_digit()) || is_listed(NUMBERS, word)
}

fn is_listed(list: &str, word: &str) -> bool {
    list.split(' ').any(|known| known == word)
}
