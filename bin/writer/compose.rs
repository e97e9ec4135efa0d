//! Chooses the claims that fit a brief, and lays them out.

use super::citation::Citation;
use super::draft::{Draft, SOURCES_HEADING, Statement};
use super::findings::{ANSWER_THRESHOLD, Claim, Findings};
use super::review::{Fault, Review};

/// A brief of this many words takes no more claims.
const ENOUGH_WORDS: usize = 135;
/// No claim after the first may make a brief longer than this.
const MAX_WORDS: usize = 175;
/// A brief with no answer still names the closest passage, if that has at least this confidence.
const NEAR_MISS: f64 = 0.4;

/// Writes a draft without a model. Every fault in `feedback` withdraws its passage, since a quotation cannot be
/// reworded.
pub fn compose(findings: &Findings, feedback: Option<&Review>) -> Draft {
    let evidence = Evidence::new(findings, feedback, |_| true);
    let statements = choose(&evidence.answers());
    evidence.into_draft(statements)
}

/// The findings, less the passages that reviews have ruled out.
pub struct Evidence<'a> {
    findings: &'a Findings,
    withdrawn: Vec<Citation>,
}

impl<'a> Evidence<'a> {
    /// `rules_out` says which kinds of fault in the last review withdraw the passage that they are about.
    pub fn new(findings: &'a Findings, feedback: Option<&Review>, rules_out: impl Fn(Fault) -> bool) -> Self {
        let mut withdrawn = feedback.map(|review| review.withdrawn.clone()).unwrap_or_default();
        let reasons = feedback.iter().flat_map(|review| &review.reasons).filter(|reason| rules_out(reason.fault));
        for citation in reasons.filter_map(|reason| reason.citation.as_ref()) {
            if !withdrawn.contains(citation) {
                withdrawn.push(citation.clone());
            }
        }
        Self { findings, withdrawn }
    }

    fn usable(&self) -> impl Iterator<Item = &'a Claim> {
        self.findings.claims.iter().filter(|claim| !self.withdrawn.contains(&claim.citation))
    }

    /// The claims that match the question well enough to be stated.
    pub fn answers(&self) -> Vec<&'a Claim> {
        self.usable().filter(|claim| claim.confidence.min(self.findings.confidence) >= ANSWER_THRESHOLD).collect()
    }

    /// Without statements, the draft says that there is no answer.
    pub fn into_draft(self, statements: Vec<Statement>) -> Draft {
        let findings = self.findings;
        let answered = !statements.is_empty();
        let best = self.usable().map(|claim| claim.confidence).fold(0.0, f64::max).min(findings.confidence);
        let (text, confidence) = if answered {
            (lay_out(&statements), best)
        } else if best >= ANSWER_THRESHOLD {
            ("The documents do not answer this question: the passages found only share its words.".to_owned(), 0.0)
        } else if findings.confidence >= ANSWER_THRESHOLD && !self.withdrawn.is_empty() {
            let text =
                "The documents do not confirm an answer to this question: the passages found did not pass review.";
            (text.to_owned(), best)
        } else {
            (no_answer(&findings.unknown_words, self.usable().next()), best)
        };
        Draft { question: findings.question.clone(), answered, text, statements, confidence, withdrawn: self.withdrawn }
    }
}

fn choose(claims: &[&Claim]) -> Vec<Statement> {
    let mut chosen: Vec<Statement> = Vec::new();
    let mut words = 0;
    for claim in claims {
        let same_topic = |s: &Statement| s.topic == claim.topic && s.citation.file == claim.citation.file;
        let label = if chosen.iter().any(same_topic) { "" } else { &claim.topic };
        let length = claim.text.split_whitespace().chain(label.split_whitespace()).count();
        if !chosen.is_empty() && (words >= ENOUGH_WORDS || words + length > MAX_WORDS) {
            continue;
        }
        words += length;
        // Statements on one topic stand together, in the order of their document.
        let later = chosen.iter().position(|s| same_topic(s) && s.citation.line > claim.citation.line);
        let at = later.or(chosen.iter().rposition(same_topic).map(|last| last + 1)).unwrap_or(chosen.len());
        let Claim { text, topic, citation, .. } = Claim::clone(claim);
        chosen.insert(at, Statement { text, topic, citation });
    }
    chosen
}

/// The text of the brief: a paragraph for each statement, and then the list of sources.
fn lay_out(statements: &[Statement]) -> String {
    let mut paragraphs = Vec::new();
    let mut sources = vec![SOURCES_HEADING.to_owned()];
    let mut previous_section = None;
    for (number, Statement { text, topic, citation }) in (1..).zip(statements) {
        let section = Some((topic, &citation.file));
        let mut first_line = Vec::new();
        if section != previous_section && !topic.is_empty() {
            first_line.push(if topic.ends_with(['?', ':', '.', '!']) { topic.clone() } else { format!("{topic}:") });
        }
        previous_section = section;

        // The mark goes after the prose and before any code.
        let mut lines = text.lines().peekable();
        if let Some(prose) = lines.next_if(|line| !line.starts_with("    ")) {
            first_line.push(prose.to_owned());
        }
        first_line.push(format!("[{number}]"));
        let mut paragraph = first_line.join(" ");
        for code in lines {
            paragraph.push('\n');
            paragraph.push_str(code);
        }
        paragraphs.push(paragraph);
        sources.push(format!("[{number}] {citation}"));
    }
    format!("{}\n\n{}", paragraphs.join("\n\n"), sources.join("\n"))
}

fn no_answer(unknown_words: &[String], closest: Option<&Claim>) -> String {
    let mut text = "The documents do not answer this question, as far as a search for its words can tell.".to_owned();
    if !unknown_words.is_empty() {
        text += &format!(" It found no mention of \"{}\".", unknown_words.join("\" or \""));
    }
    if let Some(claim) = closest.filter(|claim| claim.confidence >= NEAR_MISS) {
        text += &format!(" The closest passage, which matches only in part, is {}.", claim.citation);
    }
    text
}
