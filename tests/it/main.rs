//! Real processes against a real nats-server. One binary with a module for each topic, since linking is slow.

mod broker;
mod exec;
mod failover;
mod handlers;
mod junk;
mod leases;
mod log;
mod support;
mod traces;
