//! An agent, a workflow or a team as a tool. A team's members and a model agent's `calls` are both offered this way.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::Tool;
use super::files::{attach_files, refer_to_files_by_name};
use crate::protocol::File;
use crate::spec::Interface;

/// Whether the target has no contract, and so gets its task as a string.
pub(crate) fn takes_text(interface: &Interface) -> bool {
    interface.accepts.versions().is_empty()
}

/// `with_files` lets the model hand files to a target that has no contract.
pub(crate) fn target_tool(name: &str, interface: &Interface, with_files: bool) -> Tool {
    let parameters = match interface.accepts.versions().first() {
        Some(contract) => refer_to_files_by_name(contract.schema.json()),
        None => {
            let task = json!({"type": "string", "description": "What to do, with everything that it needs to know"});
            let mut properties = json!({"task": task});
            if with_files {
                let description = "The names of the files in this conversation that it needs, if any";
                properties["files"] = json!({"type": "array", "items": {"type": "string"}, "description": description});
            }
            json!({"type": "object", "properties": properties, "required": ["task"]})
        }
    };
    let description = Some(interface.description.clone()).filter(|text| !text.is_empty());
    Tool { name: name.to_owned(), description: description.unwrap_or_else(|| format!("Asks {name}")), parameters }
}

/// Gives the tools of targets the descriptions that those targets have announced.
pub(crate) fn describe_targets(tools: &mut [Tool], announced: &BTreeMap<String, String>) {
    for tool in tools {
        if let Some(description) = announced.get(&tool.name) {
            tool.description.clone_from(description);
        }
    }
}

/// Turns the arguments of a call into the target's input, which has yet to be checked against its contract. `files` are
/// those of the conversation. The error is written for the model.
pub(crate) fn target_input(takes_text: bool, arguments: &Value, files: &[File]) -> Result<Value, String> {
    if !takes_text {
        return attach_files(arguments, files);
    }
    let task = arguments["task"].as_str().ok_or("the tool takes an object with the string `task`")?;
    let names = match &arguments["files"] {
        Value::Null => &[][..],
        Value::Array(names) if names.iter().all(Value::is_string) => names,
        _ => return Err("`files` is a list of names".to_owned()),
    };
    if names.is_empty() {
        return Ok(task.into());
    }
    let outlines: Value = names.iter().map(|name| json!({File::KEY: {"name": name}})).collect();
    Ok(json!({"task": task, "files": attach_files(&outlines, files)?}))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_without_a_contract_gets_a_string_unless_files_go_with_it() {
        let files = [File::new("a.pdf", "application/pdf", "x")];
        let input = |arguments| target_input(true, &arguments, &files);
        assert_eq!(input(json!({"task": "Read", "files": []})).unwrap(), "Read");
        assert_eq!(
            input(json!({"task": "Read", "files": ["a.pdf"]})).unwrap(),
            json!({"task": "Read", "files": files})
        );
        for wrong in [json!({}), json!({"task": "Read", "files": "a.pdf"}), json!({"task": "Read", "files": ["b"]})] {
            assert!(input(wrong).is_err());
        }
    }
}
