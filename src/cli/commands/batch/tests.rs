//! Tests with files as people save them. Each must be read correctly, or be refused as a whole.

use std::sync::Arc;

use clap::Parser;
use serde_json::{Value, json};

use super::input::Input;
use super::options::Options;
use crate::contract::{AcceptedVersions, Catalog, Contract, Schema};
use crate::protocol::ContractId;

const MAX_BYTES: u64 = 1000;

#[derive(Parser)]
struct Command {
    file: String,
    #[command(flatten)]
    options: Options,
}

/// Returns each input with its line, or the error. `command` is a file's name and options. A null `contract` means that
/// there is none.
fn read(command: &str, contract: &Value, bytes: impl AsRef<[u8]>) -> Result<Vec<(usize, Value)>, String> {
    let Command { file, options } = Command::parse_from(["batch"].into_iter().chain(command.split(' ')));
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(&file), bytes).unwrap();
    let mut catalog = Catalog::default();
    if !contract.is_null() {
        catalog.add(Contract::new(
            ContractId { name: "row".into(), version: semver::Version::new(1, 0, 0) },
            Schema::compile(contract.clone()).unwrap(),
        ));
    }
    let accepts = AcceptedVersions::new(&catalog, &catalog.all().cloned().collect::<Vec<Arc<_>>>());
    let input =
        Input::open(&folder.path().join(file), &options, &accepts, MAX_BYTES).map_err(|error| error.to_string())?;
    let items: Vec<_> =
        input.items.map(|item| (item.line, item.parse().unwrap_or_else(|why| json!({"invalid": why})))).collect();
    assert_eq!(input.total, Some(items.len()));
    Ok(items)
}

#[track_caller]
fn inputs(command: &str, contract: &Value, bytes: impl AsRef<[u8]>) -> Value {
    let text = String::from_utf8_lossy(bytes.as_ref()).into_owned();
    read(command, contract, bytes).expect(&text).into_iter().map(|(_, input)| input).collect()
}

#[track_caller]
fn assert_refused(command: &str, contract: &Value, bytes: impl AsRef<[u8]>, words: &[&str]) {
    let refusal = read(command, contract, bytes).expect_err(&format!("{words:?}"));
    assert!(words.iter().all(|word| refusal.contains(word)), "{words:?} in {refusal}");
}

fn utf16(text: &str) -> Vec<u8> {
    text.encode_utf16().flat_map(u16::to_le_bytes).collect()
}

fn column(schema: Value) -> Value {
    json!({"type": "object", "properties": {"id": {"type": "string"}, "x": schema}, "required": ["id", "x"]})
}

fn table(cells: &[&str]) -> String {
    cells.iter().fold("id;x\n".to_owned(), |table, cell| format!("{table}a;{cell}\n"))
}

#[track_caller]
fn cells(command: &str, schema: Value, cells: &[&str]) -> Value {
    let inputs = inputs(command, &column(schema), table(cells));
    inputs.as_array().unwrap().iter().map(|input| input.get("x").unwrap_or(input).clone()).collect()
}

#[test]
fn a_table_reads_the_same_however_it_is_saved() {
    let plain = "id,name\n007,Zoë\n008,\"a, \"\"b\"\"\"\n";
    let tabs = "id\tname\r\n007\tZoë\r\n008\ta, \"b\"\r\n";
    let files: Vec<(&str, Vec<u8>)> = vec![
        ("a.csv", plain.into()),
        ("a.CSV", format!("\u{feff}{}", plain.replace('\n', "\r\n")).into()),
        ("a.csv", plain.replace('\n', "\r").into()),
        ("export", plain.trim_end().into()),
        ("a.csv", encoding_rs::WINDOWS_1252.encode(plain).0.into()),
        ("a.csv --encoding macintosh", encoding_rs::MACINTOSH.encode(plain).0.into()),
        ("a.txt", utf16(&format!("\u{feff}{tabs}"))),
        ("a.tsv", utf16(tabs)),
        ("a.csv", "id;name\n007;Zoë\n008;a, \"b\"\n".into()),
        ("a.csv", "sep=;\nid;name\n007;Zoë\n008;a, \"b\"\n".into()),
        ("a.csv", "id,name,,\n,,,\n007,Zoë,,\n  \n008,\"a, \"\"b\"\"\",,\n,,,\n\n".into()),
        ("a.csv", "id, name\n007, Zoë\n008, \"a, \"\"b\"\"\"\n".into()),
        ("a.csv", format!("Staff list\n\n{plain}").into()),
        ("a.csv", format!("Staff list,\n{plain}").into()),
        ("a.csv --header-row 3", format!("\"Best\" staff\nBy:,Ann\n{plain}").into()),
    ];
    for (command, bytes) in files {
        let expected = json!([{"id": "007", "name": "Zoë"}, {"id": "008", "name": "a, \"b\""}]);
        assert_eq!(inputs(command, &Value::Null, &bytes), expected, "{}", String::from_utf8_lossy(&bytes));
    }
}

