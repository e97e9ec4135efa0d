//! Reads the `.env` beside a manifest, whose variables a local system adds to its environment.
//!
//! The syntax is the one that python-dotenv and Docker Compose have in common, so that the project's other programs can
//! read the same file. The crate `dotenvy` is not used, because it silently cuts a password at a `$`.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Mutex;

use super::env;
use super::files::{display_path, read_text};
use super::variables::BROKER_SETTINGS;
use crate::error::{Error, Result};
use crate::sync::lock;

/// Like the broker's settings, these choose a system, or an identity in one. A `.env` often has those of a deployment.
const OTHER_IGNORED: [&str; 5] = ["NATS_CA", "NATS_JS_DOMAIN", "NATS_SERVER_BIN", "MUSTER_MANIFEST", "MUSTER_KEY_FILE"];
const BLANKS: [char; 2] = [' ', '\t'];

/// Reads the `.env` beside `manifest`, unless `NATS_URL` names a system. From then on, [`env`] falls back on its
/// variables. Returns a warning about those that are ignored, unless an earlier call has returned the same.
pub(crate) fn load(manifest: &Path) -> Result<Option<String>> {
    static LAST_IGNORED: Mutex<Vec<String>> = Mutex::new(Vec::new());
    let file = manifest.with_file_name(".env");
    // A folder of this name is usually a virtualenv.
    let text = if env::var("NATS_URL").is_none() && file.is_file() { read_text(&file)? } else { String::new() };
    let mut variables = parse(&text, |name| std::env::var(name).ok()).map_err(|(line, mistake)| {
        Error::usage(format!("{}, line {line}: {mistake}", display_path(&file))).help(mistake.remedy())
    })?;
    let mut ignored = Vec::new();
    for name in BROKER_SETTINGS.into_iter().chain(OTHER_IGNORED) {
        if variables.remove(name).is_some_and(|value| !value.is_empty()) {
            ignored.push(name.to_owned());
        }
    }
    variables.retain(|name, _| std::env::var_os(name).is_none());
    env::set_fallbacks(variables);

    let is_news = std::mem::replace(&mut *lock(&LAST_IGNORED), ignored.clone()) != ignored;
    Ok((is_news && !ignored.is_empty()).then(|| {
        format!(
            "{} cannot choose the system, so this is the local one; ignored unless set in the environment: {}",
            display_path(&file),
            ignored.join(", ")
        )
    }))
}

/// What is wrong with a line. It quotes nothing, since any part of a broken line may be a secret.
#[derive(Debug, Clone, Copy, PartialEq, thiserror::Error)]
enum Mistake {
    #[error("this is not NAME=value")]
    NotAnAssignment,
    #[error("a quote is not closed")]
    OpenQuote,
    #[error("there is more text after the value's closing quote")]
    TextAfterQuote,
    #[error("the value is in typographic quotes")]
    TypographicQuote,
    #[error("the value reads a ${{VARIABLE}} that is not set")]
    UnsetVariable,
}

impl Mistake {
    fn remedy(self) -> &'static str {
        match self {
            Self::NotAnAssignment => {
                "a name has letters, digits and `_`; begin a comment with `#`, and quote a value of several lines"
            }
            Self::OpenQuote | Self::TextAfterQuote => {
                "put the whole value in one pair of quotes, and write \\\" for a quote inside double quotes"
            }
            Self::TypographicQuote => "use \" or ' instead",
            Self::UnsetVariable => {
                "set it on an earlier line, or put the value in single quotes to take it as it is written"
            }
        }
    }
}

/// Returns the file's variables, or the first mistake with its line. The last of several values for a name counts.
fn parse(
    text: &str,
    environment: impl Fn(&str) -> Option<String>,
) -> Result<BTreeMap<String, String>, (usize, Mistake)> {
    let mut variables = BTreeMap::new();
    let mut rest = text.trim_start();
    while !rest.is_empty() {
        if rest.starts_with('#') {
            rest = split_line(rest).1.trim_start();
            continue;
        }
        let lookup = |name: &str| environment(name).or_else(|| variables.get(name).cloned());
        let line = || text[..text.len() - rest.len()].matches('\n').count() + 1;
        let (name, value, after) = parse_assignment(rest, lookup).map_err(|mistake| (line(), mistake))?;
        variables.insert(name.to_owned(), value);
        rest = after.trim_start();
    }
    Ok(variables)
}

