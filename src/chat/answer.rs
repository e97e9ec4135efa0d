//! Checks a model's final answer against its contract.

use serde_json::Value;

use super::{Completion, find_json};
use crate::contract::{Contract, Schema};
use crate::json::ParseError;
use crate::protocol::{ContractId, Mismatch, Outcome, Payload, Side, Status, TaskError, Violation};
use crate::text::clip;

/// The form that a final answer must have: JSON that fits the schema or, without a schema, any text.
#[derive(Clone, Copy, Default)]
pub(crate) struct AnswerShape<'a> {
    pub schema: Option<&'a Schema>,
    pub contract: Option<&'a ContractId>,
}

impl<'a> AnswerShape<'a> {
    pub fn of(contract: Option<&'a Contract>) -> Self {
        Self { schema: contract.map(|contract| &contract.schema), contract: contract.map(|contract| &contract.id) }
    }

    pub fn json(self) -> Option<Value> {
        self.schema.map(|schema| schema.json().clone())
    }

    /// Turns the answer into an outcome. A failed outcome has the violation and the output that was refused.
    ///
    /// If the model `had_tools`, text that was cut off is refused, since it may only have been leading up to a call.
    pub fn judge(self, completion: &Completion, had_tools: bool) -> Outcome {
        let text = completion.text.trim();
        let refuse = |output: Value, mismatches| Outcome {
            output: Payload::new(output),
            ..Outcome::failed(Violation::new(Side::Output, self.contract, mismatches).into())
        };
        let refuse_text = |expected: &str, actual: &str| {
            refuse(clip(text, 100_000).into(), vec![Mismatch::new("$", expected, actual)])
        };
        if completion.cut_off && (had_tools || self.schema.is_some() || text.is_empty()) {
            return refuse_text("a shorter answer", "one that was cut off at `max_tokens`");
        }
        if !completion.calls.is_empty() {
            return refuse_text("the final answer", "a tool call");
        }
        let Some(schema) = self.schema else {
            let mut outcome = Outcome::complete(Payload::new(text.into()));
            if completion.cut_off {
                outcome.status = Status::Partial;
                outcome.caveats.push("the model's answer was cut off at `max_tokens`".to_owned());
            }
            return if text.is_empty() { refuse_text("an answer", "nothing") } else { outcome };
        };
        let not_json = |why: &str| refuse_text("JSON", &format!("{:?} ({why})", clip(text, 80)));
        let output = match find_json(text).map(|found| found.parse()) {
            Ok(Ok(output)) => output,
            Ok(Err(ParseError::LossyValue(lossy))) => {
                let actual = format!("one that cannot: {}; {}", lossy.what(), lossy.remedy());
                let mismatch = Mismatch::new(lossy.path, "a value that can be kept as it is", actual);
                return refuse(clip(text, 100_000).into(), vec![mismatch]);
            }
            Ok(Err(error)) => return not_json(&error.to_string()),
            Err(why) => return not_json(&why),
        };
        let mut mismatches = schema.check(&output).err().unwrap_or_default();
        let stated = output["confidence"].as_f64();
        let confidence = stated.unwrap_or(1.0);
        if !(0.0..=1.0).contains(&confidence) && mismatches.iter().all(|known| known.path != "$.confidence") {
            mismatches.push(Mismatch::new("$.confidence", "a number from 0 to 1", confidence.to_string()));
        }
        if !mismatches.is_empty() {
            return refuse(output, mismatches);
        }
        Outcome { contract: self.contract.cloned(), ..Outcome::complete(Payload::new(output)).with_confidence(stated) }
    }
}

/// The message that tells the model why its answer was refused, and asks for a corrected one.
pub(crate) fn repair_request(error: &TaskError) -> String {
    let mismatches = error.violation.iter().flat_map(|violation| &violation.mismatches);
    let listed: String =
        mismatches.map(|m| format!("\n- at {}, expected {}, got {}", m.path, m.expected, m.actual)).collect();
    format!("That answer cannot be used:{listed}\nGive the whole answer again, corrected.")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn said(text: &str, cut_off: bool) -> Completion {
        Completion { text: text.to_owned(), cut_off, ..Completion::default() }
    }

    #[test]
    fn json_is_held_to_its_schema_and_its_confidence_to_the_range() {
        let schema = Schema::compile(json!({"type": "object", "required": ["a"]})).unwrap();
        let judge = |text| AnswerShape { schema: Some(&schema), contract: None }.judge(&said(text, false), false);
        let good = judge("Sure:\n```json\n{\"a\": 1, \"confidence\": 0.4}\n```");
        assert_eq!((good.status, good.confidence), (Status::Complete, 0.4));
        let told = repair_request(&judge(r#"{"confidence": 20}"#).error.unwrap());
        assert!(told.contains("$.a") && told.contains("a number from 0 to 1, got 20"), "{told}");
        assert_eq!(judge("no").output.to_value(), "no");
    }

    #[test]
    fn text_that_was_cut_off_is_partial_unless_it_may_have_led_to_a_call() {
        assert_eq!(AnswerShape::default().judge(&said("Once upon", true), false).status, Status::Partial);
        assert_eq!(AnswerShape::default().judge(&said("Let me look", true), true).status, Status::Failed);
        assert_eq!(AnswerShape::default().judge(&said(" ", false), false).status, Status::Failed);
    }
}
