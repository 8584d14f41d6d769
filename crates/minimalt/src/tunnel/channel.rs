//! Keys over a transport: turns datagrams into RPCs and back, and knows when a tunnel is over.
//!
//! A packet that does not open changes nothing. An ended channel holds no key and has no route.

use std::time::{Duration, Instant};

use firstflight_session::Side;

use super::{
    CloseReason, Control, Cx, earliest,
    epoch::Epoch,
    keys::{Keys, Opened, Tids},
    packet::Header,
    rpc::{CONTROL, Decoder, HEADER_LEN, Rpc},
};
use crate::{
    Cause,
    error::Violation,
    transport::{Body, Due, Extras, Shape, Transport},
};

/// A tunnel that has heard nothing for this long gives back its buffers and its key schedules.
const TIDY_AFTER: Duration = Duration::from_secs(1);
/// How long a close is repeated once nothing else is left to deliver, in addition to a few round trips.
const LINGER: Duration = Duration::from_secs(1);
const CLOSE_LEN: usize = HEADER_LEN + 6;
/// The most memory that all the tunnels of an endpoint spend on bytes out of order.
const MAX_REORDERED: usize = 256 << 20;
/// AES-GCM's limit for one key (RFC 9001, section 6.6). A rekey is asked for at half of it.
const MAX_SEALED: u64 = 1 << 23;

#[derive(Debug)]
enum Ending {
    /// Our close is queued. The peer gets until this time to take it, which is soon after a violation.
    Closing(Cause, Option<Instant>),
    /// The peer's close has yet to be acknowledged.
    Draining(Cause),
    Ended(Cause),
}

#[derive(Debug)]
pub(crate) struct Channel {
    side: Side,
    pub(crate) transport: Transport,
    pub(crate) keys: Option<Keys>,
    decoder: Decoder,
    pub(super) heard_at: Instant,
    tidy: bool,
    ending: Option<Box<Ending>>,
}

/// The stream bytes that one packet has made available.
#[derive(Debug)]
pub(super) struct Delivery<'a> {
    /// Whether no later packet has arrived.
    pub(super) newest: bool,
    direct: &'a [u8],
    reordered: Vec<u8>,
    taken: usize,
}

impl Channel {
    pub(super) fn new(cx: &Cx<'_>, side: Side, random: [u8; 4]) -> Self {
        Self {
            side,
            transport: Transport::new(cx.now, random),
            keys: None,
            decoder: Decoder::default(),
            heard_at: cx.now,
            tidy: false,
            ending: None,
        }
    }

    fn tids(&self) -> Tids {
        self.keys
            .as_ref()
            .map_or([None; 10], |keys| keys.tids(self.side.is_server()))
    }