#[test]
fn a_row_has_the_line_on_which_it_starts() {
    let rows = read("a.csv", &Value::Null, "\"body\"\r\n\"one\ntwo\"\r\n\r\n\"three; four\"\r\n").unwrap();
    assert_eq!(rows, [(2, json!({"body": "one\ntwo"})), (5, json!({"body": "three; four"}))]);
}

#[test]
fn a_character_on_the_border_of_two_pieces_is_whole() {
    let text = format!("name\n{}", "€😀é\n".repeat(70_000));
    assert!(read("a.csv", &Value::Null, text).unwrap().iter().all(|(_, input)| input["name"] == "€😀é"));
}

#[test]
fn what_is_ambiguous_or_broken_is_refused_whole() {
    let cases: &[(&str, &[u8], &[&str])] = &[
        ("a.csv", b"a;b,c\nd;e,f\n", &["line 1", "--delimiter ';'"]),
        ("a.csv", b"7,Ann\n8,Bob\n", &["\"7\"", "--header-row"]),
        ("a.csv", b"name\nSmith, John\nDoe, Jane\n", &["line 1", "--header-row", "--delimiter"]),
        ("a.csv", b"Staff\n\nname\nAnn\n", &["line 1", "--header-row"]),
        ("a.csv", b"Author,Ann\n\nname,age\nBob,7\n", &["line 1 or line 3", "--header-row"]),
        ("a.csv", b"a,b,a\n1,2,3\n", &["two columns are named \"a\""]),
        ("a.csv", b"a,,c\n1,2,3\n", &["line 2", "column 2", "no name"]),
        ("a.csv", b"a,b\n1,2\n3\n", &["line 3", "1 cells"]),
        ("a.csv", b"a,b\n1,2\n3,4,\n", &["line 3", "3 cells"]),
        ("a.csv", b"a,b\n1,2\na,b\n", &["line 3", "repeats the header"]),
        ("a.csv", b"a,b\nx,2\ny,3\nTotal,5\n", &["line 4", "totals"]),
        ("a.csv", b"a,b\n1,\"x\n2,y\n", &["line 2", "never closed"]),
        ("a.csv", b"a,b\n1,\"x\n2,\"y\"\n", &["line 2", "on line 3"]),
        ("a.csv", &[b"a,b\n1,\"", &[b'\n'; 2000][..]].concat(), &["line 2", "limits.payload"]),
        ("a.csv", b"name\nZo\xc3\xab\ncaf\xe9\n", &["line 3", "0xE9"]),
        ("a.csv", b"name\n\xcf\xf0\xe8\xe2\xe5\xf2\n", &["line 2", "--encoding"]),
        ("a.jsonl", b"\"\xcf\xf0\xe8\xe2\xe5\xf2\"\n", &["line 1", "--encoding"]),
        ("a.jsonl", b"\xff\xfe1\0\n\0\x3d\xd8\n\0", &["line 2", "UTF-16"]),
        ("a.csv", b"\xff\xfe\0\0a\0\0\0", &["UTF-32"]),
        ("a.xlsx", b"PK\x03\x04", &["workbook", "CSV"]),
        ("a.txt", b"name\nAnn\n", &["--format csv"]),
        ("a.txt", b"\"name\"\n\"Ann\"\nBob\n", &["--format csv"]),
        ("a.txt", b"[1, 2]\n", &["--format json", "--format jsonl"]),
        ("a.json", b"{\"items\": [\n{\"a\": 1},\n{\"a\": 2}\n]}", &["indented JSON"]),
        ("a.jsonl", b"1\n{\n  \"a\": [\n    2\n  ]\n}\n", &["line 2", "indented JSON"]),
        ("a.json", b"[\n1,\n{\"a\":\n oops}]", &["line 4", "item 2"]),
        ("a.json", b"[\n1,\n2", &["line 3", "ends in item 2"]),
        ("a.json", b"[1,]", &["comma"]),
        ("a.json", b"[\n1]\n[2]", &["line 3", "more follows"]),
    ];
    for (command, bytes, words) in cases {
        assert_refused(command, &Value::Null, bytes, words);
    }
}