/// Parses the assignment that `text` begins with. Returns its name, its value, and the lines after it.
fn parse_assignment(text: &str, lookup: impl Fn(&str) -> Option<String>) -> Result<(&str, String, &str), Mistake> {
    let (name, written) = text.split_once('=').ok_or(Mistake::NotAnAssignment)?;
    let name = name.strip_prefix("export").filter(|rest| rest.starts_with(BLANKS)).unwrap_or(name).trim_matches(BLANKS);
    if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c)) {
        return Err(Mistake::NotAnAssignment);
    }
    let expand = |value: &str| env::expand_with(value, &lookup).map_err(|_| Mistake::UnsetVariable);
    let mut characters = written.trim_start_matches(|c: char| c.is_whitespace() && c != '\n').chars();
    match characters.next() {
        Some(quote @ ('"' | '\'')) => {
            let (value, after) = parse_quoted(characters.as_str(), quote)?;
            let (end_of_line, rest) = split_line(after);
            if !matches!(end_of_line.trim_start().chars().next(), None | Some('#')) {
                return Err(Mistake::TextAfterQuote);
            }
            Ok((name, if quote == '"' { expand(&value)? } else { value }, rest))
        }
        Some('“' | '”' | '„' | '‘' | '’') => Err(Mistake::TypographicQuote),
        _ => {
            let (line, rest) = split_line(written);
            let comment = line.match_indices('#').find(|(at, _)| line[..*at].ends_with(char::is_whitespace));
            let value = comment.map_or(line, |(at, _)| &line[..at]);
            Ok((name, expand(value.trim())?, rest))
        }
    }
}

/// Parses the text after an opening quote. Returns the value, and what follows the closing quote.
fn parse_quoted(text: &str, quote: char) -> Result<(String, &str), Mistake> {
    let mut value = String::new();
    let mut characters = text.chars();
    loop {
        match characters.next().ok_or(Mistake::OpenQuote)? {
            c if c == quote => return Ok((value, characters.as_str())),
            '\\' if quote == '"' => match characters.next().ok_or(Mistake::OpenQuote)? {
                'n' => value.push('\n'),
                'r' => value.push('\r'),
                't' => value.push('\t'),
                c @ ('"' | '\\') => value.push(c),
                c => value.extend(['\\', c]),
            },
            c => value.push(c),
        }
    }
}

fn split_line(text: &str) -> (&str, &str) {
    text.split_once('\n').unwrap_or((text, ""))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<BTreeMap<String, String>, (usize, Mistake)> {
        parse(text, |name| (name == "OUTER").then(|| "outer".to_owned()))
    }

    #[test]
    fn values_are_read_as_people_write_them() {
        for (line, value) in [
            ("A=1", "1"),
            ("  export\tA = two words  ", "two words"),
            ("A=", ""),
            ("A= # none", ""),
            ("A=#fff", "#fff"),
            ("A=a#b=c==  # it's a comment", "a#b=c=="),
            ("A=pa$word$$1", "pa$word$$1"),
            (r"A=C:\new\it's", r"C:\new\it's"),
            (r#"A={"a": 1}"#, r#"{"a": 1}"#),
            (r#"A=" a\n\"b\" \\ \d # c" # d"#, " a\n\"b\" \\ \\d # c"),
            (r"A='${OUTER} \n\'", r"${OUTER} \n\"),
            ("A='one\n# two\nB=3'", "one\n# two\nB=3"),
            ("OUTER=inner\nA=\"${FIRST_ONE} ${OUTER} ${NONE:-none} $${OUTER}\"", "1 outer none ${OUTER}"),
            ("A=1\nA=2", "2"),
        ] {
            let variables = read(&format!("# it's a comment\nFIRST_ONE=1\n\n{line}\nexported='end'")).unwrap();
            assert_eq!((&*variables["A"], &*variables["exported"]), (value, "end"), "{line}");
            assert_eq!(read(&format!("FIRST_ONE=1\n{line}")).unwrap()["A"], value, "{line}");
        }
    }

    #[test]
    fn a_mistake_has_the_line_on_which_its_assignment_begins() {
        for (line, mistake) in [
            ("sk-123", Mistake::NotAnAssignment),
            ("A: 1", Mistake::NotAnAssignment),
            ("set A=1", Mistake::NotAnAssignment),
            ("=1", Mistake::NotAnAssignment),
            ("A=\"1", Mistake::OpenQuote),
            ("A='it's'", Mistake::TextAfterQuote),
            ("A='1\nB='2'", Mistake::TextAfterQuote),
            ("A=“1”", Mistake::TypographicQuote),
            ("A=${NONE}", Mistake::UnsetVariable),
        ] {
            assert_eq!(read(&format!("# one\nX='two\nthree'\n\n{line}\nZ=1\n")), Err((5, mistake)), "{line}");
        }
    }
}
