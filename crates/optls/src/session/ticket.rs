//! Resumption tickets: a resumption secret, sealed under a key that never leaves the process.
//!
//! A key seals for one [`LIFETIME`] and opens for two. The server keeps nothing for each ticket.

use std::time::Duration;

use firstflight_session::aead::{self, Cipher};
use firstflight_session::{Env, Secret};
use zeroize::Zeroizing;

/// How long a ticket is sure to open.
pub(super) const LIFETIME: Duration = Duration::from_secs(6 * 3600);

const NONCE_LEN: usize = 12;
pub(super) const LEN: usize = NONCE_LEN + 32 + aead::TAG_LEN;

/// The ticket keys, newest first, each with the monotonic time at which it was made.
#[derive(Default)]
pub(super) struct TicketKeys(Vec<(Duration, aead::Key)>);

impl TicketKeys {
    pub(super) fn seal(&mut self, secret: &Secret, env: &Env) -> Vec<u8> {
        let now = self.expire(env);
        if self
            .0
            .first()
            .is_none_or(|(made, _)| now >= *made + LIFETIME)
        {
            let key = aead::Key::new(Cipher::ChaCha20Poly1305, &Secret::random(&*env.random));
            self.0.insert(0, (now, key));
        }
        let nonce = env.random_bytes();
        let mut text = *secret.expose();
        let tag = self.0[0].1.seal(counter(&nonce), &[], &mut text);
        [&nonce[..], &text, &tag].concat()
    }

    pub(super) fn open(&mut self, ticket: &[u8], env: &Env) -> Option<Secret> {
        self.expire(env);
        let (nonce, sealed) = ticket.split_first_chunk()?;
        let sealed: [u8; LEN - NONCE_LEN] = sealed.try_into().ok()?;
        self.0.iter().find_map(|(_, key)| {
            let mut text = Zeroizing::new(sealed);
            let secret = key.open(counter(nonce), &[], &mut *text).ok()?;
            Some(Secret::filled_by(|bytes| bytes.copy_from_slice(secret)))
        })
    }

    fn expire(&mut self, env: &Env) -> Duration {
        let now = env.clock.monotonic();
        self.0.retain(|(made, _)| now < *made + 2 * LIFETIME);
        now
    }
}

fn counter(nonce: &[u8; NONCE_LEN]) -> u128 {
    nonce
        .iter()
        .fold(0, |counter, &byte| counter << 8 | u128::from(byte))
}