    /// Every change of keys goes through here, so that the routing table follows.
    pub(super) fn change_keys<T>(
        &mut self,
        cx: &mut Cx<'_>,
        change: impl FnOnce(&mut Option<Keys>, &Cx<'_>) -> T,
    ) -> T {
        let before = self.tids();
        let result = change(&mut self.keys, cx);
        cx.reroute(&before, &self.tids());
        result
    }

    pub(super) fn install(&mut self, cx: &mut Cx<'_>, epoch: Box<Epoch>) {
        self.change_keys(cx, |keys, _| *keys = Some(Keys::new(epoch)));
    }

    /// Whether the newest epoch has yet to be heard of from both sides.
    pub(super) fn is_opening(&self) -> bool {
        self.keys
            .as_ref()
            .is_none_or(|keys| keys.newest.is_opening())
    }

    /// Whether the key has sealed so much that it must be replaced.
    pub(super) fn is_worn(&self) -> bool {
        self.keys
            .as_ref()
            .is_some_and(|keys| keys.newest.sealed() >= MAX_SEALED / 2)
    }

    pub(super) fn open<'a>(
        &mut self,
        cx: &mut Cx<'_>,
        header: &Header,
        packet: &'a mut [u8],
    ) -> Option<Opened<'a>> {
        match self.is_opening() {
            true => self.change_keys(cx, |keys, _| keys.as_mut()?.open(header, packet)),
            false => self.keys.as_mut()?.open(header, packet),
        }
    }

    /// Takes an authentic packet, unless it is a duplicate or there is no room for it.
    pub(super) fn accept<'a>(
        &mut self,
        cx: &Cx<'_>,
        body: &Body<'a>,
    ) -> Result<Option<Delivery<'a>>, Violation> {
        let room = (cx
            .settings()
            .tunnel_buffer
            .saturating_sub(self.transport.reordered()))
        .min(MAX_REORDERED.saturating_sub(cx.shared.reordered));
        Ok(self.transport.receive(cx.now, body, room)?.map(|arrival| {
            self.heard_at = cx.now;
            self.tidy = false;
            Delivery {
                newest: arrival.newest,
                direct: arrival.bytes,
                reordered: Vec::new(),
                taken: 0,
            }
        }))
    }

    /// The next RPC for the tunnel to run. Once the tunnel is ending there are none.
    pub(super) fn next_rpc<'a>(
        &mut self,
        delivery: &mut Delivery<'a>,
    ) -> Result<Option<Rpc<'a>>, Violation> {
        while !self.has_ended()
            && let Some(rpc) = self.decode(delivery)?
        {
            match rpc.control()? {
                Some(Control::Close {
                    connection: CONTROL,
                    reason,
                }) => {
                    let cause = match reason {
                        CloseReason::Done => Cause::TunnelClosed,
                        _ => Cause::Accused,
                    };
                    self.transport.acknowledge_now();
                    self.ending = Some(Box::new(Ending::Draining(
                        self.cause().cloned().unwrap_or(cause),
                    )));
                }
                _ if self.ending.is_some() => {}
                _ => return Ok(Some(rpc)),
            }
        }
        Ok(None)
    }

    fn decode<'a>(&mut self, delivery: &mut Delivery<'a>) -> Result<Option<Rpc<'a>>, Violation> {
        if !delivery.direct.is_empty()
            && let Some(rpc) = self.decoder.next(&mut delivery.direct)?
        {
            return Ok(Some(rpc));
        }
        loop {
            let mut rest = &delivery.reordered[delivery.taken..];
            if !rest.is_empty() {
                let rpc = self.decoder.next(&mut rest)?.map(Rpc::into_owned);
                delivery.taken = delivery.reordered.len() - rest.len();
                if rpc.is_some() {
                    return Ok(rpc);
                }
            }
            let Some(next) = self.transport.pop_reordered() else {
                return Ok(None);
            };
            (delivery.reordered, delivery.taken) = (next, 0);
        }
    }

    pub(crate) fn send(&mut self, control: Control<'_>) {
        if self.ending.is_none() {
            self.transport.outgoing.push(&control.to_bytes());
        }
    }

    /// The bytes of the next packet that are not body.
    pub(super) fn overhead(&self) -> Option<usize> {
        Some(self.keys.as_ref()?.newest.header().0.overhead())
    }

    /// Appends one packet, and returns its length. `shape.overhead` is [`Self::overhead`].
    pub(super) fn write(
        &mut self,
        cx: &Cx<'_>,
        due: Due,
        shape: Shape,
        extras: Extras,
        out: &mut Vec<u8>,
    ) -> Option<usize> {
        let epoch = &mut self.keys.as_mut()?.newest;
        if epoch.sealed() >= MAX_SEALED {
            self.ending = Some(Box::new(Ending::Draining(Cause::Violation(
                "it would not rekey",
            ))));
            return None;
        }
        let (header, next_tid) = epoch.header();
        let start = out.len();
        header.encode(out);
        self.transport.write(
            cx.now,
            cx.env(),
            due,
            shape,
            &Extras { next_tid, ..extras },
            out,
        );
        epoch.seal(&header, start, out);
        Some(out.len() - start)
    }

    /// Closes the tunnel after all that is queued.
    pub(crate) fn close(&mut self) {
        self.close_for(CloseReason::Done, Cause::Shutdown, None);
    }

    pub(super) fn reject(&mut self, cx: &Cx<'_>, violation: Violation) {
        tracing::debug!(tunnel = ?cx.id, "closing the tunnel: {}", violation.0);
        let (cause, until) = (Cause::Violation(violation.0), Some(cx.now + LINGER));
        self.close_for(CloseReason::Failed(""), cause, until);
    }

    fn close_for(&mut self, reason: CloseReason<'_>, cause: Cause, until: Option<Instant>) {
        self.send(Control::Close {
            connection: CONTROL,
            reason,
        });
        self.ending
            .get_or_insert_with(|| Box::new(Ending::Closing(cause, until)));
    }

    /// Ends the tunnel now, and tells the peer nothing.
    pub(crate) fn end(&mut self, cx: &mut Cx<'_>, cause: Cause) {
        if !self.has_ended() {
            self.change_keys(cx, |keys, _| *keys = None);
            self.transport.discard_reordered();
            self.decoder = Decoder::default();
            self.ending = Some(Box::new(Ending::Ended(cause)));
        }
    }

    /// Ends a tunnel whose close is complete, and starts the clock on what the peer owes. It is called
    /// when there is nothing left to send.
    pub(super) fn conclude(&mut self, cx: &mut Cx<'_>) {
        self.transport.watch_gap(cx.now);
        let cause = match self.ending.as_deref_mut() {
            Some(Ending::Closing(_, until)) if self.transport.outgoing.held() > 0 => {
                until.get_or_insert(cx.now + cx.settings().timeout);
                return;
            }
            Some(Ending::Closing(cause, _) | Ending::Draining(cause)) => cause.clone(),
            Some(Ending::Ended(_)) | None => return,
        };
        self.end(cx, cause);
    }

    /// Why the tunnel is ending, or has ended.
    pub(crate) fn cause(&self) -> Option<&Cause> {
        let (Ending::Closing(cause, _) | Ending::Draining(cause) | Ending::Ended(cause)) =
            self.ending.as_deref()?;
        Some(cause)
    }

    pub(crate) fn has_ended(&self) -> bool {
        matches!(self.ending.as_deref(), Some(Ending::Ended(_)))
    }

    /// Whether nothing is left to deliver but our close.
    pub(super) fn is_lingering(&self) -> bool {
        self.ending.is_some() && self.transport.outgoing.held() <= CLOSE_LEN
    }

    fn give_up_at(&self, cx: &Cx<'_>) -> Option<Instant> {
        let patience = match self.is_lingering() {
            true => LINGER + 3 * self.transport.rtt(),
            false => cx.settings().timeout,
        };
        let limit = match self.ending.as_deref() {
            Some(Ending::Closing(_, until)) => *until,
            _ => None,
        };
        earliest([
            limit,
            self.transport.waiting_since().map(|since| since + patience),
            self.transport
                .gap_since()
                .map(|since| since + cx.settings().timeout),
        ])
    }

    pub(super) fn tidy_at(&self) -> Option<Instant> {
        (!self.tidy).then(|| self.heard_at + TIDY_AFTER)
    }

    pub(super) fn deadline(&self, cx: &Cx<'_>) -> Option<Instant> {
        self.keys.as_ref()?;
        earliest([
            self.transport.deadline(),
            self.give_up_at(cx),
            self.tidy_at(),
        ])
    }

    pub(super) fn on_timeout(&mut self, cx: &mut Cx<'_>) {
        if cx.is_past(self.give_up_at(cx)) {
            return self.end(cx, self.cause().cloned().unwrap_or(Cause::TimedOut));
        }
        self.transport.on_timeout(cx.now);
        if cx.is_past(self.tidy_at()) {
            self.tidy = true;
            self.transport.shrink();
            self.keys.iter_mut().for_each(|keys| keys.newest.shrink());
        }
    }
}
