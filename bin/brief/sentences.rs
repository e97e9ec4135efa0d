//! Splits a passage into the pieces that may be quoted on their own.

const ABBREVIATIONS: [&str; 9] = ["e.g.", "i.e.", "etc.", "vs.", "cf.", "Mr.", "Mrs.", "Ms.", "Dr."];

/// The sentences of a passage. Code stays with the sentence that introduces it.
pub fn sentences(text: &str) -> Vec<&str> {
    let prose = if text.starts_with("    ") { "" } else { text.lines().next().unwrap_or_default() };
    let mut found = Vec::new();
    let mut start = 0;
    let mut open_parentheses = 0_usize;
    for (at, c) in prose.char_indices() {
        match c {
            '(' => open_parentheses += 1,
            ')' => open_parentheses = open_parentheses.saturating_sub(1),
            ' ' if open_parentheses == 0 && ends_sentence(&prose[start..at]) => {
                found.push(&text[start..at]);
                start = at + 1;
            }
            _ => {}
        }
    }
    found.push(&text[start..]);
    found
}

fn ends_sentence(text: &str) -> bool {
    let word = text.rsplit(' ').next().unwrap_or_default();
    let bare = word.trim_end_matches([')', '"']);
    // A punctuation mark on its own, an initial and an ellipsis do not end a sentence.
    bare.ends_with(['.', '!', '?'])
        && (bare.len() > 2 || bare.starts_with(|c: char| c.is_ascii_digit()))
        && !bare.ends_with("..")
        && !ABBREVIATIONS.contains(&word)
}

#[cfg(test)]
mod tests {
    use super::sentences;

    #[test]
    fn abbreviations_versions_and_asides_end_no_sentence() {
        let text = "Use a tool, e.g. make 4.3 (it is old. Very old) today. It exits with 3. os.sep is next.";
        let expected =
            ["Use a tool, e.g. make 4.3 (it is old. Very old) today.", "It exits with 3.", "os.sep is next."];
        assert_eq!(sentences(text), expected);
    }

    #[test]
    fn code_stays_with_its_introduction() {
        assert_eq!(sentences("It is easy. Run:\n    cp a. b"), ["It is easy.", "Run:\n    cp a. b"]);
    }
}
