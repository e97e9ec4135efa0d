//! Keeps the contract files equal to the types that they are generated from.

use std::fs;
use std::path::Path;

use schemars::JsonSchema;

/// Fails if the file differs from the type. With `UPDATE_CONTRACTS` set, it rewrites the file first.
pub fn assert_current<T: JsonSchema>(name: &str) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("examples/brief/contracts").join(name);
    let (path, schema) = (folder.join("1.0.0.json"), schemars::schema_for!(T).to_value());
    if std::env::var_os("UPDATE_CONTRACTS").is_some() {
        fs::create_dir_all(&folder).unwrap();
        fs::write(&path, format!("{schema:#}\n")).unwrap();
    }
    let stored: serde_json::Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    assert_eq!(stored, schema, "{} is stale; run this test with UPDATE_CONTRACTS=1", path.display());
}
