//! Tool calls for a server that has none: the tools become a schema, and the answer is read back as calls.

use serde_json::{Map, Value, json};

use super::draft::{parse_arguments, refuse_call};
use super::schema::{DEFINITIONS, visit_references};
use super::{Chat, Completion, Message, RawJson, ToolCall, find_json};
use crate::chat::match_name;

const FINAL: &str = "final_answer";
/// A small model that is free to go on with a list often does so until it runs out of tokens.
const MOST_ACTIONS: usize = 8;
const ACTION_OPENING: &str = r#"{"tool":""#;

/// The chat with its tools in words and in its schema.
pub(super) fn prepare(chat: &Chat) -> Chat {
    let mut definitions = Map::new();
    let answer = chat.schema.clone().unwrap_or_else(|| json!({"type": "string"}));
    let tools = chat.tools.iter().map(|tool| (tool.name.as_str(), "arguments", &tool.parameters));
    let choices = tools.chain((!chat.require_tool).then_some((FINAL, "answer", &answer)));
    let action = |(number, (name, key, schema)): (usize, (&str, &str, &Value))| {
        let mut fields = vec![("tool", json!({"type": "string", "enum": [name]}))];
        if key == "answer" || takes_arguments(schema) {
            fields.push((key, embed(schema, &format!("t{number}"), &mut definitions)));
        }
        object(fields)
    };
    let action = json!({"anyOf": choices.enumerate().map(action).collect::<Vec<_>>()});
    let mut schema = match chat.require_tool {
        true => object(vec![("action", action)]),
        false => object(vec![(
            "actions",
            json!({"type": "array", "items": action, "minItems": 1, "maxItems": MOST_ACTIONS}),
        )]),
    };
    if !definitions.is_empty() {
        schema["$defs"] = definitions.into();
    }
    let mut system = format!("{}\n\nYou act by naming tools in JSON. The tools:", chat.system);
    system.extend(chat.tools.iter().map(|tool| format!("\n- {}: {}", tool.name, tool.description)));
    if !chat.require_tool {
        system += &format!("\n- {FINAL}: Ends the work. Use it alone, once you need no other tool.");
    }
    Chat { system: system.trim_start().to_owned(), messages: flatten(chat), schema: Some(schema), ..Chat::default() }
}

/// The conversation with its calls and their results as plain text, for a request that offers no tools.
pub(super) fn flatten(chat: &Chat) -> Vec<Message> {
    let mut asked: &[ToolCall] = &[];
    let mut messages = Vec::new();
    for message in &chat.messages {
        messages.push(match message {
            Message::Assistant { calls, .. } if !calls.is_empty() => {
                asked = calls;
                let actions =
                    calls.iter().map(|call| json!({"tool": call.name, "arguments": call.sendable_arguments()}));
                Message::Assistant {
                    text: json!({"actions": actions.collect::<Vec<_>>()}).to_string(),
                    calls: Vec::new(),
                }
            }
            Message::ToolResult { call_id, content, is_error } => {
                let name = asked.iter().find(|call| call.id == *call_id).map_or("the tool", |call| &call.name);
                Message::User(format!("{} of {name}:\n{content}", if *is_error { "Error" } else { "Result" }))
            }
            other => other.clone(),
        });
    }
    messages
}

/// The completion as a server with tools would have given it. What names no tool is left as text.
pub(super) fn restore(chat: &Chat, completion: Completion) -> Completion {
    let Some(said) = find_json(&completion.text).ok().filter(|_| !completion.cut_off) else { return completion };
    let listed = said.find("actions").or(said.find("action")).unwrap_or(said);
    let actions: Vec<RawJson> = if listed.is_array() { listed.items().collect() } else { vec![listed] };
    let tool_of = |action: RawJson| {
        let written = action.find("tool").filter(|name| name.is_string())?.text();
        Some(match_name(&written, chat.tool_names().chain([FINAL])).map_or(written, str::to_owned))
    };
    let check_keys = |action: RawJson| said.check_keys().and_then(|()| action.check_keys());
    let call = |(number, &action): (usize, &RawJson)| {
        let name = tool_of(action).filter(|name| name != FINAL)?;
        let arguments = match (check_keys(action), action.get("arguments")) {
            (Err(unkept), _) => Err(refuse_call(&unkept)),
            // Here a string is the value itself, for a member whose contract takes one.
            (Ok(()), string) if string.is_string() && string.parse().is_ok() => Ok(string.text().into()),
            (Ok(()), arguments) => parse_arguments(arguments.as_written()),
        };
        Some(ToolCall { id: format!("call_{}_{number}", chat.messages.len()), name, arguments, reasoning: None })
    };
    let calls: Vec<ToolCall> = actions.iter().enumerate().filter_map(call).collect();
    let last = actions.iter().copied().find(|action| tool_of(*action).is_some_and(|name| name == FINAL));
    let text = match last {
        _ if !calls.is_empty() => String::new(),
        Some(last) if chat.schema.is_some() && check_keys(last).is_ok() => {
            last.find("answer").map_or_else(|| "null".to_owned(), RawJson::compact)
        }
        Some(last) if chat.schema.is_none() && last.get("answer").is_given() => last.get("answer").words(),
        _ => completion.text,
    };
    Completion { text, calls, ..completion }
}

