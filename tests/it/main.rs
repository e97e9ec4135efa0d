//! Real processes against a real nats-server. One binary with a module for each topic, since linking is slow.

mod failover;
mod support;
