//! One side of the ratchet: it seals and opens 1-RTT packets, and steps as they pass.
//!
//! A packet is `header ‖ AEAD(frames ‖ share) ‖ tag ‖ control`. A side moves to the next epoch only
//! when it knows that the peer has that epoch's keys, so the two are never more than one apart, and
//! no loss, reordering or replay can split them. A packet that does not open changes nothing.

use std::{mem, sync::Arc, time::Duration};

use quinn_proto::Side;

use super::{
    RatchetPolicy,
    epoch::{Epoch, Key, Mask},
};
use crate::{
    Env, Secrets,
    aead::{Cipher, Forged, TAG_LEN},
    x25519::{LowOrder, PublicKey, SecretKey},
};

const SHARE_LEN: usize = 32;
/// The bytes that follow a packet's frames. It never varies: quinn sizes datagrams ahead of time.
pub(super) const OVERHEAD: usize = SHARE_LEN + TAG_LEN + 1;
/// How long the last epoch's receive key is kept for late packets, once the peer has left it.
pub(super) const GRACE: Duration = Duration::from_secs(1);
/// Packets kept in hand below the cipher's limit, for closing the connection.
pub(super) const CLOSING_MARGIN: u64 = 1 << 16;

/// A packet this long is not a bare ACK, so the peer will answer it.
const FULL_PACKET: usize = 1000;

const EPOCH_BITS: u8 = 0b0011;
const HAS_SHARE: u8 = 0b0100;
const HAS_YOURS: u8 = 0b1000;

#[cfg_attr(test, derive(Clone))]
pub(super) struct State {
    side: Side,
    pub(super) cipher: Cipher,
    policy: RatchetPolicy,
    env: Env,
    mask: Arc<Mask>,
    pub(super) epoch: u64,
    pub(super) current: Epoch,
    pub(super) previous: Option<Previous>,
    pub(super) exchange: Exchange,
    /// When this epoch is old enough for a step.
    due: Duration,
    /// Packets sealed in this epoch.
    pub(super) sent: u64,
    /// The epoch that the application has asked for.
    wanted: u64,
    /// The last packet was a full one of ours, so the next follows at once or after its ACK.
    in_burst: bool,
}

#[cfg_attr(test, derive(Clone))]
pub(super) struct Previous {
    pub(super) key: Key,
    /// Set once the peer is seen in the current epoch.
    pub(super) erase_at: Option<Duration>,
}

/// How far the exchange for the next epoch has come.
#[cfg_attr(test, derive(Clone))]
pub(super) enum Exchange {
    Idle,
    /// Our share rides on every packet.
    Offered(SecretKey, PublicKey),
    /// We have the peer's share as well. Ours rides on until the peer shows that it has arrived.
    Agreed(Epoch, PublicKey),
}

impl State {
    pub(super) fn new(side: Side, secrets: &Secrets, mut policy: RatchetPolicy, env: Env) -> Self {
        policy.packets = policy
            .packets
            .min(secrets.cipher.confidentiality_limit() / 2);
        let current = Epoch::first(side, secrets);
        Self {
            side,
            cipher: secrets.cipher,
            mask: Arc::new(Mask::new(&current)),
            epoch: 0,
            current,
            previous: None,
            exchange: Exchange::Idle,
            due: env.clock.monotonic().saturating_add(policy.interval),
            sent: 0,
            wanted: 0,
            in_burst: false,
            policy,
            env,
        }
    }

    /// Asks for a step, and returns the first epoch whose keys owe a secret to the time after now.
    pub(super) fn request_step(&mut self) -> u64 {
        let under_way = !matches!(self.exchange, Exchange::Idle);
        self.wanted = self.epoch + 1 + u64::from(under_way);
        self.wanted
    }

    /// Whether the peer has put off a step for so long that the connection must close.
    pub(super) fn is_exhausted(&self) -> bool {
        self.sent >= self.cipher.confidentiality_limit() - CLOSING_MARGIN
    }

    /// Encrypts `body`, which is the frames and then [`OVERHEAD`] bytes of room.
    pub(super) fn seal(&mut self, number: u64, header: &[u8], body: &mut [u8]) {
        if self.sent >= self.cipher.confidentiality_limit() {
            // quinn will send these bytes whatever happens, so they must not be the plaintext.
            return body.fill(0);
        }
        self.check_triggers();
        self.sent += 1;
        self.in_burst = body.len() >= FULL_PACKET;
        let (flags, share) = match &self.exchange {
            Exchange::Idle => (0, &[0; SHARE_LEN]),
            Exchange::Offered(_, share) => (HAS_SHARE, share.as_bytes()),
            Exchange::Agreed(_, share) => (HAS_SHARE | HAS_YOURS, share.as_bytes()),
        };
        let control = self.epoch as u8 & EPOCH_BITS | flags;
        let (text, trailer) = body.split_at_mut(body.len() - TAG_LEN - 1);
        *text
            .last_chunk_mut()
            .expect("quinn leaves room for the overhead") = *share;
        let tag = self.current.send.seal(nonce(control, number), header, text);
        trailer[..TAG_LEN].copy_from_slice(&tag);
        trailer[TAG_LEN] = control ^ self.mask.after(&tag);
    }