/// An answer up to the name of its tool, for the model to go on with.
pub(super) fn begun() -> Message {
    Message::Assistant { text: format!(r#"{{"action":{ACTION_OPENING}"#), calls: Vec::new() }
}

/// The call that `rest` makes of [`begun`], if it is whole: a closed object, or the closed name of a tool that takes
/// no arguments. What the model writes after that does not matter.
pub(super) fn restore_begun(chat: &Chat, rest: &str) -> Option<Completion> {
    let name = match_name(rest.split_once('"')?.0, chat.tool_names());
    let action = match chat.tools.iter().any(|tool| Some(&*tool.name) == name && !takes_arguments(&tool.parameters)) {
        true => json!({"tool": name}).to_string(),
        false => format!("{ACTION_OPENING}{rest}"),
    };
    let action = RawJson::new(RawJson::starting(&action).as_written()).ok()?.as_written();
    let completion = Completion { text: format!(r#"{{"action":{action}}}"#), ..Completion::default() };
    Some(restore(chat, completion)).filter(|completion| !completion.calls.is_empty())
}

fn takes_arguments(parameters: &Value) -> bool {
    *parameters != json!({"type": "object", "properties": {}})
}

fn object(fields: Vec<(&str, Value)>) -> Value {
    let required: Vec<&str> = fields.iter().map(|(name, _)| *name).collect();
    let properties: Map<_, _> = fields.into_iter().map(|(name, schema)| (name.to_owned(), schema)).collect();
    json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false})
}

/// A schema as part of another. Its definitions move to the other's root, under names of their own.
fn embed(schema: &Value, prefix: &str, definitions: &mut Map<String, Value>) -> Value {
    let (mut schema, mut refers_to_itself) = (schema.clone(), false);
    visit_references(&mut schema, &mut |target| {
        let defined = DEFINITIONS.iter().find_map(|keyword| target.strip_prefix(&format!("#/{keyword}/")));
        refers_to_itself |= defined.is_none();
        *target = match defined {
            Some(name) => format!("#/$defs/{prefix}_{name}"),
            None => format!("#/$defs/{prefix}{}", target.trim_start_matches('#')),
        };
    });
    if let Some(fields) = schema.as_object_mut() {
        fields.retain(|keyword, _| keyword != "$schema" && keyword != "$id");
        for keyword in DEFINITIONS {
            if let Some(Value::Object(own)) = fields.shift_remove(keyword) {
                definitions.extend(own.into_iter().map(|(name, schema)| (format!("{prefix}_{name}"), schema)));
            }
        }
    }
    if refers_to_itself {
        definitions.insert(prefix.to_owned(), schema.clone());
    }
    schema
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::chat::Tool;
    use crate::contract::Schema;

    fn chat() -> Chat {
        let tool = |name: &str, kind: &str| Tool {
            name: name.to_owned(),
            description: String::new(),
            parameters: json!({"type": "object", "properties": {"x": {"$ref": "#/$defs/X"}}, "$defs": {"X": {"type": kind}}}),
        };
        Chat { tools: vec![tool("a", "string"), tool("b", "integer")], ..Chat::default() }
    }

    #[test]
    fn tools_whose_definitions_share_a_name_keep_their_own() {
        let schema = Schema::compile(prepare(&chat()).schema.unwrap()).unwrap();
        let fits =
            |tool: &str, x: Value| schema.check(&json!({"actions": [{"tool": tool, "arguments": {"x": x}}]})).is_ok();
        assert_eq!(
            [fits("a", json!("s")), fits("b", json!(1)), fits("a", json!(1)), fits("c", json!(1))],
            [true, true, false, false]
        );
    }

    #[test]
    fn a_begun_call_counts_only_once_it_is_closed() {
        let name = |rest| restore_begun(&chat(), rest).map(|completion| completion.calls[0].name.clone());
        assert_eq!(name(r#"a"},"required":["#).as_deref(), Some("a"));
        assert_eq!(name(r#"a","arguments":{"x":"ha"#), None);
    }

    #[test]
    fn a_call_with_two_sets_of_arguments_is_refused() {
        let text = r#"{"tool": "b", "arguments": {"x": 1}, "arguments": {"x": 2}}"#.to_owned();
        let calls = restore(&chat(), Completion { text, ..Completion::default() }).calls;
        assert!(calls[0].arguments.as_ref().unwrap_err().contains("at $.arguments, the key is given twice"));
    }

    #[test]
    fn an_answer_beside_calls_waits_for_their_results() {
        let read = |said: Value| restore(&chat(), Completion { text: said.to_string(), ..Completion::default() });
        let answer = json!({"tool": FINAL, "answer": "done"});
        let both = read(json!({"actions": [{"tool": "a", "arguments": {"x": "s"}}, answer]}));
        assert_eq!((both.text.as_str(), &both.calls[0].arguments), ("", &Ok(json!({"x": "s"}))));
        assert_eq!(read(json!({"actions": [answer]})).text, "done");
    }
}
