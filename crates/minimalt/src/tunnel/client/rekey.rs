//! When a client rekeys: on its timer, on either side's request, as its key wears out, and when it moves.
//!
//! Only a move goes ahead without the server's fresh share.

use std::time::{Duration, Instant};

use firstflight_session::x25519::PublicKey;

use super::ClientTunnel;
use crate::{
    Cause,
    error::Violation,
    tunnel::{Control, Cx, keys::RekeyError},
};

/// A server asks for the first rekey sooner. This is for one that does not.
const FIRST_REKEY: Duration = Duration::from_secs(3);

#[derive(Debug, Default)]
pub(super) struct Rekeying {
    /// The server's fresh share. It is kept until an epoch that mixes it in has been answered.
    share: Option<PublicKey>,
    wanted: bool,
    at: Option<Instant>,
    /// How many rekeys with a share have been started, and completed.
    started: u64,
    completed: u64,
}

impl Rekeying {
    fn is_idle(&self) -> bool {
        self.started == self.completed
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.at
    }

    pub(super) fn on_established(&mut self, cx: &Cx<'_>) {
        self.at = Some(cx.now + FIRST_REKEY.min(cx.settings().rekey_interval));
    }

    pub(super) fn on_share(&mut self, share: PublicKey) -> Result<(), Violation> {
        match self.share.replace(share) {
            Some(_) => Err(Violation("it sent a share before the last was used")),
            None => Ok(()),
        }
    }

    /// A rekey that is under way answers the server's request.
    pub(super) fn on_request(&mut self) {
        self.wanted |= self.is_idle();
    }

    pub(super) fn on_completed(&mut self, cx: &mut Cx<'_>) {
        self.share = None;
        self.completed = self.started;
        self.at = Some(cx.now + cx.settings().rekey_interval);
        cx.tunnel_changed();
    }
}

impl ClientTunnel {
    pub(crate) fn rekeys(&self) -> u64 {
        self.rekeying.completed
    }

    pub(super) fn on_rekey_timeout(&mut self, cx: &mut Cx<'_>) {
        if self.rekeying.at.take_if(|at| *at <= cx.now).is_some() && self.rekeying.is_idle() {
            self.want_rekey(cx);
        }
    }

    /// Asks for a rekey that mixes in a fresh share, and returns what [`Self::rekeys`] will then be.
    pub(crate) fn want_rekey(&mut self, cx: &mut Cx<'_>) -> u64 {
        let (target, rekeying) = (self.rekeying.started + 1, &mut self.rekeying);
        if !rekeying.wanted && rekeying.share.is_none() {
            self.caller.channel.send(Control::RekeyNow);
        }
        rekeying.wanted = true;
        rekeying.at = None;
        self.rekey_if_wanted(cx);
        target
    }

    pub(super) fn rekey_if_wanted(&mut self, cx: &mut Cx<'_>) {
        let ready = self.rekeying.share.is_some() && !self.channel().is_opening();
        if (self.rekeying.wanted || self.channel().is_worn())
            && ready
            && self.channel().cause().is_none()
        {
            self.rekey(cx);
        }
    }

    fn rekey(&mut self, cx: &mut Cx<'_>) {
        let (channel, rekeying) = (&mut self.caller.channel, &mut self.rekeying);
        match channel.change_keys(cx, |keys, cx| {
            Some(keys.as_mut()?.rekey(rekeying.share.as_ref(), cx.env()))
        }) {
            None => {}
            Some(Err(RekeyError::OutOfIds)) => channel.end(cx, Cause::MovedTooOften),
            Some(Err(RekeyError::WeakShare)) => {
                channel.end(cx, Cause::Violation("it sent a share of low order"))
            }
            Some(Ok(())) => {
                if rekeying.share.is_some() && rekeying.is_idle() {
                    rekeying.started += 1;
                    rekeying.wanted = false;
                }
                self.caller.start_round(1);
            }
        }
    }

    /// The next packet leaves from another address, so it must share nothing with the last.
    pub(crate) fn on_moved(&mut self, cx: &mut Cx<'_>) {
        self.restart_scouts(cx);
        if self
            .channel()
            .keys
            .as_ref()
            .is_some_and(|keys| !keys.newest.is_opening() || keys.newest.sealed() > 0)
        {
            self.rekey(cx);
            self.caller.channel.transport.abandon_flight(cx.now);
        }
    }
}
