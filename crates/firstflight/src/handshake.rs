//! The handshakes that a client can choose. A server accepts them all on one port.

use std::{fmt, str::FromStr};

use firstflight_session::{Version, adapter::Negotiated};

/// How a connection is set up. The rest of the API is the same for each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Handshake {
    /// Forward-secret, at-most-once early data, even on first contact.
    #[default]
    Bloom,
    /// Noise IK, for long-lived links between peers that know each other. No early data.
    #[cfg(feature = "noise")]
    Noise,
    /// Semi-static Diffie-Hellman, which is deniable. Only the server is authenticated.
    #[cfg(feature = "optls")]
    Optls,
    /// MinimaLT's key exchange and user authenticators.
    #[cfg(feature = "minimalt")]
    Minimalt,
    /// TLS 1.3 through rustls, with the server's key pinned.
    Tls,
}

impl Handshake {
    /// Every handshake in this build.
    pub const ALL: &[Self] = &[
        Self::Bloom,
        #[cfg(feature = "noise")]
        Self::Noise,
        #[cfg(feature = "optls")]
        Self::Optls,
        #[cfg(feature = "minimalt")]
        Self::Minimalt,
        Self::Tls,
    ];

    /// The name on the command line and in logs.
    pub fn name(self) -> &'static str {
        match self {
            Self::Bloom => "bloom",
            #[cfg(feature = "noise")]
            Self::Noise => "noise",
            #[cfg(feature = "optls")]
            Self::Optls => "optls",
            #[cfg(feature = "minimalt")]
            Self::Minimalt => "minimalt",
            Self::Tls => "tls",
        }
    }

    /// Its QUIC version, which is also the kind of its section in a record.
    pub fn version(self) -> Version {
        match self {
            Self::Bloom => bloom_quic::VERSION,
            #[cfg(feature = "noise")]
            Self::Noise => noise_quic::VERSION,
            #[cfg(feature = "optls")]
            Self::Optls => optls::VERSION,
            #[cfg(feature = "minimalt")]
            Self::Minimalt => minimalt::VERSION,
            Self::Tls => Version::TLS,
        }
    }

    /// The handshake behind `negotiated`, which only TLS lacks.
    pub(crate) fn of(negotiated: Option<&Negotiated>) -> Self {
        let version = negotiated.map(|negotiated| negotiated.version);
        Self::ALL
            .iter()
            .copied()
            .find(|handshake| Some(handshake.version()) == version)
            .unwrap_or(Self::Tls)
    }
}

impl fmt::Display for Handshake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A name that is no [`Handshake`]'s.
#[derive(Clone, Debug, thiserror::Error)]
#[error("the handshakes are {}", Handshake::ALL.iter().map(|h| h.name()).collect::<Vec<_>>().join(", "))]
#[non_exhaustive]
pub struct UnknownHandshake;

impl FromStr for Handshake {
    type Err = UnknownHandshake;

    fn from_str(name: &str) -> Result<Self, UnknownHandshake> {
        Self::ALL
            .iter()
            .copied()
            .find(|handshake| handshake.name().eq_ignore_ascii_case(name))
            .ok_or(UnknownHandshake)
    }
}
