//! Tests of the passages that each format gives.

use super::{Document, Format};

/// Each passage as `lines | titles | text`.
fn outline(text: &str, format: Format) -> Vec<String> {
    let document = Document::parse(text, format);
    let described = document.passages.iter().map(|passage| {
        let titles: Vec<_> = document.enclosing(passage).map(|n| document.sections[n].title.as_str()).collect();
        format!("{}-{} | {} | {}", passage.line, passage.end_line, titles.join(" < "), passage.text)
    });
    described.collect()
}

#[test]
fn the_name_gives_the_format() {
    let formats = ["A.MD", "b.markdown", "os.rst.txt", "notes é.TXT", "logo.png"].map(Format::of);
    assert_eq!(formats, [Some(Format::Markdown), Some(Format::Markdown), Some(Format::Rst), Some(Format::Plain), None]);
}

#[test]
fn markdown_keeps_lines_and_loses_marks() {
    let text = "---\ntitle: x\n---\n# Guide\n\nSee **the** [`max_size`](a.md) ![logo](l.png) of\nsnake_case_names.\n\n\
                ## Install\n\nRun:\n\n```sh\n# not a heading\nmake\n```\n\n- one item\n- 2 * 3 * 4\n\n\
                | Flag | Does |\n|---|---|\n| `a\\|b` | picks one |\n";
    let expected = [
        "6-7 | Guide | See the max_size of snake_case_names.",
        "11-15 | Install < Guide | Run:\n    # not a heading\n    make",
        "18-18 | Install < Guide | one item",
        "19-19 | Install < Guide | 2 * 3 * 4",
        "23-23 | Install < Guide | Flag: a|b; Does: picks one.",
    ];
    assert_eq!(outline(text, Format::Markdown), expected);
}

fn markdown(text: &str) -> Vec<String> {
    outline(text, Format::Markdown)
}

#[test]
fn front_matter_counts_only_at_the_top() {
    assert_eq!(markdown("+++\na = 1\n\nb = 2\n+++\nText.\n"), ["6-6 |  | Text."]);
    assert_eq!(markdown("---\nNever closed.\n"), ["2-2 |  | Never closed."]);
    assert_eq!(markdown("One.\n\n---\nTwo.\n\n---\n"), ["1-1 |  | One.", "4-4 |  | Two."]);
}

#[test]
fn only_a_line_feed_counts_as_the_end_of_a_line() {
    let text = "---\na: 1\n---\nTitle\n=====\n\nRun `a\nb`:\n\n```\nmake\n\nmake test\n```\n\nA | B\n-|-\n1 | 2\n";
    let expected = ["7-13 | Title | Run a b:\n    make\n    make test", "18-18 | Title | A: 1; B: 2."];
    assert_eq!(markdown(text), expected);
    assert_eq!(markdown(&text.replace('\n', "\r\n")), expected);
    assert_eq!(markdown("One\r\rtwo.\n\nThree."), ["1-1 |  | One two.", "3-3 |  | Three."]);
}

#[test]
fn quotes_and_lists_hold_blocks_of_their_own() {
    let text = "> # Note\n> One\nline.\n>\n> > Run:\n> > ```\n> > make\n> > ```\n\n\
                1. Outer\n   - inner\n     item\n\n         code\n2. > Quoted.\n";
    let expected = [
        "2-3 | Note | One line.",
        "5-7 | Note | Run:\n    make",
        "10-10 | Note | Outer",
        "11-12 | Note | inner item",
        "14-14 | Note |     code",
        "15-15 | Note | Quoted.",
    ];
    assert_eq!(markdown(text), expected);
}

