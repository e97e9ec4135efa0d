//! `muster demo` on documents as people save them.

use crate::support::{Output, System, assert_has};

fn demo(question: &str) -> Output {
    let system = System::empty();
    let utf16 = "\u{feff}Bees\r\n====\r\n\r\nThe beehives are inspected every second Thursday in summer.\r\n";
    system.write("my docs/Kiln.MD", "\u{feff}# Kiln\r\n\r\nThe pottery kiln is fired at 1240 degrees overnight.\r\n");
    system.write("my docs/bees.rst", utf16.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    system
        .write("my docs/café menu.txt", b"Lunch\n\nThe canteen serves cr\xe8me br\xfbl\xe9e for dessert on Fridays.\n");
    system.write("my docs/photo.txt", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0");
    system.muster(&["demo", question, "--docs", "my docs"])
}

#[test]
fn every_encoding_is_read_and_cited_by_line() {
    let cases = [
        ("At how many degrees is the pottery kiln fired?", ["1240 degrees", "Kiln.MD:3"]),
        ("When are the beehives inspected?", ["second Thursday", "bees.rst:4"]),
        ("What dessert does the canteen serve?", ["crème brûlée", "café menu.txt:3"]),
    ];
    for (question, answer) in cases {
        let output = demo(question).expect(0);
        assert_has(&output.stdout, &answer);
        assert_has(&output.stdout, &["APPROVED"]);
        assert_has(&output.stderr, &["photo.txt"]);
    }
}

#[test]
fn a_question_that_the_documents_do_not_answer_is_partial() {
    let output = demo("Who won the football world cup in 1998?").expect(4);
    assert_has(&output.stdout, &["not answer"]);
    assert_has(&output.stderr, &["trying again with the fallback input", "caveat"]);
}

#[test]
fn a_missing_folder_or_an_empty_question_is_bad_usage() {
    assert_has(
        &System::empty().muster(&["demo", "Why?", "--docs", "gone"]).expect(2).stderr,
        &["gone is not a folder"],
    );
    assert_has(&demo("").expect(2).stderr, &["question"]);
}

#[test]
fn the_manual_answers_the_questions_that_the_help_suggests() {
    for (args, answer) in [(&["demo"][..], "another leader replica"), (&["demo", "What is a lease?"], "A lease is the")]
    {
        let output = System::empty().muster(args).expect(0);
        assert_has(output.stdout.trim().lines().next().unwrap(), &[answer]);
    }
}
