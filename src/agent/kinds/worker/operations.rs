//! The calls of a worker that ask for operations: their parameters, and the values of their answers. No I/O.

use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::agent::host::operations::{invalid, milliseconds};
use crate::agent::host::performing::Performed;
use crate::protocol::{Action, Contender, Payload, TaskError};
use crate::spec::HumanDuration;
use crate::text::clip;

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Request {
    Call {
        target: String,
        #[serde(default)]
        input: Value,
        undo: Option<String>,
    },
    Sleep {
        duration: Value,
    },
    WaitFor {
        schema: Option<Value>,
        timeout: Option<Value>,
    },
    Ask {
        question: String,
        #[serde(default)]
        show: Value,
        schema: Option<Value>,
        timeout: Option<Value>,
    },
    Approve {
        tool: String,
        #[serde(default)]
        arguments: Value,
        schema: Option<Value>,
    },
    First {
        of: Vec<Inner>,
    },
}

#[derive(Deserialize)]
struct Inner {
    method: String,
    params: Option<Value>,
}

pub(super) fn is_operation(method: &str) -> bool {
    matches!(method, "call" | "sleep" | "wait_for" | "ask" | "approve" | "first")
}

/// Returns the operation's name, and what it asks for.
pub(super) fn parse(method: &str, params: Option<Value>) -> Result<(String, Action), TaskError> {
    let params = params.unwrap_or_default();
    let Some(name) = params["name"].as_str().map(str::to_owned) else {
        return Err(invalid(&params["name"].to_string(), format!("the `name` of a `{method}` must be a string")));
    };
    let request = Value::Object([(method.to_owned(), params)].into_iter().collect());
    let request = serde_json::from_value(request).map_err(|error| invalid(&name, error.to_string()))?;
    let duration = |value: Value| duration_ms(&value).map_err(|why| invalid(&name, why));
    let action = match request {
        Request::Call { target, input, undo } => Action::Call { target, input: Payload::new(input), undo },
        Request::Sleep { duration: value } => Action::Sleep { duration_ms: duration(value)? },
        Request::WaitFor { schema, timeout } => {
            Action::WaitFor { schema: schema.map(Payload::new), timeout_ms: timeout.map(duration).transpose()? }
        }
        Request::Ask { question, show, schema, timeout } => Action::Ask {
            question,
            show: Payload::new(show),
            schema: schema.map(Payload::new),
            timeout_ms: timeout.map(duration).transpose()?,
        },
        Request::Approve { tool, arguments, schema } => Action::Approve {
            tool,
            arguments: Payload::new(arguments),
            schema: Payload::new(schema.unwrap_or_else(|| json!({}))),
            doubt: None,
        },
        Request::First { of } => {
            let contender =
                |Inner { method, params }| parse(&method, params).map(|(name, action)| Contender { name, action });
            Action::First { of: of.into_iter().map(contender).collect::<Result<_, _>>()? }
        }
    };
    Ok((name, action))
}

fn duration_ms(value: &Value) -> Result<u64, String> {
    let seconds = value.as_f64().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    match (value.as_str(), seconds) {
        (Some(text), _) => milliseconds(HumanDuration::parse(text)?.0),
        (None, Some(duration)) => milliseconds(duration),
        (None, None) => {
            Err(format!("{} is not a duration such as \"48h\", or a number of seconds", clip(&value.to_string(), 80)))
        }
    }
}

/// The `value` of the answer, or its `error`.
pub(super) fn answer(is_first: bool, performed: Performed) -> Result<Value, Value> {
    let Performed { name, index, result, .. } = performed;
    let output = result.map_err(|TaskError { class, code, message, violation }| {
        let mut error = json!({"class": class, "code": code, "message": message, "operation": name});
        if let Some(violation) = violation {
            error["mismatches"] = json!(violation.mismatches);
        }
        error
    })?;
    let result = output.map_or(Value::Null, |output| Value::from_iter([("value", output)]));
    if is_first {
        return Ok(Value::from_iter([("index", index.into()), ("name", name.into()), ("result", result)]));
    }
    Ok(result)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duration_is_text_or_seconds_and_a_bad_one_is_named() {
        let sleep = |duration: Value| parse("sleep", Some(json!({"name": "nap", "duration": duration})));
        for (duration, duration_ms) in [(json!("2m"), 120_000), (json!(1.5), 1500), (json!(0.0001), 1), (json!(0), 0)] {
            assert_eq!(sleep(duration).unwrap().1, Action::Sleep { duration_ms });
        }
        for (duration, shown) in
            [(json!("soon"), "soon"), (json!(-1), "-1"), (json!(null), "null"), (json!(1e12), "100")]
        {
            let error = sleep(duration).unwrap_err();
            assert!(error.code == "invalid_operation" && error.message.contains("\"nap\""), "{error:?}");
            assert!(error.message.contains(shown), "{error:?}");
        }
    }
}
