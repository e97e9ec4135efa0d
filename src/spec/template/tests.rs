//! Tests that a template stops at each limit, and that the checks change no result.

mod names;
mod values;

use serde_json::json;

use super::*;
use crate::spec::Limits;

const SMALL: Bounds = Bounds { payload: 100_000, depth: 8, items: 50, memory: 1 << 20 };

fn defaults() -> Bounds {
    Bounds::from(&Limits::default())
}

fn scope() -> Scope {
    let rows = json!([{"k": "b", "v": 2}, {"k": "a", "v": 1}, {"k": "b", "v": 3}]);
    let input = json!({"n": 2, "list": ["a", true], "text": "{{ input.n }}", "none": null, "rows": rows});
    Scope::default().with("input", &input).with("doc", &json!("word\n".repeat(2000))).with("n", &json!(5000))
}

/// Builds a template that sets `ns.x` to `start`, runs `body` `times` times, and ends with `end`.
fn looped(start: &str, times: usize, body: &str, end: &str) -> String {
    format!("{{% set ns = namespace(x={start}) %}}{{% for i in range({times}) %}}{body}{{% endfor %}}{end}")
}

fn repeated(start: &str, times: usize, next: &str, end: &str) -> String {
    looped(start, times, &format!("{{% set ns.x = {next} %}}"), end)
}

#[track_caller]
fn assert_stops<T>(result: Result<T, TemplateError>, limit: &str, source: &str) {
    match result.err() {
        Some(TemplateError::Limit(why)) if why.contains(limit) => {}
        other => panic!("{source} should stop at {limit}, but its error is {other:?}"),
    }
}

#[track_caller]
fn assert_text_stops(text: &str, limit: &str) {
    assert_stops(scope().render(&json!(text), SMALL), limit, text);
}

#[test]
fn one_expression_keeps_its_type_and_several_make_text() {
    let template = json!({"n": "{{ input.n }}", "s": "{{ input.n }}: {{ input.list }}{{ input.none }}\n"});
    assert_eq!(scope().render(&template, SMALL).unwrap(), json!({"n": 2, "s": "2: [\"a\",true]\n"}));
    assert_eq!(scope().render(&json!("{{ {'a': {'b': input.n}} }}"), SMALL).unwrap(), json!({"a": {"b": 2}}));
}

#[test]
fn data_is_never_a_template() {
    let rendered = scope().render(&json!(["{{ input.text }}", "<{{ input.text }}>"]), SMALL).unwrap();
    assert_eq!(rendered, json!(["{{ input.n }}", "<{{ input.n }}>"]));
}

#[test]
fn undefined_is_an_error_wherever_it_hides() {
    let texts = ["{{ input.gone }}", "x {{ input.gone }}", "{{ [input.gone] }}", "{{ {'k': input.gone} }}"];
    for text in texts.into_iter().chain(["x {{ [input.gone] }}", "{{ 'a' ~ input.gone }}", "{{ input.gone[1:] }}"]) {
        let Err(TemplateError::Invalid(error)) = scope().render(&json!(text), SMALL) else { panic!("{text}") };
        assert!(error.contains("input.gone") && error.contains("undefined"), "{error}");
    }
    for condition in ["input.gone", "input.gone != 'APPROVED'", "input.gone > 1", "[input.gone]", "input.gone > n + 1"]
    {
        assert!(scope().holds(condition, SMALL).is_err(), "{condition}");
    }
    assert_eq!(scope().holds("input.gone is defined", SMALL), Ok(false));
}

#[test]
fn a_result_stops_at_the_limit_that_it_passes() {
    for text in
        ["{{ [doc] * n }}", "{{ doc * 20 }}", "x{{ [doc] * n }}", "{% for i in range(n) %}{{ doc }}{% endfor %}"]
    {
        assert_text_stops(text, "limits.payload");
    }
    assert_text_stops(&looped("0", 99_999, "literal text", ""), "limits.payload");
    assert_text_stops("{{ [{'a': 1}] * n }}", "limits.memory");
    assert_text_stops("{{ [[[[[[[[[n]]]]]]]]] }}", "limits.depth");
    assert_stops(
        scope().render(&json!([[["{{ [[[[[[n]]]]]] }}"]]]), SMALL),
        "limits.depth",
        "a value in the manifest's",
    );
    for part in ["{{ doc }}", "x{{ doc }}"] {
        assert!(scope().render(&json!(vec![part; 9]), SMALL).is_ok());
        assert_stops(scope().render(&json!(vec![part; 11]), SMALL), "limits.payload", part);
    }
}

#[test]
fn a_result_exactly_at_the_limits_passes() {
    let value = json!({"a": [[], {}, "", "é\n", 0, null, true, 1.5]});
    let bounds = Bounds { payload: value.to_string().len() as u64, depth: 3, ..SMALL };
    assert_eq!(Scope::default().with("input", &value).render(&json!("{{ input }}"), bounds), Ok(value));
}

