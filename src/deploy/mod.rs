//! Generates the files that deploy a manifest.
//!
//! The files that may be committed hold no key, and no value from the environment. Of the manifest's text, only names
//! reach them. A container starts with `muster start NAME`, which reads the command and its `env` from the manifest in
//! the image.
//!
//! A [`Deployment`] lists the services to run. `compose`, `k8s` and `nats` each have a function `files` that turns it
//! into the `Files` for one platform, and the first two include the broker's configuration from `nats`. `image` writes
//! the project's Dockerfile.
//!
//! A new platform is a module with such a function, and a variant of `Target` in `cli/commands/deploy.rs`.

pub(crate) mod compose;
mod constants;
mod deployment;
mod files;
mod image;
pub(crate) mod k8s;
pub(crate) mod nats;

pub(crate) use self::deployment::Deployment;
