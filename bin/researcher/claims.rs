//! Turns the best passages into quotations.

use crate::citation::Citation;
use crate::english::{BACK_REFERENCES, listed};
use crate::findings::{ANSWERED, Claim};
use crate::markup::Passage;
use crate::query::{Query, words};
use crate::rank::{Match, Ranking, Weights, is_version_note, without_parameters};
use crate::sentences::sentences;

/// More than a brief holds, so that the writer can replace what a review faults.
const MAX_CLAIMS: usize = 12;
const QUOTE_WORDS: usize = 60;
/// How many words of what follows a passage may be quoted with it.
const SEQUEL_WORDS: usize = 60;
/// A longer "sentence" is a run of data, and quoting part of it could change its sense.
const MAX_SENTENCE_WORDS: usize = 200;
/// A passage that scores under this share of the best one would only pad the brief.
const RIVAL: f64 = 0.75;
/// So would one whose confidence is lower by more than this.
const RIVAL_DOUBT: f64 = 0.15;
const MAX_TOPIC_CHARS: usize = 80;

pub fn select(ranking: &Ranking, query: &mut Query) -> Vec<Claim> {
    let Some(best) = ranking.matches.first() else { return Vec::new() };
    let mut claims = Vec::<Claim>::new();
    let rivals = ranking.matches.iter().take_while(|found| found.score >= RIVAL * best.score);
    // Only the best match decides whether there is an answer: among hundreds, one would fit by chance.
    let answered = best.confidence >= ANSWERED;
    for (place, found) in rivals.enumerate() {
        if place > 0 && !(answered && found.confidence >= ANSWERED.max(best.confidence - RIVAL_DOUBT)) {
            continue;
        }
        let passages = &found.file.document.passages;
        let sequels = if answered { sequels(found, place == 0) } else { 0 };
        for (offset, passage) in passages[found.index..=found.index + sequels].iter().enumerate() {
            let from_start = offset > 0 || (found.titled && found.leads);
            let Some(text) = quote(&passage.text, from_start, &ranking.weights, query) else { continue };
            let leads_nowhere = text.ends_with(':') && sequels == 0;
            if (place == 0 || !leads_nowhere) && claims.iter().all(|claim| claim.text != text) {
                claims.push(claim(found, passage, text));
            }
        }
        if let Some(entry) = referred_to(found).filter(|_| place == 0 && answered) {
            claims.extend(quote(&entry.text, true, &ranking.weights, query).map(|text| claim(found, entry, text)));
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
fn sequels(found: &Match, is_best: bool) -> usize {
    let (passage, rest) =
        (&found.file.document.passages[found.index], &found.file.document.passages[found.index + 1..]);
    if !(passage.text.ends_with(':') || (is_best && found.titled)) {
        return 0;
    }
    let (mut quoted, mut end_line) = (0, passage.end_line);
    let completes = |next: &&Passage| {
        let fits = next.section == passage.section && next.line <= end_line + 3 && quoted < SEQUEL_WORDS;
        (quoted, end_line) = (quoted + length(&next.text), next.end_line);
        fits && !is_version_note(next)
    };
    let mut count = rest.iter().take_while(completes).count();
    while count > 0 && rest[count - 1].text.ends_with(':') {
        count -= 1;
    }
    count
}

/// The first sentence or the one with most of the question, and as many of its neighbours as fit.
fn quote(text: &str, from_start: bool, weights: &Weights, query: &mut Query) -> Option<String> {
    let mut sentences = sentences(text);
    // A last sentence that introduces a listing leads nowhere without it.
    if sentences.len() > 1 && text.ends_with(':') {
        sentences.pop();
    }
    let worth = sentences.iter().map(|sentence| {
        let hits = query.scan(sentence);
        weights.sum(|term| hits.credit(term))
    });
    let best = if from_start { 0 } else { worth.enumerate().min_by(|a, b| b.1.total_cmp(&a.1))?.0 };
    if length(sentences[best]) > MAX_SENTENCE_WORDS {
        return None;
    }
    let fits = |start: usize, end: usize| sentences[start..end].iter().map(|s| length(s)).sum::<usize>() <= QUOTE_WORDS;
    let leans_back = words(sentences[best]).next().is_some_and(|word| listed(BACK_REFERENCES, word));
    let mut start = best.saturating_sub(usize::from(leans_back));
    let mut end = best + 1;
    while end < sentences.len() && fits(start, end + 1) {
        end += 1;
    }
    while start > 0 && fits(start - 1, end) {
        start -= 1;
    }
    Some(sentences[start..end].join(" "))
}

fn length(text: &str) -> usize {
    text.split_whitespace().count()
}

fn claim(found: &Match, passage: &Passage, text: String) -> Claim {
    let title = passage.section.map_or("", |section| &found.file.document.sections[section].title);
    let forms = [title.to_owned(), without_parameters(title)];
    let topic = forms.into_iter().find(|form| form.chars().count() <= MAX_TOPIC_CHARS).unwrap_or_default();
    let citation = Citation { file: found.file.name.clone(), line: passage.line, end_line: passage.end_line };
    Claim { text, topic, citation, confidence: found.confidence }
}
