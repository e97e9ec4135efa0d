//! Parses dates as spreadsheets write them.

use crate::cli::commands::batch::options::DateOrder;

/// Converts a date in digits, with a year of four digits, to the form `2024-02-01`. The lengths of the months are left
/// to the check against the contract.
pub(super) fn iso(cell: &str, order: DateOrder) -> Option<String> {
    let parts: Vec<_> = cell.split(['/', '.', '-']).map(str::trim).collect();
    let [year, month, day] = match (&parts[..], order) {
        (&[year, month, day], _) if year.len() == 4 => [year, month, day],
        (&[day, month, year], DateOrder::Dmy) | (&[month, day, year], DateOrder::Mdy) if year.len() == 4 => {
            [year, month, day]
        }
        _ => return None,
    };
    let [year, month, day] = [year.parse::<u16>().ok()?, month.parse().ok()?, day.parse().ok()?];
    ((1..=12).contains(&month) && (1..=31).contains(&day)).then(|| format!("{year:04}-{month:02}-{day:02}"))
}
