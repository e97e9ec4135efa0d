//! Tests of comparing schemas: by example, and with the random schemas of `generate` in `soundness`.

mod changes;
mod generate;
mod rust_types;
mod soundness;
mod versions;