#[test]
fn an_option_settles_it() {
    let none = &Value::Null;
    assert_eq!(inputs("a.csv --delimiter ;", none, "a;b,c\nd;e,f\n"), json!([{"a": "d", "b,c": "e,f"}]));
    assert_eq!(inputs("a.csv --delimiter ;", none, "name\nDoe, Jane\n"), json!([{"name": "Doe, Jane"}]));
    assert_eq!(inputs("a.csv --header-row 1", none, "2023,2024\n1,2\n"), json!([{"2023": "1", "2024": "2"}]));
    assert_eq!(inputs("a.txt --header-row 0", none, "Why?\nHow?\n"), json!(["Why?", "How?"]));
    assert_eq!(inputs("a.txt --format json", none, "[1, 2]"), json!([1, 2]));
    assert_eq!(inputs("a.csv --encoding cp1251", none, b"name\n\xc4\xe0\n"), json!([{"name": "Да"}]));
}

#[test]
fn a_row_of_data_that_names_fields_does_not_replace_the_header() {
    let contract = json!({"type": "object", "properties": {"name": {}, "ok": {}}, "required": ["name"]});
    let answers = "name,answer\nAda,ok\nName,OK\nEve,no\n";
    for text in [answers, "Customer,City\nAda,London\nname,unknown\nEve,Rome\n", "name,answer\n\nName,OK\nEve,no\n"] {
        assert_refused("a.csv", &contract, text, &["line 1 or line 3", "--header-row"]);
    }
    assert_eq!(inputs("a.csv --header-row 1", &contract, answers).as_array().unwrap().len(), 3);
    for title in ["By,Ann\n\n", "Answers,\n"] {
        assert_eq!(
            inputs("a.csv", &contract, format!("{title}name,ok\nEve,no\n")),
            json!([{"name": "Eve", "ok": "no"}])
        );
    }
}

#[test]
fn two_stray_quotes_do_not_join_the_rows_of_a_tsv() {
    let (none, text) = (&Value::Null, "name\tsize\n\"Al\t12\nPipe 5\"\t14\n");
    assert_refused("a.tsv", none, text, &["line 2", "line 3", "--quotes text"]);
    let rows = json!([{"name": "\"Al", "size": "12"}, {"name": "Pipe 5\"", "size": "14"}]);
    assert_eq!(inputs("a.tsv --quotes text", none, text), rows);
    assert_eq!(inputs("a.tsv --quotes enclose", none, text), json!([{"name": "Al\t12\nPipe 5", "size": "14"}]));
    assert_eq!(inputs("a.tsv", none, "name\tsize\n\"A\nB\"\t1\n"), json!([{"name": "A\nB", "size": "1"}]));
}

#[test]
fn an_array_is_cut_into_items_and_json_lines_are_not() {
    let items = json!([{"a": "],\\\"[", "b": [1, {}]}, 2, "x", [3]]);
    for (file, text) in [("a.json", items.to_string()), ("a.json", format!("{items:#}")), ("a", format!("{items:#}"))] {
        let numbered: Vec<_> = (1..).zip(items.as_array().unwrap().clone()).collect();
        assert_eq!(read(file, &Value::Null, text).unwrap(), numbered);
    }
    assert_eq!(inputs("a.json", &Value::Null, " [ ]\n"), json!([]));
    assert_eq!(inputs("a.jsonl", &Value::Null, "[1, 2]\n"), json!([[1, 2]]));
    for file in ["a.json", "a.csv", "a"] {
        assert_eq!(inputs(file, &Value::Null, "[1]\n[2]\n"), json!([[1], [2]]));
        assert_eq!(inputs(file, &Value::Null, "{\"a\":1,\"b\":2}\n"), json!([{"a": 1, "b": 2}]));
    }
    for bad in ["{\"a\": 1,", "[1, 2", "Exported, at last"] {
        assert_eq!(inputs("a", &Value::Null, format!("{bad}\n{{\"a\": 2}}\n{{}}\n"))[1], json!({"a": 2}), "{bad}");
    }
}

#[test]
fn a_value_that_cannot_be_kept_spoils_only_its_own_input() {
    let array = format!("[{{\"n\": 18446744073709551617}}, \"{}\", 3]", "x".repeat(2000));
    let items = inputs("a.json", &Value::Null, array);
    assert!(items[0]["invalid"].as_str().unwrap().contains("$.n"), "{items}");
    assert!(items[1]["invalid"].as_str().unwrap().contains("limits.payload") && items[2] == 3, "{items}");
    let lines = inputs("a.jsonl", &Value::Null, b"\"Zo\xc3\xab\xe9\"\n\"caf\xe9\"\n");
    assert!(lines[0]["invalid"].as_str().unwrap().contains("0xE9") && lines[1] == "café", "{lines}");
}

