//! The kinds of deployment that `muster deploy` writes.

use clap::ValueEnum;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum Target {
    /// Docker Compose: a broker, Jaeger, the web page, two leaders and every agent
    Compose,
    /// Kubernetes, with Kustomize: the same with a broker of three nodes, and an overlay for KEDA
    K8s,
    /// The configuration of a nats-server, with a user for each identity
    Nats,
}
