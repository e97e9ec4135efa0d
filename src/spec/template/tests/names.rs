//! Tests of names that need brackets.

use super::*;

fn names(template: &str) -> Vec<String> {
    names_in_value(&json!(template)).unwrap().iter().map(Name::to_string).collect()
}

#[test]
fn names_are_followed_through_brackets() {
    assert_eq!(names("{{ steps[ 'fetch-data' ].output['a.b'][0].c }}"), [r#"steps["fetch-data"].output["a.b"]"#]);
    assert_eq!(names("input['a'] {{ input[item] }}"), ["input", "item"]);
    assert_eq!(names("{% for x in input['a'] %}{{ x['b'] }}{% endfor %}"), ["input.a"]);
    assert_eq!(names("{{ steps['gone'] is defined }}"), ["steps"]);
}

#[test]
fn a_hyphen_subtracts_and_its_error_suggests_brackets() {
    let scope = Scope::default().with("input", &json!({"a": 5, "b": 3, "line-1": 7, "user-input": 8, "x-in": 9}));
    let render = |text: &str| scope.render(&json!(text), SMALL);
    assert_eq!(render("{{ [input.a-input.b, input.a-1, input['line-1']] }}"), Ok(json!([2, 4, 7])));
    for key in ["line-1", "user-input", "x-in", "2nd", "2", "größe"] {
        for text in [format!("{{{{ input.{key} }}}}"), format!("It is {{{{ input.{key} }}}}")] {
            let error = render(&text).unwrap_err().to_string();
            assert!(error.contains(&format!(r#"write `input["{key}"]`"#)), "{error}");
        }
    }
    assert!(!render("{{ input.a-1 }} and {{ input.gone }}").unwrap_err().to_string().contains("brackets"));
}
