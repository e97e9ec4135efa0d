//! The certificates for a collector that is reached over TLS.

use reqwest::{Certificate, Client, ClientBuilder, Identity, Url};

use crate::error::{Error, Result};
use crate::outgoing::causes;
use crate::telemetry::variables::{Variable, Warnings};

/// Builds the client for `url`, with the certificates that the environment names.
pub(super) fn build_client(mut builder: ClientBuilder, url: &Url, warnings: &mut Warnings) -> Result<Client> {
    let mut files = ["CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY"].map(Variable::otlp);
    if url.scheme() != "https" {
        for file in files.iter_mut().filter_map(Option::take) {
            warnings.add(&file, "it is ignored, because the endpoint has no TLS", "start the endpoint with https://");
        }
    }
    let [authority, certificate, key] = &files;
    if let Some(authority) = authority {
        builder = builder.tls_certs_only(certificates(authority, &read(authority)?)?);
    }
    match (certificate, key) {
        (Some(certificate), Some(key)) => builder = builder.identity(identity(certificate, key)?),
        (Some(alone), None) | (None, Some(alone)) => {
            let remedy = "set both OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and OTEL_EXPORTER_OTLP_CLIENT_KEY, or neither";
            return Err(alone.refuse("a client certificate and its key go together", remedy));
        }
        (None, None) => {}
    }
    builder.build().map_err(|error| {
        let names: Vec<&str> = files.iter().flatten().map(|file| file.name.as_str()).collect();
        if names.is_empty() {
            return Error::system(format!("cannot set up the export of traces: {}", causes(&error)))
                .help("install the system's CA certificates, or set OTEL_SDK_DISABLED=true");
        }
        Error::usage(format!("cannot set up TLS with {}: {}", names.join(", "), causes(&error)))
            .help("check that the certificates are valid, and that a client's key belongs to its certificate")
    })
}

/// An error does not quote the path, which may be a key that was put into the variable by mistake.
fn read(file: &Variable) -> Result<Vec<u8>> {
    std::fs::read(&file.value)
        .map_err(|error| file.refuse(&format!("cannot read its file: {error}"), "give the full path of a PEM file"))
}

fn certificates(file: &Variable, pem: &[u8]) -> Result<Vec<Certificate>> {
    let found = Certificate::from_pem_bundle(pem).ok().filter(|found| !found.is_empty());
    found.ok_or_else(|| file.refuse("its file has no certificate", "give a PEM file with `BEGIN CERTIFICATE`"))
}

fn identity(certificate: &Variable, key: &Variable) -> Result<Identity> {
    let chain = read(certificate)?;
    certificates(certificate, &chain)?;
    Identity::from_pem(&[chain, read(key)?].join(&b'\n'))
        .map_err(|_| key.refuse("its file has no private key", "give a PEM file with a key that is not encrypted"))
}
