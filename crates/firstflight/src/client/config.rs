//! Sets up the chosen handshake for one address of a target.

use std::sync::Arc;

use firstflight_record::{Record, Target};
use firstflight_session::ClientHandshake;

use super::builder::Settings;
use crate::{BoxError, Cause, Handshake, tls};

pub(super) enum Config {
    Bloom(Arc<bloom_quic::ClientConfig>),
    /// A handshake that sends no early data, and the record that it was set up with.
    Plain(quinn::ClientConfig, Option<Record>),
}

impl Config {
    pub(super) fn new(
        target: &Target,
        records: &[Record],
        settings: &Settings,
    ) -> Result<Self, Cause> {
        let config = build(target, newest(records), settings)
            .map_err(|error| Cause::Unsupported(error.to_string()))?;
        config.learn(records);
        Ok(config)
    }

    /// Takes in `records`. With `false`, one of them calls for a new configuration.
    pub(super) fn learn(&self, records: &[Record]) -> bool {
        match self {
            Self::Bloom(config) => {
                records
                    .iter()
                    .for_each(|record| config.learn(record.clone()));
                true
            }
            Self::Plain(_, held) => {
                newest(records).map(Record::serial) <= held.as_ref().map(Record::serial)
            }
        }
    }

    pub(super) fn record(&self) -> Option<Record> {
        match self {
            Self::Bloom(config) => config.record(),
            Self::Plain(_, record) => record.clone(),
        }
    }
}

fn newest(records: &[Record]) -> Option<&Record> {
    records.iter().max_by_key(|record| record.serial())
}

fn build(
    target: &Target,
    record: Option<&Record>,
    settings: &Settings,
) -> Result<Config, BoxError> {
    #[allow(unused, reason = "it depends on the features")]
    fn client_config(settings: &Settings, handshake: impl ClientHandshake) -> quinn::ClientConfig {
        settings.diagnostics.client_config(Arc::new(handshake))
    }

    let (identity, alpns, env) = (
        settings.identity.as_ref(),
        &settings.alpns,
        settings.env.clone(),
    );
    let config = match (settings.handshake, target.ids()) {
        (Handshake::Bloom, _) => return Ok(Config::Bloom(Arc::new(bloom(target, settings)?))),
        (handshake, []) => {
            return Err(format!("the {handshake} handshake needs an id in the target").into());
        }
        #[cfg(feature = "noise")]
        (Handshake::Noise, ids) => client_config(
            settings,
            noise_quic::ClientConfig::new(ids.iter().copied())
                .with_identity(identity.cloned())
                .with_record(record.cloned())
                .with_alpns(alpns)
                .with_ratchet(settings.ratchet)
                .with_env(env),
        ),
        #[cfg(feature = "optls")]
        (Handshake::Optls, ids) => client_config(
            settings,
            optls::ClientConfig::new(ids.iter().copied())
                .with_record(record.cloned())
                .with_alpns(alpns)
                .with_env(env),
        ),
        #[cfg(feature = "minimalt")]
        (Handshake::Minimalt, ids) => client_config(
            settings,
            minimalt::ClientConfig::new(ids.iter().copied())
                .with_identity(identity.cloned())
                .with_record(record.cloned())
                .with_alpns(alpns)
                .with_env(env),
        ),
        (Handshake::Tls, ids) => tls::client(
            ids,
            identity,
            alpns,
            &env,
            settings.diagnostics.tls_key_log(),
        )?,
    };
    Ok(Config::Plain(config, record.cloned()))
}

fn bloom(target: &Target, settings: &Settings) -> Result<bloom_quic::ClientConfig, BoxError> {
    let config = match (target.ids(), &settings.roots) {
        ([], Some(roots)) => bloom_quic::ClientConfig::for_name(target.host(), roots.clone()),
        ([], None) => {
            return Err("a target without an id needs root certificates to check its name".into());
        }
        (ids, _) => bloom_quic::ClientConfig::new(ids.iter().copied()),
    };
    Ok(config
        .with_identity(settings.identity.clone())
        .with_env(settings.env.clone())
        .with_alpns(&settings.alpns)
        .with_cipher(settings.cipher)
        .with_early_data(settings.early_data)
        .with_post_quantum(settings.post_quantum)
        .with_ratchet(settings.ratchet))
}
