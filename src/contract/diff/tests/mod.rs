mod changes;
mod generate;
mod rust_types;
mod soundness;
mod versions;
