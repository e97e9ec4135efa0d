//! Generates the files that deploy a manifest.
//!
//! The files that may be committed hold no key, and no value from the environment. Of the manifest's text, only names
//! reach them. A container starts with `muster start NAME`, which reads the command and its `env` from the manifest in
//! the image.
//!
//! A [`Deployment`] lists the services to run. `compose`, `k8s` and `nats` each have a function `files` that turns it
//! into the `Files` for one platform, and the first two include the broker's configuration from `nats`. `image` writes
//! the project's Dockerfile. [`Options`] holds the operator's choices, such as an existing broker, which `settings`
//! and `secrets` turn into each process's variables and files.
//!
//! A new platform is a module with such a function, and a variant of `Target` in `cli/commands/deploy/target.rs`.

pub(crate) mod compose;
mod constants;
mod deployment;
mod files;
mod image;
mod jaeger;
pub(crate) mod k8s;
mod memory;
pub(crate) mod nats;
mod options;
pub(crate) mod previous;
mod secrets;
mod settings;

pub(crate) use self::deployment::Deployment;
pub(crate) use self::options::{Broker, BrokerSize, Collector, ExistingBroker, Login, Monitor, Options};