#[test]
fn cells_take_the_types_of_the_contract() {
    let contract = json!({
        "$ref": "#/$defs/Order",
        "$defs": {"Plan": {"enum": ["free", "team"]}, "Order": {
            "type": "object",
            "required": ["order_id", "qty", "cap"],
            "properties": {
                "order_id": {"type": ["string", "integer"]},
                "qty": {"type": "integer"},
                "cap": {"anyOf": [{"type": "number"}, {"type": "null"}]},
                "paid": {"type": "boolean"},
                "plan": {"$ref": "#/$defs/Plan"},
                "tags": {"type": "array"},
            },
        }},
    });
    let text =
        "Made by,Ann\nOrder ID,qty,cap,paid,plan,tags,other\n007,12.0,0.5,TRUE,Team,[1],01\n8, 3 ,,,,,\n9,n/a,,,,,\n";
    let expected = json!([
        {"order_id": "007", "qty": 12, "cap": 0.5, "paid": true, "plan": "team", "tags": [1], "other": "01"},
        {"order_id": "8", "qty": 3, "cap": null, "other": ""},
        {"invalid": "\"n/a\" in the column \"qty\" is not an integer"},
    ]);
    assert_eq!(inputs("a.csv", &contract, text), expected);
    assert_refused("a.csv", &contract, "order_id,cap\n1,2\n", &["no column is named `qty`"]);
    assert_eq!(inputs("a.csv", &json!({"type": "integer"}), "count\n007\n"), json!([7]));
}

#[test]
fn numbers_are_read_by_one_rule_for_the_column() {
    let (number, integer) = (json!({"type": "number"}), json!({"type": "integer"}));
    assert_eq!(
        cells("a.csv", number.clone(), &["1.234", "-.5", "1,234.5", "2E-3"]),
        json!([1.234, -0.5, 1234.5, 0.002])
    );
    assert_eq!(
        cells("a.csv --decimal comma", number.clone(), &["1.234", "1,5", "1\u{a0}000,5"]),
        json!([1234, 1.5, 1000.5])
    );
    assert_eq!(cells("a.csv", integer.clone(), &["18446744073709551615", "1.25E+2", "-0"]), json!([u64::MAX, 125, 0]));
    for unfit in ["18446744073709551616", "1.5", "5%", "NaN", "1,23,4", ""] {
        assert!(cells("a.csv", integer.clone(), &[unfit])[0]["invalid"].is_string(), "{unfit}");
    }
    assert_refused("a.csv", &column(number.clone()), table(&["7", "1.234"]), &["line 3", "1.234 or 1234", "--decimal"]);
    assert_refused("a.csv", &column(number), table(&["2.5", "1,5"]), &["line 3", "--decimal comma"]);
    assert_refused("a.csv", &column(integer), table(&["1.23E+17"]), &["line 2", "1.23E+17", "export it again"]);
}

#[test]
fn dates_are_read_by_one_rule_for_the_column() {
    let date = json!({"type": "string", "format": "date"});
    assert_eq!(
        cells("a.csv", date.clone(), &["01/02/2024", "25/3/2024", "3.4.2024", "2024/4/5"]),
        json!(["2024-02-01", "2024-03-25", "2024-04-03", "2024-04-05"])
    );
    assert_eq!(cells("a.csv --date-order mdy", date.clone(), &["01/02/2024"]), json!(["2024-01-02"]));
    assert_refused("a.csv", &column(date.clone()), table(&["01/02/2024"]), &["line 2", "--date-order"]);
    assert_refused("a.csv", &column(date.clone()), table(&["3/25/2024", "01.02.2024"]), &["line 3", "--date-order"]);
    assert_eq!(cells("a.csv", date.clone(), &["1.2.2024", "25.3.2024"]), json!(["2024-02-01", "2024-03-25"]));
    assert_refused("a.csv", &column(date.clone()), table(&["01.02.2024"]), &["line 2", "--date-order"]);
    assert_refused("a.csv", &column(date.clone()), table(&["25.3.2024", "01/02/2024"]), &["line 3", "--date-order"]);
    assert_refused("a.csv", &column(date), table(&["13/02/2024", "02/13/2024"]), &["line 3", "another order"]);
}
