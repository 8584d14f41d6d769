//! The options that give a server's key its authority: a delegation, and a certificate chain.
//!
//! The delegation's file is followed. One that is wrong, or not valid now, never replaces the one
//! in force.

use std::{
    convert::Infallible,
    future::pending,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Context;
use firstflight::{
    Credential, Identity,
    record::{Delegation, Utc, load_certificates},
    session::{Clock, SystemClock, UnixTime},
};
use tokio::{task::block_in_place, time::sleep};

use crate::events::Events;

/// How often the delegation's file is read.
const POLL: Duration = Duration::from_secs(1);

#[derive(Debug, clap::Args)]
pub(crate) struct CredentialOptions {
    /// Serve as the identity that delegated to --key, from `firstflight delegate`. The file is
    /// reloaded when it is renewed
    #[arg(long, value_name = "FILE")]
    delegation: Option<PathBuf>,
    /// An X.509 chain that binds a name to the identity, for clients with --roots
    #[arg(long, value_name = "FILE")]
    certificate: Option<PathBuf>,
}

impl CredentialOptions {
    pub(super) fn load(&self, key: &Path) -> anyhow::Result<Credential> {
        let mut credential = Credential::from(Identity::load(key)?);
        if let Some(path) = &self.delegation {
            credential = credential
                .with_delegation(current(path)?)
                .with_context(|| path.display().to_string())?;
        }
        if let Some(path) = &self.certificate {
            credential = credential
                .with_certificates(load_certificates(path)?)
                .with_context(|| path.display().to_string())?;
        }
        Ok(credential)
    }

    /// Renews `credential` whenever the file holds another good delegation.
    pub(crate) async fn follow(&self, credential: &Credential, events: &Events) -> Infallible {
        let Some(path) = &self.delegation else {
            return pending().await;
        };
        let (mut reported, mut warned) = (None, None);
        loop {
            sleep(POLL).await;
            let (held, now) = (credential.delegation(), SystemClock.wall());
            let read = block_in_place(|| Delegation::load(path));
            let renewed = match &read {
                Ok(new) if Some(*new) == held => Ok(None),
                Ok(new) => (new.check(now).and_then(|()| credential.renew(*new)))
                    .map(|()| Some(Utc(new.not_after())))
                    .map_err(|error| format!("{}: {error}", path.display())),
                Err(error) => Err(error.to_string()),
            };
            // A complaint may quote the clock, so it is the file's contents that must be new.
            let contents = Some(read.map_err(|error| error.to_string()));
            match renewed {
                Ok(Some(end)) => {
                    tracing::info!("the delegation is renewed until {end}");
                    let fields = [("not_after", end.to_string().into())];
                    events.emit("delegation", &fields).await;
                }
                Err(error) if contents != reported => {
                    tracing::warn!("{error}; the previous delegation stays in force");
                }
                _ => {}
            }
            reported = contents;

            let Some(held) = credential.delegation() else {
                continue;
            };
            let (end, is_over) = (Utc(held.not_after()), held.not_after() <= now);
            if ends_soon(&held, now) && warned.replace((held, is_over)) != Some((held, is_over)) {
                match is_over {
                    true => tracing::error!("the delegation expired at {end}; renew it"),
                    false => tracing::warn!("the delegation expires at {end}; renew it"),
                }
            }
        }
    }
}

fn current(path: &Path) -> anyhow::Result<Delegation> {
    let delegation = Delegation::load(path)?;
    let checked = delegation.check(SystemClock.wall());
    checked.with_context(|| path.display().to_string())?;
    Ok(delegation)
}

/// Whether `delegation` is in the last fifth of its life.
pub(crate) fn ends_soon(delegation: &Delegation, now: UnixTime) -> bool {
    let end = delegation.not_after();
    end.since(now) < end.since(delegation.not_before()) / 5
}