#[test]
fn html_loses_its_tags_and_comments_but_placeholders_stay() {
    let text = "<p align=\"center\">\n  <img\n src=\"a.png\"> Fast &amp; <b>small</b>\n</p>\n\n\
                <!-- hidden\n\n# hidden\n--> Shown.\n\nRun <name><!--x--> with<br/>a <kbd>key</kbd>.\n";
    let expected = ["1-4 |  | Fast & small", "9-9 |  | Shown.", "11-11 |  | Run <name> with a key."];
    assert_eq!(markdown(text), expected);
}

#[test]
fn a_link_shows_its_label_and_code_like_prose_stays_whole() {
    let text = "[![badge](b.svg)](c)\nSee [one], [two](a_(b)), [3][c::D] and <https://a.example>.\n\n\
                [one]: a.md 'Title'\n\n\
                Take 2*3*4 of m[0][1] in Vec<std::string>.\n";
    let expected =
        ["1-2 |  | See one, two, 3 and https://a.example.", "6-6 |  | Take 2*3*4 of m[0][1] in Vec<std::string>."];
    assert_eq!(markdown(text), expected);
}

#[test]
fn a_long_paragraph_is_cut_at_the_end_of_a_sentence() {
    let text = format!("{}**bold.\nstill** plain.\n", "word\n".repeat(17));
    let first = format!("1-18 |  | {}bold.", "word ".repeat(17));
    assert_eq!(markdown(&text), [first.as_str(), "19-19 |  | still plain."]);
}

#[test]
fn a_signature_is_the_title_of_what_is_indented_below_it() {
    let text = "Files\n=====\n\n.. module:: os\n   :synopsis: Hidden.\n\n.. function:: walk(top)\n   :noindex:\n\n   \
                Like :func:`~glob.glob`, see :ref:`the guide <g>` for *top*::\n\n      walk('.')\n\n   \
                .. versionchanged:: 3.0\n\n      The default is ``3``.\n\n.. index:: hidden\n\nBack outside.\n";
    let expected = [
        "10-12 | os.walk(top) < Files | Like glob, see the guide for top:\n    walk('.')",
        "14-16 | os.walk(top) < Files | Changed in version 3.0: The default is 3.",
        "20-20 | Files | Back outside.",
    ];
    assert_eq!(outline(text, Format::Rst), expected);
}

#[test]
fn rst_table_rows_name_their_columns() {
    let grid = "+----+------+\n| Id | Use  |\n+====+======+\n| %a | week |\n|    | day  |\n+----+------+\n";
    assert_eq!(outline(grid, Format::Rst), ["4-5 |  | Id: %a; Use: week day."]);
    let ruled = "==  ====\nId  Use\n==  ====\n%a  week\n    day\n%é  year\n==  ====\n";
    assert_eq!(outline(ruled, Format::Rst), ["4-5 |  | Id: %a; Use: week day.", "6-6 |  | Id: %é; Use: year."]);
}

#[test]
fn short_lines_of_plain_text_stand_alone() {
    assert_eq!(
        outline("Door: *4711*\nBins: Monday\n", Format::Plain),
        ["1-1 |  | Door: *4711*", "2-2 |  | Bins: Monday"]
    );
}

#[test]
fn any_mix_of_markup_parses_to_lines_that_exist() {
    let pieces = "\n|\n|\n\n|   |\t|é|word |`|``|*|_|[|]|(|)|<|>|\\|:|::|:a:|```|---|===|==  ==|+--+|# |- |.. |\
                  >>> |\u{a0}|.. function:: |.. code::|.. deprecated:: |<!--|!";
    let pieces: Vec<_> = pieces.split('|').chain(["|"]).collect();
    let mut seed = 1_u64;
    let mut pick = || {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        pieces[(seed >> 33) as usize % pieces.len()]
    };
    for _ in 0..3000 {
        let text: String = (0..40).map(|_| pick()).collect();
        for format in [Format::Markdown, Format::Rst, Format::Plain] {
            for passage in Document::parse(&text, format).passages {
                assert!(passage.line <= passage.end_line && passage.end_line <= text.lines().count(), "{text:?}");
            }
        }
    }
}
