//! Parses numbers as spreadsheets write them. It works on their digits as text, so nothing is rounded.

use crate::cli::commands::batch::options::Decimal;

/// These may separate thousands, as may the point or comma that is not the decimal mark.
const GROUP_SEPARATORS: [char; 6] = [' ', '\u{a0}', '\u{202f}', '\u{2009}', '\'', '’'];

/// Returns the JSON literal for a cell, if it is a number with that decimal mark.
pub(super) fn literal(cell: &str, decimal: Decimal) -> Option<String> {
    let (mark, grouping) = if decimal == Decimal::Point { ('.', ',') } else { (',', '.') };
    let (sign, unsigned) = match cell.strip_prefix(['-', '−']) {
        Some(unsigned) => ("-", unsigned),
        None => ("", cell.strip_prefix('+').unwrap_or(cell)),
    };
    let (mantissa, exponent) = match unsigned.split_once(['e', 'E']) {
        Some((mantissa, exponent)) => (mantissa, format!("e{}", exponent.parse::<i16>().ok()?)),
        None => (unsigned, String::new()),
    };
    let (whole, fraction) = mantissa.split_once(mark).unwrap_or((mantissa, ""));
    let groups: Vec<_> = whole.split(|c| c == grouping || GROUP_SEPARATORS.contains(&c)).collect();
    let is_grouped = (1..=3).contains(&groups[0].len())
        && !whole.starts_with('0')
        && exponent.is_empty()
        && groups[1..].iter().all(|group| group.len() == 3);
    let whole = groups.concat();
    let is_digits = whole.bytes().chain(fraction.bytes()).all(|byte| byte.is_ascii_digit());
    if !is_digits || whole.len() + fraction.len() == 0 || (groups.len() > 1 && !is_grouped) {
        return None;
    }
    let point = if fraction.is_empty() { "" } else { "." };
    Some(format!("{sign}{:0>1}{point}{fraction}{exponent}", whole.trim_start_matches('0')))
}

/// Returns the integer for a literal such as `12.0` or `1.25e2`. Returns `None` if it has a fraction, or if not all its
/// digits are written.
pub(super) fn as_integer(literal: &str) -> Option<String> {
    let (digits, decimals) = digits(literal);
    let (whole, fraction) = digits.split_at(digits.len().checked_sub(usize::try_from(decimals).ok()?)?);
    let whole = whole.trim_start_matches('0');
    let sign = if literal.starts_with('-') && !whole.is_empty() { "-" } else { "" };
    fraction.bytes().all(|digit| digit == b'0').then(|| format!("{sign}{whole:0>1}"))
}

/// Whether the exponent stands for digits that are not written, as in `1.23e17`.
pub(super) fn has_dropped_digits(literal: &str) -> bool {
    digits(literal).1 < 0
}

/// Returns a literal's digits, and how many of them are decimals. The count is negative if the exponent adds zeros.
fn digits(literal: &str) -> (String, i64) {
    let (mantissa, exponent) = literal.split_once('e').unwrap_or((literal, "0"));
    let decimals = mantissa.split_once('.').map_or(0, |(_, fraction)| fraction.len() as i64);
    (mantissa.replace(['-', '.'], ""), decimals - exponent.parse::<i64>().unwrap_or_default())
}
