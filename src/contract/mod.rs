//! Schemas, their versions, migrations between them, and compatibility. No I/O.

mod catalog;
mod defaults;
pub(crate) mod diff;
#[cfg(feature = "cli")]
mod fields;
mod intake;
mod migration;
mod reference;
mod schema;

pub(crate) use catalog::{Catalog, Contract, Migration};
#[cfg(feature = "cli")]
pub(crate) use fields::{FieldType, Fields};
pub(crate) use intake::AcceptedVersions;
pub(crate) use migration::DeclarativeMigration;
pub(crate) use reference::{Lane, Reference};
pub(crate) use schema::Schema;
