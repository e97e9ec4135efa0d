//! Chooses the claims that fit a brief, and lays them out.

use crate::citation::Citation;
use crate::draft::{Draft, SOURCES, Statement};
use crate::findings::{ANSWERED, Claim, Findings};
use crate::review::{Fault, Review};

/// A brief stops growing at the first length, and no further claim may take it past the second.
const ENOUGH_WORDS: usize = 135;
const MAX_WORDS: usize = 175;
/// From this confidence on, a miss is near enough to be worth a look.
const NEAR_MISS: f64 = 0.4;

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
        self.usable().filter(|claim| claim.confidence.min(self.findings.confidence) >= ANSWERED).collect()
    }

    /// Without statements, the draft says that there is no answer.
    pub fn into_draft(self, statements: Vec<Statement>) -> Draft {
        let (findings, answered) = (self.findings, !statements.is_empty());
        let best = self.usable().map(|claim| claim.confidence).fold(0.0, f64::max).min(findings.confidence);
        let (text, confidence) = if answered {
            (lay_out(&statements), best)
        } else if best >= ANSWERED {
            ("The documents do not answer this question: the passages found only share its words.".to_owned(), 0.0)
        } else if findings.confidence >= ANSWERED && !self.withdrawn.is_empty() {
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
    let (mut chosen, mut words) = (Vec::<Statement>::new(), 0);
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

fn lay_out(statements: &[Statement]) -> String {
    let (mut paragraphs, mut sources) = (Vec::new(), vec![SOURCES.to_owned()]);
    let mut above = None;
    for (number, Statement { text, topic, citation }) in (1..).zip(statements) {
        let is_new = above.replace((topic, &citation.file)) != Some((topic, &citation.file));
        let mut lead = Vec::new();
        if is_new && !topic.is_empty() {
            lead.push(if topic.ends_with(['?', ':', '.', '!']) { topic.clone() } else { format!("{topic}:") });
        }
        let mut lines = text.lines().peekable();
        lead.extend(lines.next_if(|line| !line.starts_with("    ")).map(str::to_owned));
        lead.push(format!("[{number}]"));
        paragraphs.push(lines.fold(lead.join(" "), |paragraph, code| format!("{paragraph}\n{code}")));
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
