//! Real processes against a real nats-server. One binary with a module for each topic, since linking is slow.

mod approvals;
mod batch;
mod brief;
mod broker;
mod check;
mod cli;
mod escalations;
mod examples;
mod exec;
mod failover;
mod handlers;
mod impostors;
mod junk;
mod leases;
mod local;
mod log;
mod messages;
mod migration;
mod models;
mod overload;
mod probes;
mod sessions;
mod support;
mod teams;
mod traces;
mod workflows;
