//! The sizes that the manifest's `[broker]` table gives to the system's streams.

use std::collections::BTreeMap;

use super::{DefinitionError, Size};

/// By default both are empty, and most streams then have no size limit.
#[derive(Debug, Default)]
pub(crate) struct StreamSizes {
    /// The size of all streams together, for one copy of each.
    pub storage: Option<Size>,
    /// The sizes of single streams, by the last word of their names.
    pub max_bytes: BTreeMap<String, Size>,
}

impl StreamSizes {
    pub const SMALLEST_STORAGE: Size = Size(64 << 20);
    const SMALLEST_STREAM: Size = Size(1 << 20);
    /// The broker takes a size as a signed number, and multiplies it by the number of copies.
    const LARGEST: Size = Size(1 << 60);
    pub const NAMES: [&str; 15] = [
        "result", "log", "blob", "index", "presence", "dead", "session", "pace", "mail", "memory", "wait", "key",
        "label", "text", "inbox",
    ];

    pub fn check(&self) -> Result<(), DefinitionError> {
        if let Some(storage) = self.storage {
            check_range(&["broker", "storage"], storage, Self::SMALLEST_STORAGE)?;
        }
        for (name, size) in &self.max_bytes {
            let path = ["broker", "max_bytes", name];
            if !Self::NAMES.contains(&name.as_str()) {
                let remedy = format!("the streams are {}", Self::NAMES.join(", "));
                return Err(DefinitionError::new(&path, format!("there is no stream `{name}`"), remedy));
            }
            check_range(&path, *size, Self::SMALLEST_STREAM)?;
        }
        Ok(())
    }
}

fn check_range(path: &[&str], size: Size, smallest: Size) -> Result<(), DefinitionError> {
    let key = path.join(".");
    if size.0 < smallest.0 {
        return Err(DefinitionError::new(
            path,
            format!("`{key}` is too small"),
            format!("make it at least {smallest}"),
        ));
    }
    if size.0 > StreamSizes::LARGEST.0 {
        return Err(DefinitionError::new(
            path,
            format!("`{key}` is too large"),
            "give a size that the broker can hold",
        ));
    }
    Ok(())
}
