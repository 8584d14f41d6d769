//! Times as they are signed, and as they are shown to a person.

use std::fmt;

use firstflight_session::UnixTime;
use pkcs8::der::DateTime;

/// Signed times have whole seconds.
pub(crate) fn whole_seconds(time: UnixTime) -> UnixTime {
    UnixTime::from_secs(time.as_secs())
}

/// Displays a time in RFC 3339 form, to the second.
///
/// ```
/// use firstflight_record::Utc;
/// use firstflight_session::UnixTime;
///
/// assert_eq!(Utc(UnixTime::from_secs(951_782_400)).to_string(), "2000-02-29T00:00:00Z");
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Utc(pub UnixTime);

impl fmt::Display for Utc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match DateTime::from_unix_duration(self.0.since_epoch()) {
            Ok(time) => time.fmt(f),
            Err(_) => f.write_str("a time after the year 9999"),
        }
    }
}