#[test]
fn a_list_is_counted_before_it_is_built() {
    assert_eq!(scope().items("[n] * 50", SMALL), Ok(json!(vec![5000; 50])));
    for (list, limit) in [
        ("[doc] * 51", "has 51 items, and `limits.items` is 50"),
        ("'ab' | chain([0] * n)", "limits.items"),
        ("[doc] * 50", "limits.payload"),
        ("[0] * n * n * n", "limits.memory"),
    ] {
        assert_stops(scope().items(list, SMALL), limit, list);
    }
}

#[test]
fn data_that_is_only_passed_on_needs_no_memory_of_its_own() {
    let rows = json!(vec![json!({"a": "b"}); 50]);
    let (scope, bounds) = (Scope::default().with("input", &rows), Bounds { memory: 0, ..SMALL });
    assert_eq!(scope.render(&json!("{{ input }}"), bounds).as_ref(), Ok(&rows));
    assert_stops(scope.render(&json!("{{ [input, input] }}"), bounds), "limits.memory", "two copies");
    let bounds = Bounds { payload: 10, depth: 1, ..bounds };
    assert_eq!(scope.holds("input", bounds), Ok(true));
    assert_eq!(scope.items("input", bounds), Ok(rows));
}

#[test]
fn no_operation_expands_a_value_past_the_memory() {
    let on_a_long_list = "string|tojson|pprint|join|upper|lower|title|capitalize|trim|e|safe|indent|sort|unique|max|\
        replace('a', 'b')|map('upper')|map('list')|map('split')|sum(start='')";
    let mut expressions: Vec<_> = on_a_long_list.split('|').map(|filter| format!("([doc] * n) | {filter}")).collect();
    expressions.extend(
        [
            "doc * n",
            "n * doc",
            "(1, 2) * (n * 100)",
            "([doc] * n) ~ ''",
            "([doc] * n) in doc",
            "([doc] * n) is startingwith 'a'",
            "[[doc] * n] | select('startingwith', 'a')",
            "[[0] * n * n] == [[0] * n * n]",
            "range(n) | join(doc)",
            "range(n) | join(d=doc)",
            "doc | replace('w', doc)",
            "doc | indent(n)",
            "doc | indent(width=n)",
            "input | tojson(indent=n * n)",
            "'%9999999s' | format(n)",
            "('%(a)s' * n) | format(a=doc)",
            "([0] * n * n) | list",
            "([0] * n * n) | reverse",
            "([0] * n * n) | last",
            "([0] * n * n) | batch(1)",
            "([0] * n * n)[::-1]",
            "[0] | batch(n * 100, 0)",
            "[0] | slice(n * 100)",
            "(doc * 10) | split('')",
            "range(99999) | list",
            "range(*([0] * n * n))",
            "debug([doc] * n)",
        ]
        .map(str::to_owned),
    );
    for expression in expressions {
        let condition = format!("({expression}) is defined");
        assert_stops(scope().holds(&condition, SMALL), "limits.memory", &condition);
    }
    assert_text_stops("{% set a, b = [0] * n * n %}", "limits.memory");
    assert_text_stops("{% set a = [doc] * n %}{{ debug() }}", "limits.memory");
}

#[test]
fn a_loop_cannot_double_or_hoard_its_way_past_the_memory() {
    for (start, next) in [
        ("'ab'", "ns.x ~ ns.x"),
        ("'ab'", "ns.x + ns.x"),
        ("'ab'", "ns.x * 2"),
        ("'ab'", "[ns.x, ns.x] | join"),
        ("'\"'", "ns.x | tojson"),
        ("[1]", "ns.x + ns.x"),
        ("(1,)", "ns.x + ns.x"),
        ("[1]", "ns.x | chain(ns.x)"),
        ("[]", "ns.x + [doc ~ i]"),
        ("[]", "ns.x + [doc | list]"),
    ] {
        assert_text_stops(&repeated(start, 200, next, ""), "limits.memory");
    }
    assert_text_stops(&looped("'ab'", 99, "{% set ns.x %}{{ ns.x }}{{ ns.x }}{% endset %}", ""), "limits.memory");
    assert_text_stops(&format!("{{% set a %}}{}{{% endset %}}", looped("0", 99_999, "literal", "")), "limits.memory");
    assert_text_stops(&repeated("1", 60, "[ns.x, ns.x]", "{{ ns.x | string }}"), "limits.memory");
}

#[test]
fn values_that_are_out_of_use_do_not_count() {
    let text = repeated("''", 500, "doc ~ i", "{{ ns.x | length }}");
    assert_eq!(scope().render(&json!(text), SMALL), Ok(json!("10003")));
    let text = looped("''", 500, "{% set ns.x %}{{ doc }}{% endset %}", "{{ ns.x | length }}");
    assert_eq!(scope().render(&json!(text), SMALL), Ok(json!("10000")));
}

