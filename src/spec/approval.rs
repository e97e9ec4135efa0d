//! The `approve` table of a model agent or a team, which says which tool calls a person must see first.

use std::borrow::Cow;
use std::collections::BTreeMap;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::template::{Scope, names_in_expression};
use super::{DefinitionError, Limits};
use crate::text::clip;

const ARGUMENTS: &str = "arguments";

/// A rule for each tool, by the tool's name in the manifest: `refund`, `shop.cancel_order` or `shop.*`. A team's rules
/// are a stored format, as a part of its plan.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Value")]
pub(crate) struct ApprovalRules(BTreeMap<String, Rule>);

#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(untagged)]
enum Rule {
    Fixed(bool),
    /// A condition over `arguments`.
    When(String),
}

/// A call that a person must approve.
pub(crate) struct Hold {
    /// Why its rule could not be decided, if that is the reason.
    pub doubt: Option<String>,
}

impl TryFrom<Value> for ApprovalRules {
    type Error = String;

    fn try_from(written: Value) -> Result<Self, String> {
        let Value::Object(table) = written else {
            return Err("`approve` is a table of tools, such as { refund = true }".to_owned());
        };
        let mut rules = Self::default();
        rules.add("", table)?;
        Ok(rules)
    }
}

impl JsonSchema for ApprovalRules {
    fn schema_name() -> Cow<'static, str> {
        "ApprovalRules".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let rule = json_schema!({"type": ["boolean", "string"]});
        json_schema!({"type": "object", "additionalProperties": {"anyOf": [rule, generator.subschema_for::<Self>()]}})
    }
}

