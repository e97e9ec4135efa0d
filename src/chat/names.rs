//! The names that a model writes for tools, members and other agents.

use crate::text::suggest;

/// Finds the valid name that the model means. That is the same name, or the only one that differs just in case, in
/// surrounding space, or in the separators between its words.
pub(crate) fn match_name<'a>(written: &str, valid: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    match similar(written, valid)[..] {
        [only] => Some(only),
        ref several => several.iter().copied().find(|name| *name == written.trim()),
    }
}

/// What to tell the model about a name that [`match_name`] does not find. It lists every valid name.
pub(crate) fn offer_names<'a>(written: &str, valid: impl IntoIterator<Item = &'a str>) -> String {
    let valid: Vec<&str> = valid.into_iter().collect();
    let all = format!("use one of: {}", valid.join(", "));
    let nearest = suggest(written, &valid);
    match similar(written, valid.iter().copied())[..] {
        _ if valid.is_empty() => "answer without tools".to_owned(),
        ref several @ [_, _, ..] => format!("it could mean {}; {all}", several.join(" or ")),
        _ if nearest == all => all,
        _ => format!("{all} ({nearest})"),
    }
}

fn similar<'a>(written: &str, valid: impl IntoIterator<Item = &'a str>) -> Vec<&'a str> {
    let normalize = |name: &str| name.trim().to_lowercase().replace(['-', '.', ' '], "_");
    let written = normalize(written);
    valid.into_iter().filter(|name| normalize(name) == written).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const VALID: [&str; 4] = ["clerk", "front-desk", "fetch-data", "fetch_data"];

    #[test]
    fn only_a_unique_match_is_taken() {
        let found = [" Clerk\n", "FRONT_DESK", "fetch_data", "Fetch_Data", "clerks", ""].map(|n| match_name(n, VALID));
        assert_eq!(found, [Some("clerk"), Some("front-desk"), Some("fetch_data"), None, None, None]);
    }

    #[test]
    fn any_other_name_is_told_all_the_valid_ones() {
        let all = "use one of: clerk, front-desk, fetch-data, fetch_data";
        assert_eq!(offer_names("Fetch_Data", VALID), format!("it could mean fetch-data or fetch_data; {all}"));
        assert_eq!(offer_names("clerks", VALID), format!("{all} (did you mean `clerk`?)"));
        assert_eq!(offer_names("zzz", VALID), all);
    }
}