#[test]
fn a_loop_cannot_nest_its_way_past_the_stack() {
    for next in [
        "[ns.x]",
        "(ns.x,)",
        "{'a': ns.x}",
        "dict(a=ns.x)",
        "ns.x | batch(1)",
        "ns.x | zip([1])",
        "[ns.x] * 1",
        "{'a': ns.x} | items",
        "ns.x | groupby('a')",
    ] {
        assert_text_stops(&repeated("[1]", 99_999, next, "done"), "limits.depth");
    }
    let chain = "{% set link = namespace() %}{% set link.next = ns.x %}{% set ns.x = link %}";
    let ring = "{% set ns.x = ns %}{% set other = namespace(x=ns) %}";
    for end in ["{{ ns }}", "{{ ns | tojson }}", "{{ ns == ns.x }}"] {
        assert_text_stops(&looped("1", 1000, chain, end), "limits.depth");
        assert_text_stops(&looped("1", 1, ring, end), "limits.depth");
    }
    assert_eq!(scope().render(&json!(looped("1", 20_000, chain, "done")), defaults()), Ok(json!("done")));
}

#[test]
fn layers_of_lazy_lists_do_not_pile_up() {
    for next in ["ns.x[0:]", "ns.x * 1", "ns.x | reverse", "ns.x | chain([][:])", "(ns.x + [3])[:2]"] {
        let text = repeated("[1, 2]", 10_000, next, "{{ ns.x }}");
        assert_eq!(scope().render(&json!(text), SMALL), Ok(json!("[1,2]")), "{next}");
    }
    assert_eq!(scope().render(&json!(repeated("[]", 99, "ns.x + ns.x", "{{ ns.x }}")), SMALL), Ok(json!("[]")));
}

/// The reference is MiniJinja with no hooks. Each case prints only strings, which both write alike.
#[test]
fn the_checks_change_no_result() {
    let mut plain = minijinja::Environment::new();
    plain.set_undefined_behavior(minijinja::UndefinedBehavior::Strict);
    let expressions = [
        "[n + 1, n * 2, n + 0.5, true + 1, n ~ 1, 'a' + input.text, input.text * 2, 9223372036854775807 + n]",
        "[n == 1, n != 1, n < 1, n <= n, n > 1.5, n >= n, 1 < n < 9999, n in [n], 'a' not in input.list, n + 0]",
        "[input.list + [n], input.list * 2, (n,) + (1,), (n,) * 2, input.rows[::-1], doc[2:7], doc[5:1:-1]]",
        "[(input.list + [n]) is sequence, (input.list | chain([n])) is sequence, (input.list + [n])[-1]]",
        "[input.list + [n], input.rows[1:]] | pprint",
        "input.rows | selectattr('v', '>', 1) | map(attribute='k') | map('upper') | join(d='-')",
        "input.rows | groupby('k') | map('last') | map('join', '+', 'v') | list",
        "input.rows | sort(attribute='k,v', reverse=true) | unique(attribute='k') | batch(3, 0) | tojson(indent=1)",
        "input.rows[0] | chain({'z': n}) | items | reverse | zip(range(9)) | slice(2)",
        "[dict(input.rows[0], z=n) | dictsort, range(*[1, 4]), '%s %5.1f' | format(*input.list[:1], n)]",
        "doc[:12] | replace('o', '00', count=1) | indent(2, true) | title | e | lines",
        "input.gone | default(input.none or n and 'x') | trim if n > 1 else 0",
        "input.list + n",
        "n | nothing",
    ];
    let texts = expressions.iter().flat_map(|expression| {
        ["", "{% set a = 1 %}"].map(|variable| format!("{variable}<{{{{ ({expression}) | string }}}}>"))
    });
    let texts = texts.chain([
        "{% for row in input.rows if row.v > 1 %}{{ row.k ~ loop.index }}{% else %}none{% endfor %}".to_owned(),
        "{% for k, v in input.rows[0] | items %}{% if v == 2 %}two{% elif k %}{{ k }}{% endif %}{% endfor %}".to_owned(),
        "{% for a in [['x', ['y']], 'z'] recursive %}{{ a if a is string else loop(a) | upper }},{% endfor %}".to_owned(),
        "{% for a in [['x', ['y']]] recursive %}({% if a is string %}{{ a }}{% else %}{{ loop(a) }}{% endif %}){% endfor %}".to_owned(),
        "{% set a | upper %}x{% filter trim %} y {% endfilter %}{% endset %}{% with b = a %}{{ b }}{% endwith %}".to_owned(),
        repeated("[]", 300, "ns.x + [{'i': i}]", "{{ ns.x | string }}{{ (ns.x is sequence) | string }}"),
        repeated("range(200)", 150, "ns.x[1:]", "{{ ns.x | string }}{{ (ns.x is sequence) | string }}"),
        repeated("{}", 150, "ns.x | chain({'k' ~ i: i})", "{{ ns.x | string }}"),
        repeated("[]", 3, "ns.x + [namespace(a=[i])]", "{{ ns.x | tojson }}"),
    ]);
    let mut failures = 0;
    for text in texts {
        let expected = plain.render_str(&text, minijinja::Value::from_pairs(scope().0));
        failures += usize::from(expected.is_err());
        assert_eq!(scope().render(&json!(text), defaults()).ok(), expected.ok().map(Value::String), "{text}");
    }
    assert_eq!(failures, 4, "only the last two expressions are wrong");
}