impl ApprovalRules {
    /// TOML reads `shop.cancel_order` without quotes as a table in a table, so inner tables add to the name.
    fn add(&mut self, prefix: &str, table: Map<String, Value>) -> Result<(), String> {
        for (key, value) in table {
            let tool = format!("{prefix}{key}");
            let rule = match value {
                Value::Bool(is_required) => Rule::Fixed(is_required),
                Value::String(condition) => Rule::When(condition),
                Value::Object(inner) if !inner.is_empty() => {
                    self.add(&format!("{tool}."), inner)?;
                    continue;
                }
                other => {
                    let remedy = "write true, false, or a condition such as \"arguments.amount > 100\"";
                    return Err(format!("the rule for `{tool}` is {}; {remedy}", clip(&other.to_string(), 80)));
                }
            };
            if self.0.insert(tool.clone(), rule).is_some() {
                return Err(format!("`{tool}` has two rules; remove one"));
            }
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The names whose own rule may hold a call.
    pub fn guarded(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str).filter(|name| self.has_rule(name))
    }

    /// Checks each condition, and that `is_known` holds for each key: a misspelt name would leave its tool unguarded.
    /// The path of the error starts with `approve`.
    pub fn check(&self, is_known: impl Fn(&str) -> bool) -> Result<(), DefinitionError> {
        for (tool, rule) in &self.0 {
            let invalid = |cause: String, remedy: &str| DefinitionError::new(&["approve", tool], cause, remedy);
            if !is_known(tool) {
                let cause = format!("`approve` has a rule for `{tool}`, which the model cannot call");
                return Err(invalid(cause, "name one of an agent's `tools` or `calls`, or one of a team's `members`"));
            }
            let Rule::When(condition) = rule else { continue };
            let names =
                names_in_expression(condition).map_err(|why| invalid(why, "conditions are written in Jinja"))?;
            if let Some(name) = names.iter().find(|name| name.keys()[0] != ARGUMENTS) {
                let cause = format!("the rule for `{tool}` reads `{name}`, which is not there");
                return Err(invalid(cause, &name.remedy(format!("here it can read: {ARGUMENTS}"))));
            }
        }
        Ok(())
    }

    fn rule_for(&self, tool: &str) -> Option<&Rule> {
        self.0.get(tool).or_else(|| self.0.get(&format!("{}.*", tool.split_once('.')?.0)))
    }

    /// Whether any call of this tool may need approval.
    pub fn has_rule(&self, tool: &str) -> bool {
        self.rule_for(tool).is_some_and(|rule| *rule != Rule::Fixed(false))
    }

    /// `None` if the call needs no approval. A model chooses the arguments, so a condition that cannot be decided for
    /// them counts as true.
    pub fn hold(&self, tool: &str, arguments: &Value, limits: &Limits) -> Option<Hold> {
        let is_required = match self.rule_for(tool)? {
            Rule::Fixed(is_required) => Ok(*is_required),
            Rule::When(condition) => Scope::default().with(ARGUMENTS, arguments).holds_strictly(condition, limits),
        };
        match is_required {
            Ok(is_required) => is_required.then_some(Hold { doubt: None }),
            Err(error) => Some(Hold { doubt: Some(clip(&error.to_string(), 400)) }),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn rules(written: Value) -> Result<ApprovalRules, String> {
        serde_json::from_value(written).map_err(|error| error.to_string())
    }

    #[test]
    fn the_exact_name_wins_in_either_spelling() {
        let read = rules(json!({"shop.*": true, "shop": {"find": false, "v2": {"list": false}}, "pay": true})).unwrap();
        let asks = |tool| read.hold(tool, &json!({}), &Limits::default()).is_some();
        assert_eq!(["shop.cancel", "shop.v2.drop", "pay"].map(asks), [true; 3]);
        assert_eq!(["shop.find", "shop.v2.list", "shop", "shops.cancel"].map(asks), [false; 4]);
        assert_eq!(["shop.cancel", "shop.find", "other"].map(|tool| read.has_rule(tool)), [true, false, false]);
        assert_eq!(rules(json!(read)), Ok(read));
    }

    #[test]
    fn a_condition_that_cannot_be_decided_asks() {
        let cases = [
            ("arguments.x > 100", json!([100, 99.5]), json!([101, 1e3, "50", "500", null, true, [1], {}])),
            ("arguments.x < 0", json!([0, 3]), json!([-1, "-1", [-1]])),
            ("arguments.x == 0", json!([1, null]), json!([0, "0", false])),
            ("arguments.x == true", json!([false]), json!([true, "true", 0])),
            ("100 < arguments.x <= 500", json!([100, 501]), json!([101, null, "200", true])),
            ("arguments.x in [1, 2]", json!([3]), json!([1, "1"])),
            ("arguments.x not in ['EUR', 'USD']", json!(["EUR"]), json!(["GBP", 1, null])),
            ("'rm' in arguments.x", json!(["ls", ["ls"], []]), json!(["rm -r", ["rm"], [["rm"]], 1])),
            ("arguments.x != none", json!([null]), json!([0, "a"])),
            ("arguments.x | select('lt', 0) | list", json!([[1, 2], []]), json!([[1, -1], [1, "-1"]])),
            (
                "arguments.x | sum(attribute='a.b') > 9",
                json!([[], [{"a": {"b": 4}}, {"a": {"b": 5}}]]),
                json!([[{"a": {"b": 10}}], [{"a": {"B": 10}}], [{}], [{"a": {"b": null}}]]),
            ),
            ("arguments.x | map(attribute='a') | max > 9", json!([[{"a": 1}]]), json!([[{"a": 1}, {}], []])),
            ("arguments.x | map(attribute='a', default=0) | max > 9", json!([[{"a": 1}, {}]]), json!([[{"a": 10}]])),
            ("arguments.x | min < 0", json!([[1, 2]]), json!([[1, "-5"], [-1]])),
            ("arguments.x | int > 100", json!([5, "5"]), json!([null, "many", "500"])),
            ("arguments.x is startingwith('ext')", json!(["int"]), json!(["extra", 5, null, ["ext"]])),
            ("arguments.x | length > 2", json!(["ab"]), json!(["abc", 7])),
            ("{{ arguments.x }}", json!([false]), json!([true])),
        ];
        for (condition, passed, held) in cases {
            let read = rules(json!({"pay": condition})).unwrap();
            read.check(|_| true).unwrap();
            let asks = |arguments: Value| read.hold("pay", &arguments, &Limits::default()).is_some();
            assert!(asks(json!({})) && asks(json!("text")), "{condition}");
            for (values, expected) in [(passed, false), (held, true)] {
                for x in values.as_array().unwrap() {
                    assert_eq!(asks(json!({"x": x})), expected, "{condition} for {x}");
                }
            }
        }
    }

    #[test]
    fn a_rule_that_would_guard_nothing_is_refused() {
        for (written, words) in [
            (json!(true), "a table of tools"),
            (json!({"pay": 100}), "the rule for `pay` is 100"),
            (json!({"pay": {}}), "the rule for `pay` is {}"),
            (json!({"a.b": true, "a": {"b": false}}), "`a.b` has two rules"),
            (json!({"py": true}), "`py`, which the model cannot call"),
            (json!({"pay": "amount > 1"}), "reads `amount`"),
            (json!({"pay": "arguments.amount >"}), "syntax error"),
        ] {
            let check = |read: ApprovalRules| read.check(|tool| tool == "pay").map_err(|it| it.error.to_string());
            let error = rules(written).and_then(check).unwrap_err();
            assert!(error.contains(words), "{error}");
        }
    }
}
