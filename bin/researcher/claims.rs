//! Turns the best passages into quotations.

use super::citation::Citation;
use super::english::{BACK_REFERENCES, is_listed};
use super::findings::{ANSWER_THRESHOLD, Claim};
use super::markup::Passage;
use super::query::{Query, words};
use super::rank::{Match, Ranking, Weights, is_version_note, without_parameters};
use super::sentences::sentences;

/// This is more than a brief holds, so that the writer can replace a claim that a review rejects.
const MAX_CLAIMS: usize = 12;
/// A quotation takes in neighbouring sentences up to this many words.
const QUOTE_WORDS: usize = 60;
/// The passages that continue a match are quoted until they reach this many words.
const CONTINUATION_WORDS: usize = 60;
/// A longer "sentence" is a run of data, and quoting part of it could change its sense.
const MAX_SENTENCE_WORDS: usize = 200;
/// A passage that scores under this share of the best one would only pad the brief.
const MIN_SCORE_SHARE: f64 = 0.75;
/// A passage is also left out if its confidence is more than this below the best one's.
const MAX_CONFIDENCE_GAP: f64 = 0.15;
const MAX_TOPIC_CHARS: usize = 80;

/// The claims for the best matches, best first, each followed by those for the passages that continue it.
pub fn select(ranking: &Ranking, query: &mut Query) -> Vec<Claim> {
    let Some(best) = ranking.matches.first() else { return Vec::new() };
    let mut claims = Vec::<Claim>::new();
    let candidates = ranking.matches.iter().take_while(|found| found.score >= MIN_SCORE_SHARE * best.score);
    // Only the best match decides whether there is an answer, because one of hundreds could fit by chance.
    let answered = best.confidence >= ANSWER_THRESHOLD;
    for (place, found) in candidates.enumerate() {
        let is_best = place == 0;
        let is_confident = answered && found.confidence >= ANSWER_THRESHOLD.max(best.confidence - MAX_CONFIDENCE_GAP);
        if !is_best && !is_confident {
            continue;
        }
        let passages = &found.file.document.passages;
        let continuations = if answered { count_continuations(found, is_best) } else { 0 };
        for (offset, passage) in passages[found.index..=found.index + continuations].iter().enumerate() {
            let from_start = offset > 0 || (found.title_matches && found.opens_section);
            let Some(text) = quote(&passage.text, from_start, &ranking.weights, query) else { continue };
            let is_cut_off = text.ends_with(':') && continuations == 0;
            if (is_best || !is_cut_off) && claims.iter().all(|claim| claim.text != text) {
                claims.push(claim(found, passage, text));
            }
        }
        if is_best
            && answered
            && let Some(entry) = referred_to(found)
            && let Some(text) = quote(&entry.text, true, &ranking.weights, query)
        {
            claims.push(claim(found, entry, text));
        }
    }
    claims.truncate(MAX_CLAIMS);
    claims
}

/// For a passage that says only "See X.", as in a glossary: the start of the section X in the same document.
fn referred_to<'a>(found: &Match<'a>) -> Option<&'a Passage> {
    let document = &found.file.document;
    let title = document.passages[found.index].text.strip_prefix("See ")?.trim_end_matches('.');
    let section = document.sections.iter().position(|section| section.title.eq_ignore_ascii_case(title))?;
    document.passages.iter().find(|passage| passage.section == Some(section))
}

/// How many of the next passages complete this one: the list that it opens, or more of a section on the subject.
fn count_continuations(found: &Match, is_best: bool) -> usize {
    let passage = &found.file.document.passages[found.index];
    let rest = &found.file.document.passages[found.index + 1..];
    if !(passage.text.ends_with(':') || (is_best && found.title_matches)) {
        return 0;
    }
    let mut count = 0;
    let mut quoted_words = 0;
    let mut end_line = passage.end_line;
    for next in rest {
        let is_adjacent = next.section == passage.section && next.line <= end_line + 3;
        if !is_adjacent || quoted_words >= CONTINUATION_WORDS || is_version_note(next) {
            break;
        }
        count += 1;
        quoted_words += word_count(&next.text);
        end_line = next.end_line;
    }
    // The last passage must not introduce something that is left out.
    while count > 0 && rest[count - 1].text.ends_with(':') {
        count -= 1;
    }
    count
}

/// Quotes the sentence that has most of the question, or the first one with `from_start`, and as many of its neighbours
/// as fit. Returns `None` if that sentence is too long to quote.
fn quote(text: &str, from_start: bool, weights: &Weights, query: &mut Query) -> Option<String> {
    let mut sentences = sentences(text);
    // A last sentence that introduces a listing makes no sense without the listing.
    if sentences.len() > 1 && text.ends_with(':') {
        sentences.pop();
    }
    let coverages = sentences.iter().map(|sentence| {
        let hits = query.scan(sentence);
        weights.sum(|term| hits.credit(term))
    });
    // With the order reversed, `min_by` gives the first of the best sentences. `max_by` would give the last.
    let best = if from_start { 0 } else { coverages.enumerate().min_by(|a, b| b.1.total_cmp(&a.1))?.0 };
    if word_count(sentences[best]) > MAX_SENTENCE_WORDS {
        return None;
    }
    let fits =
        |start: usize, end: usize| sentences[start..end].iter().map(|s| word_count(s)).sum::<usize>() <= QUOTE_WORDS;
    let refers_back = words(sentences[best]).next().is_some_and(|word| is_listed(BACK_REFERENCES, word));
    let mut start = best.saturating_sub(usize::from(refers_back));
    let mut end = best + 1;
    while end < sentences.len() && fits(start, end + 1) {
        end += 1;
    }
    while start > 0 && fits(start - 1, end) {
        start -= 1;
    }
    Some(sentences[start..end].join(" "))
}

fn word_count(text: &str) -> usize {
    text.split_whitespace().count()
}

fn claim(found: &Match, passage: &Passage, text: String) -> Claim {
    let title = passage.section.map_or("", |section| &found.file.document.sections[section].title);
    let forms = [title.to_owned(), without_parameters(title)];
    let topic = forms.into_iter().find(|form| form.chars().count() <= MAX_TOPIC_CHARS).unwrap_or_default();
    let citation = Citation { file: found.file.name.clone(), line: passage.line, end_line: passage.end_line };
    Claim { text, topic, citation, confidence: found.confidence }
}
