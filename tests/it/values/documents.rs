//! Text files are read as they were written, or what is wrong with them is named.

use serde_json::json;

use crate::support::{System, assert_has};

#[test]
fn output_that_is_read_as_windows_1252_says_so() {
    let system = System::new(r#"agents.cut = { exec = ["head", "-c", "4"], stdout = "text" }"#);
    let _processes = system.start(&["cut"]);
    assert_has(&system.run("cut", json!("Zoë"))["caveats"].to_string(), &["not UTF-8", "Windows-1252"]);
    assert_eq!(system.run("cut", json!("Zoe"))["caveats"], json!([]));
}

#[test]
fn one_stray_byte_does_not_decide_the_encoding_of_an_input() {
    let system = System::new(r#"agents.echo.exec = ["cat"]"#);
    let _processes = system.start(&["echo"]);
    let run = |bytes: &[u8]| {
        system.write("in.json", bytes);
        system.muster(&["run", "echo", "--input", "@in.json", "--json"])
    };
    assert_has(&run(b"[\"Zo\xc3\xab\",\n\"caf\xe9\"]").expect(2).stderr, &["in.json", "line 2", "0xE9"]);
    assert_has(&run(b"\"\xcf\xf0\xe8\xe2\xe5\xf2\"").expect(2).stderr, &["neither UTF-8 nor Windows-1252"]);
    assert_eq!(run(b"[\"Zo\xeb\", \"caf\xe9\"]").expect(0).json()["output"], json!(["Zoë", "café"]));
}

#[test]
fn the_demo_reads_files_with_no_extension_and_says_what_it_skips() {
    let system = System::empty();
    system.write("docs/Terms-2.0", b"Zo\xc3\xab grants a patent license to each caf\xe9.\n");
    system.write("docs/program", b"\x7fELF\0\0\0\0");
    system.write("docs/scan.pdf", "%PDF");
    std::os::unix::fs::symlink("Terms-2.0", system.path("docs/Terms")).unwrap();
    let ended = system.muster(&["demo", "--docs", "docs", "Who grants a patent license?"]).expect(0);
    assert_has(&ended.stdout, &["Zoë grants a patent license to each café.", "Terms:1", "APPROVED"]);
    assert_has(&ended.stderr, &["skipped program: not text", "skipped scan.pdf"]);
}
