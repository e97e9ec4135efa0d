//! The sampler that `OTEL_TRACES_SAMPLER` names. The SDK reads that variable too, but samples everything if it does not
//! know the value, and says nothing.

use opentelemetry_sdk::trace::Sampler;

use super::variables::Variable;
use crate::error::Result;

pub(super) fn from_env() -> Result<Sampler> {
    let Some(variable) = Variable::read("OTEL_TRACES_SAMPLER") else {
        return Ok(Sampler::ParentBased(Box::new(Sampler::AlwaysOn)));
    };
    let word = variable.word();
    let root_name = word.strip_prefix("parentbased_");
    let root = match root_name.unwrap_or(&word) {
        "always_on" => Sampler::AlwaysOn,
        "always_off" => Sampler::AlwaysOff,
        "traceidratio" => Sampler::TraceIdRatioBased(ratio()?),
        _ => {
            let remedy = "use `always_on`, `always_off` or `traceidratio`, with or without `parentbased_` before it";
            return Err(variable.refuse(&format!("Muster has no sampler {:?}", variable.value), remedy));
        }
    };
    Ok(if root_name.is_some() { Sampler::ParentBased(Box::new(root)) } else { root })
}

fn ratio() -> Result<f64> {
    let Some(variable) = Variable::read("OTEL_TRACES_SAMPLER_ARG") else { return Ok(1.0) };
    let ratio = variable.value.parse().ok().filter(|ratio| (0.0..=1.0).contains(ratio));
    let remedy = "use a number from 0 to 1, such as 0.25 for a quarter of the runs";
    ratio.ok_or_else(|| variable.refuse(&format!("{:?} is not a ratio", variable.value), remedy))
}
