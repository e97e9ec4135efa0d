//! One module for each command, or for each group of related commands.

pub(super) mod agents;
pub(super) mod batch;
pub(super) mod check;
pub(super) mod contracts;
pub(super) mod demo;
pub(super) mod deploy;
pub(super) mod escalations;
pub(super) mod init;
pub(super) mod keys;
pub(super) mod mail;
pub(super) mod run;
pub(super) mod runs;
pub(super) mod serve;
