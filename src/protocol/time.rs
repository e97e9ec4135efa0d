//! Points in time, and the clock that a process reads them from.

use std::borrow::Cow;
use std::fmt;
use std::ops::Add;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

/// Microseconds since the Unix epoch: an integer in MessagePack, RFC 3339 text in JSON.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Timestamp(u64);

/// The end of the year 9999, which is the latest time that RFC 3339 can express.
const LATEST: u64 = 253_402_300_799_999_999;

/// How many microseconds this machine's clock is behind the broker's. It stays 0 unless a replica finds the two far
/// apart.
static CORRECTION: AtomicI64 = AtomicI64::new(0);

impl Timestamp {
    pub fn from_micros(micros: u64) -> Self {
        Self(micros.min(LATEST))
    }

    pub fn now() -> Self {
        Self::from_micros(Self::from(SystemTime::now()).0.saturating_add_signed(CORRECTION.load(Ordering::Relaxed)))
    }

    /// Adjusts [`Self::now`] for this process, given that the correct time was `right` when it returned `ours`.
    pub fn correct_clock(ours: Self, right: Self) {
        CORRECTION.fetch_add(right.0 as i64 - ours.0 as i64, Ordering::Relaxed);
    }

    /// The time from `earlier` to this one, or zero if it is not earlier.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0))
    }

    /// The time that is `duration` earlier, or the earliest that there is.
    pub fn before(self, duration: Duration) -> Self {
        Self::default() + self.since(Self::default()).saturating_sub(duration)
    }
}

impl Add<Duration> for Timestamp {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self::from_micros(self.0.saturating_add(duration.as_micros().try_into().unwrap_or(u64::MAX)))
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        Self(0) + time.duration_since(UNIX_EPOCH).unwrap_or_default()
    }
}

impl From<Timestamp> for SystemTime {
    fn from(time: Timestamp) -> Self {
        UNIX_EPOCH + Duration::from_micros(time.0)
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_rfc3339_millis((*self).into()).fmt(f)
    }
}

impl Serialize for Timestamp {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() { serializer.collect_str(self) } else { serializer.serialize_u64(self.0) }
    }
}

impl JsonSchema for Timestamp {
    fn schema_name() -> Cow<'static, str> {
        "Timestamp".into()
    }

    fn inline_schema() -> bool {
        true
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string", "format": "date-time"})
    }
}

impl<'de> Deserialize<'de> for Timestamp {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            let text = String::deserialize(deserializer)?;
            humantime::parse_rfc3339_weak(&text).map(Self::from).map_err(D::Error::custom)
        } else {
            u64::deserialize(deserializer).map(Self::from_micros)
        }
    }
}