    /// Decrypts `body`, and returns the length of the frames that it starts with.
    pub(super) fn open(
        &mut self,
        number: u64,
        header: &[u8],
        body: &mut [u8],
    ) -> Result<usize, Forged> {
        let frames_len = body.len().checked_sub(OVERHEAD).ok_or(Forged)?;
        let (masked, sealed) = body.split_last_mut().ok_or(Forged)?;
        let control = *masked ^ self.mask.after(sealed.last_chunk().ok_or(Forged)?);
        let nonce = nonce(control, number);
        let ahead = control.wrapping_sub(self.epoch as u8) & EPOCH_BITS;
        self.erase_if_due();

        let text = match (ahead, &self.exchange, &self.previous) {
            (0, ..) => self.current.receive.open(nonce, header, sealed)?,
            (1, Exchange::Agreed(next, _), _) => {
                let text = next.receive.open(nonce, header, sealed)?;
                self.advance();
                text
            }
            // Its share and flags belong to an exchange that is over.
            (3, _, Some(previous)) => {
                return previous.key.open(nonce, header, sealed).map(|_| frames_len);
            }
            _ => return Err(Forged),
        };
        self.in_burst = false;
        if let Some(Previous {
            erase_at: erase_at @ None,
            ..
        }) = &mut self.previous
        {
            *erase_at = Some(self.env.clock.monotonic().saturating_add(GRACE));
        }
        if control & HAS_SHARE != 0 {
            let share = PublicKey(*text.last_chunk().ok_or(Forged)?);
            self.take_share(&share, control & HAS_YOURS != 0)
                .map_err(|LowOrder| Forged)?;
        }
        Ok(frames_len)
    }

    /// Agrees on the next epoch with the first share that the peer sends in this one.
    fn take_share(&mut self, theirs: &PublicKey, has_ours: bool) -> Result<(), LowOrder> {
        match &self.exchange {
            Exchange::Idle => {
                let secret = SecretKey::generate(&*self.env.random);
                let next = self.current.next(self.side, &secret.agree(theirs)?);
                self.exchange = Exchange::Agreed(next, secret.public_key());
                // Whatever it says, the peer cannot have a share that was drawn just now.
                return Ok(());
            }
            Exchange::Offered(secret, ours) => {
                let next = self.current.next(self.side, &secret.agree(theirs)?);
                self.exchange = Exchange::Agreed(next, *ours);
            }
            Exchange::Agreed(..) => {}
        }
        if has_ours {
            self.advance();
        }
        Ok(())
    }

    fn advance(&mut self) {
        if let Exchange::Agreed(next, _) = mem::replace(&mut self.exchange, Exchange::Idle) {
            let key = mem::replace(&mut self.current, next).receive;
            self.previous = Some(Previous {
                key,
                erase_at: None,
            });
            self.epoch += 1;
            metrics::counter!("firstflight_ratchet_steps_total").increment(1);
            self.sent = 0;
            self.due = self
                .env
                .clock
                .monotonic()
                .saturating_add(self.policy.interval);
        }
    }

    /// Only a packet can carry a share, so it is enough to look when one is sent. The clock is
    /// read once in a burst: reading it for every packet would slow bulk transfer.
    fn check_triggers(&mut self) {
        self.erase_if_due();
        if matches!(self.exchange, Exchange::Idle)
            && (self.wanted > self.epoch
                || self.sent >= self.policy.packets
                || (!self.in_burst && self.env.clock.monotonic() >= self.due))
        {
            let secret = SecretKey::generate(&*self.env.random);
            let share = secret.public_key();
            self.exchange = Exchange::Offered(secret, share);
        }
    }

    fn erase_if_due(&mut self) {
        let is_due = |at| at <= self.env.clock.monotonic();
        self.previous
            .take_if(|previous| previous.erase_at.is_some_and(is_due));
    }
}

/// Authenticates the control byte through nonce bits that no packet number reaches.
pub(super) fn nonce(control: u8, number: u64) -> u128 {
    u128::from(control) << 64 | u128::from(number)
}
