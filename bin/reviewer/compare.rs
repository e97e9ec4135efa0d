//! Compares a statement with its source, sentence by sentence.

use crate::review::Fault;
use crate::sentences::sentences;

pub type Objection = (Fault, String);

const NEGATIONS: &str = "neither never no nobody none nor not nothing unless without";
const NUMBERS: &str = "zero one two three four five six seven eight nine ten eleven twelve twenty thirty forty fifty \
                       hundred thousand million billion once twice half";
/// The only words that a statement may add to its source. Any other could turn "before" into "after".
const FILLERS: &str = "a also an are be is it its that the then this which";
/// Words that a statement may not drop, since it would claim more than its source.
const QUALIFIERS: &str = "except if may might only rarely sometimes until usually when";
/// A sentence that shares less than this with its source is a different sentence, not an altered one.
const RELATED: f64 = 0.6;

/// The mean likeness of the statement's sentences to those of the passages, or the first objection.
pub fn compare(statement: &str, passages: &[&str]) -> Result<f64, Objection> {
    let sources: Vec<_> = passages.iter().flat_map(|passage| sentences(passage)).map(|s| (s, words(s))).collect();
    let claimed = sentences(statement);
    let mut total = 0.0;
    for sentence in &claimed {
        let said = words(sentence);
        // The prose of a passage may be quoted without the code that it introduces, and the other way round.
        let parts = sources.iter().filter_map(|(text, _)| text.split_once('\n')).flat_map(<[&str; 2]>::from);
        let candidates = sources.iter().cloned().chain(parts.map(|part| (part, words(part))));
        let scored = candidates.map(|(text, written)| (likeness(&said, &written), text, written));
        let Some((likeness, text, written)) = scored.max_by(|a, b| a.0.total_cmp(&b.0)) else {
            return Err((Fault::Unsupported, "the lines hold no text".to_owned()));
        };
        if let Some((fault, why)) = objection(&said, &written) {
            return Err((fault, format!("{why}; the source says \"{}\"", text.trim())));
        }
        total += likeness;
    }
    Ok(total / claimed.len() as f64)
}

/// The share of a reworded statement's words that its source has. Every number must be among them.
pub fn loosely(statement: &str, source: &str) -> Result<f64, Objection> {
    let (said, written) = (words(statement), words(source));
    let added: Vec<_> = said.iter().filter(|word| !written.contains(word)).collect();
    match added.iter().find(|word| word.contains(|c: char| c.is_ascii_digit())) {
        Some(number) => Err((Fault::ChangedNumber, format!("it has {number} where the source does not"))),
        None => Ok(1.0 - added.len() as f64 / said.len().max(1) as f64),
    }
}

fn objection(said: &[String], written: &[String]) -> Option<Objection> {
    if said == written {
        return None;
    }
    let (added, dropped) = differences(said, written);
    let among = |words: &[&String], list| words.iter().find(|word| listed(list, word)).map(ToString::to_string);
    if ((said.len() - added.len()) as f64) < RELATED * said.len() as f64 || said.len() < written.len().min(3) {
        Some((Fault::Unsupported, "the lines do not say this".to_owned()))
    } else if let Some(number) = added.iter().find(|word| is_number(word)) {
        Some((Fault::ChangedNumber, format!("it has {number} where the source does not")))
    } else if let Some(word) = among(&added, NEGATIONS) {
        Some((Fault::ChangedNegation, format!("it adds \"{word}\"")))
    } else if let Some(word) = among(&dropped, NEGATIONS) {
        Some((Fault::ChangedNegation, format!("it drops \"{word}\"")))
    } else if let Some(word) = added.iter().find(|word| !listed(FILLERS, word)) {
        Some((Fault::Unsupported, format!("it has \"{word}\" where the source does not")))
    } else {
        among(&dropped, QUALIFIERS).map(|word| (Fault::Unsupported, format!("it drops \"{word}\"")))
    }
}

fn likeness(said: &[String], written: &[String]) -> f64 {
    if said == written {
        return 1.0;
    }
    let (added, dropped) = differences(said, written);
    1.0 - (added.len() + dropped.len()) as f64 / (said.len() + written.len()) as f64
}

/// The words added and dropped, by longest common subsequence: order counts, so swapped words show.
fn differences<'a>(said: &'a [String], written: &'a [String]) -> (Vec<&'a String>, Vec<&'a String>) {
    // The table is quadratic, and text of this length is no sentence.
    if said.len().saturating_mul(written.len()) > 1 << 22 {
        return (said.iter().collect(), written.iter().collect());
    }
    let mut common = vec![vec![0_u32; written.len() + 1]; said.len() + 1];
    for (i, a) in said.iter().enumerate().rev() {
        for (j, b) in written.iter().enumerate().rev() {
            common[i][j] = if a == b { common[i + 1][j + 1] + 1 } else { common[i + 1][j].max(common[i][j + 1]) };
        }
    }
    let (mut added, mut dropped, mut i, mut j) = (Vec::new(), Vec::new(), 0, 0);
    while i < said.len() && j < written.len() {
        if said[i] == written[j] {
            (i, j) = (i + 1, j + 1);
        } else if common[i + 1][j] >= common[i][j + 1] {
            added.push(&said[i]);
            i += 1;
        } else {
            dropped.push(&written[j]);
            j += 1;
        }
    }
    added.extend(&said[i..]);
    dropped.extend(&written[j..]);
    (added, dropped)
}

/// Lower-case words with contractions spelt out. A number keeps its sign and its decimal point.
pub fn words(text: &str) -> Vec<String> {
    let text = text.to_lowercase().replace('’', "'");
    let contractions = [("cannot", "can not"), ("can't", "can not"), ("won't", "will not"), ("n't", " not")];
    let text = contractions.iter().fold(text, |text, (short, long)| text.replace(short, long));
    let (mut words, mut word, mut chars) = (Vec::new(), String::new(), text.chars().chain([' ']).peekable());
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
    listed(NEGATIONS, word)
}

fn is_number(word: &str) -> bool {
    word.contains(|c: char| c.is_ascii_digit()) || listed(NUMBERS, word)
}

fn listed(list: &str, word: &str) -> bool {
    list.split(' ').any(|known| known == word)
}
