//! The checks that a step is of exactly one kind, and that it has only keys which its kind uses.

use super::{DefinitionError, HumanDuration, Step};
use crate::protocol::{Action, check_operation_name};

impl Step {
    pub(super) fn check_kind(&self) -> Result<(), DefinitionError> {
        let kinds = [
            ("agent", !self.agent.is_empty()),
            ("sleep", self.sleep.is_some()),
            ("wait_for", self.wait_for.is_some()),
            ("ask", self.ask.is_some()),
        ];
        let kinds: Vec<&str> = kinds.into_iter().filter(|(_, is_set)| *is_set).map(|(key, _)| key).collect();
        match kinds[..] {
            [] => {
                let remedy = "give it one of `agent`, `sleep`, `wait_for` or `ask`";
                Err(DefinitionError::new(&[], format!("step `{}` does nothing", self.id), remedy))
            }
            [kind] => self.check_keys_of(kind).and_then(|()| self.check_literals()),
            [one, other, ..] => {
                let cause = format!("step `{}` has both `{one}` and `{other}`", self.id);
                Err(DefinitionError::new(&[other], cause, "a step does one thing, so make two steps of it"))
            }
        }
    }

    /// Refuses a key that would have no effect on a step of this kind.
    fn check_keys_of(&self, kind: &str) -> Result<(), DefinitionError> {
        const AGENT: &[&str] = &["agent"];
        const RECEIVING: &[&str] = &["wait_for", "ask"];
        let for_input = match kind {
            "sleep" => "a sleep passes on what it gets, so put `input` on the next step",
            _ => "remove it; the step's output is the signal's payload",
        };
        let (for_produces, for_timeout) = match kind {
            "agent" => ("set `produces` in the callee's own table", "set `timeout` in the agent's own table"),
            _ => ("remove it; a sleep passes on what it gets", "remove it; `sleep` says how long the step takes"),
        };
        // Each entry is a key, whether it is set, the kinds that take it, and the remedy for the other kinds.
        let keys = [
            ("input", self.input.is_some(), &["agent", "ask"][..], for_input),
            ("produces", self.produces.is_some(), RECEIVING, for_produces),
            ("timeout", self.timeout.is_some(), RECEIVING, for_timeout),
            ("gate", self.gate.is_some(), AGENT, "remove it; to repeat this step, use `revise`"),
            ("approve", self.approve.is_some(), AGENT, "move it to a step with `agent`, or add a step with `ask`"),
            ("approve_when", self.approve_when.is_some(), AGENT, "to wait only in some cases, use `when`"),
            ("undo", self.undo.is_some(), AGENT, "move it to the step whose work it reverses"),
        ];
        for (key, is_set, kinds, remedy) in keys {
            if is_set && !kinds.contains(&kind) {
                let cause = format!("`{key}` has no effect on a step with `{kind}`");
                return Err(DefinitionError::new(&[key], cause, remedy));
            }
        }
        Ok(())
    }

    /// Checks the values that are not templates. The others are checked when they are rendered.
    fn check_literals(&self) -> Result<(), DefinitionError> {
        for (key, text) in self.wait_templates().filter(|(_, text)| !is_template(text)) {
            let (cause, remedy) = match key {
                "wait_for" => match check_operation_name(text) {
                    Ok(()) => continue,
                    Err(rule) => ("`wait_for` is not the name of a signal".to_owned(), rule),
                },
                "ask" if text.trim().is_empty() => {
                    ("`ask` is empty".to_owned(), "write the question that the person is to answer".to_owned())
                }
                "ask" if text.len() > Action::MAX_QUESTION_BYTES => (
                    format!("`ask` has over {} bytes", Action::MAX_QUESTION_BYTES),
                    "put the rest in `input`, which the person is shown".to_owned(),
                ),
                "ask" => continue,
                _ => match HumanDuration::parse(text) {
                    Ok(_) => continue,
                    Err(cause) => (cause, "write a number with its unit, or a template that gives one".to_owned()),
                },
            };
            return Err(DefinitionError::new(&[key], cause, remedy));
        }
        Ok(())
    }
}

fn is_template(text: &str) -> bool {
    ["{{", "{%", "{#", "${"].iter().any(|opening| text.contains(opening))
}
