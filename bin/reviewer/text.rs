//! Checks that the text, which is what a person reads, says what the statements say and no more.

use super::compare::{is_negation, words};
use super::draft::{Draft, SOURCES_HEADING};

pub fn check(draft: &Draft) -> Result<(), String> {
    if draft.statements.is_empty() {
        let says_no_answer = !draft.answered && words(&draft.text).iter().any(|word| is_negation(word));
        if says_no_answer {
            return Ok(());
        }
        return Err("the text neither cites a source nor says that it has none".to_owned());
    }
    let (body, list) =
        draft.text.rsplit_once(&format!("\n{SOURCES_HEADING}\n")).ok_or("the text has no list of sources")?;
    let body = words(body);
    let mut listed = list.lines();
    let mut rest = body.as_slice();
    for (number, statement) in (1..).zip(&draft.statements) {
        let mark = format!("[{number}]");
        if listed.next() != Some(&format!("{mark} {}", statement.citation)) {
            return Err(format!("the list of sources does not give {mark} as {}", statement.citation));
        }
        let text = statement.text.as_str();
        let (prose, code) =
            if text.starts_with("    ") { ("", text) } else { text.split_once('\n').unwrap_or((text, "")) };
        // The writer leaves out a topic that the statement before has already named.
        let forms = [statement.topic.as_str(), ""].map(|topic| words(&format!("{topic} {prose} {mark} {code}")));
        rest = forms
            .iter()
            .find_map(|form| rest.strip_prefix(form.as_slice()))
            .ok_or_else(|| format!("the text at {mark} differs from statement {number}"))?;
    }
    let extra = rest.join(" ") + &listed.collect::<String>();
    if extra.trim().is_empty() { Ok(()) } else { Err(format!("the text goes on without a source: \"{extra}\"")) }
}
