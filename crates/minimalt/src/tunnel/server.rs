//! A server's end of a tunnel: it admits connections, hands out shares for rekeys, and follows the
//! client from one address to the next.

use std::time::{Duration, Instant};

use firstflight_record::{Id, Record};
use firstflight_session::{
    Secret, Side,
    delivery::{Horizon, Refusal as Declined, Verdict},
};

use super::{
    Channel, Connections, Cx, Route, earliest,
    epoch::Epoch,
    keys::Opened,
    packet::Header,
    path::Path,
    rpc::{Control, authenticator_context},
};
use crate::{
    Cause, Refusal,
    error::Violation,
    exchange::{Authenticator, KeyPair},
    proto::Responder,
    transport::{BASE_MTU, Due, Extras, Shape},
};

const FIRST_REKEY: Duration = Duration::from_secs(1);
/// A share lets the client make the server do an exchange, so shares are at least this far apart.
const SHARE_INTERVAL: Duration = Duration::from_millis(250);
/// The difficulty of a liveness puzzle when there is no load.
const LIVENESS_BITS: u8 = 4;
/// How many costly requests one solved puzzle pays for, under load.
const CREDIT_PER_PUZZLE: u8 = 4;
/// First replies are padded to a multiple of this, so that a rekey's look like a new tunnel's.
const REPLY_STEP: usize = 128;
/// The fixed fields and a challenge.
const MIN_BODY_LEN: usize = 17;
/// No record is queued behind more than this.
const RECORD_BACKLOG: usize = 32 << 10;
/// What may be unacknowledged beyond the tunnel's buffer, besides a few RPCs for each connection.
const ANSWER_SLACK: usize = 48 << 10;

#[derive(Debug)]
pub(crate) struct ServerTunnel {
    pub(crate) channel: Channel,
    pub(crate) connections: Connections,
    path: Path,
    /// What authenticators are bound to. A tunnel to the long-term key has none, and no connections.
    binding: Option<Secret>,
    share: Option<Box<KeyPair>>,
    /// When to send the next share, if there is none.
    share_at: Instant,
    share_sent_at: Option<Instant>,
    /// When to ask for a rekey, unless that has been done.
    rekey_at: Option<Instant>,
    pub(crate) rekeys: u64,
    /// When the puzzle was posed that the client owes a solution to.
    puzzle_at: Option<Instant>,
    credit: u8,
    gave_verdict: bool,
}

impl ServerTunnel {
    pub(crate) fn new(
        cx: &mut Cx<'_>,
        route: Route,
        epoch: Box<Epoch>,
        binding: Option<Secret>,
    ) -> Self {
        let mut channel = Channel::new(cx, Side::Server);
        channel.install(cx, epoch);
        let first_rekey = cx.now + FIRST_REKEY.min(cx.settings().rekey_interval);
        Self {
            channel,
            connections: Connections::default(),
            path: Path::new(route, cx.env()),
            binding,
            share: None,
            share_at: first_rekey,
            share_sent_at: None,
            rekey_at: Some(first_rekey),
            rekeys: 0,
            puzzle_at: None,
            credit: 1,
            gave_verdict: false,
        }
    }

    pub(crate) fn route(&self) -> Route {
        self.path.route()
    }

    /// Takes a packet. Returns `false` for a rekey that fails, which must look like a failed new tunnel.
    pub(crate) fn receive(
        &mut self,
        cx: &mut Cx<'_>,
        responder: &mut Responder,
        from: Route,
        header: &Header,
        packet: &mut [u8],
    ) -> bool {
        let len = packet.len();
        let known = self
            .channel
            .keys
            .as_ref()
            .is_some_and(|keys| keys.uses(header.tid));
        let opened = match known {
            true => self.channel.open(cx, header, packet),
            false => self.channel.change_keys(cx, |keys, cx| {
                keys.as_mut()?
                    .follow(header, packet, self.share.as_deref(), cx.env())
            }),
        };
        let Some(opened) = opened else { return known };
        if let Err(violation) = self.run(cx, responder, from, len, opened) {
            self.channel.reject(cx, violation);
        }
        true
    }

    fn run(
        &mut self,
        cx: &mut Cx<'_>,
        responder: &mut Responder,
        from: Route,
        len: usize,
        Opened { body, share_spent }: Opened<'_>,
    ) -> Result<(), Violation> {
        if share_spent {
            // A client with the same interval goes first, which saves asking it.
            let interval = cx.settings().rekey_interval;
            self.rekey_at = Some(cx.now + interval + interval / 8);
            self.share = None;
            self.share_at = self.earliest_share(cx);
            self.rekeys += 1;
        }
        let Some(mut delivery) = self.channel.accept(cx, &body)? else {
            return Ok(());
        };
        self.path.on_packet(from, len, delivery.newest, cx.env());
        if body
            .extras
            .response
            .is_some_and(|token| self.path.on_response(&token))
        {
            self.channel.transport.abandon_flight(cx.now);
        }

        let mut ends_in_create = false;
        while let Some(rpc) = self.channel.next_rpc(&mut delivery)? {
            let control = rpc.control()?;
            ends_in_create = matches!(control, Some(Control::Create { .. }));
            match control {
                Some(control) => self.on_control(cx, responder, control)?,
                None => self.connections.on_rpc(cx, rpc)?,
            }
        }
        if ends_in_create {
            self.channel.transport.acknowledge_now();
        }
        if self.channel.is_worn() && !self.channel.is_opening() {
            self.rekey_at = self.rekey_at.map(|_| cx.now);
        }
        Ok(())
    }

    fn earliest_share(&self, cx: &Cx<'_>) -> Instant {
        self.share_sent_at
            .map_or(cx.now, |sent| sent + SHARE_INTERVAL)
    }

    fn on_control(
        &mut self,
        cx: &mut Cx<'_>,
        responder: &mut Responder,
        control: Control<'_>,
    ) -> Result<(), Violation> {
        let settings = cx.settings();
        if self.channel.transport.outgoing.held()
            > settings.tunnel_buffer + ANSWER_SLACK + 128 * settings.max_connections
        {
            return Err(Violation(
                "it asks for answers and does not acknowledge them",
            ));
        }
        match control {
            Control::RequestCert { request, name: "" } => {
                self.answer(request, &Ok(responder.record().clone()))
            }
            Control::Withdraw { tid, offer } if self.binding.is_none() && !self.gave_verdict => {
                self.gave_verdict = true;
                self.channel.send(Control::Verdict(match offer {
                    _ if cx.shared.routes.contains_key(&tid) => Verdict::Accepted,
                    Some([share, client]) => {
                        Verdict::Refused(responder.withdraw(cx.shared, &share, &client))
                    }
                    None => Verdict::Refused(Declined::Declined(Horizon::Within(Duration::ZERO))),
                }));
            }
            _ if self.binding.is_none() => {
                return Err(Violation(
                    "it used the long-term key for more than a record",
                ));
            }
            Control::Create {
                connection,
                user,
                service,
            } => {
                self.connections.claim(connection)?;
                match self.admit(cx, responder, connection, user, service) {
                    Ok(()) => self
                        .channel
                        .transport
                        .push_patiently(&Control::Ack { connection }.to_bytes()),
                    Err(refusal) => self.channel.send(Control::Refuse {
                        connection,
                        refusal,
                    }),
                }
            }
            Control::Close { connection, reason } => {
                self.connections.on_close(cx, connection, reason)
            }
            Control::WindowSize { connection, limit } => {
                self.connections.on_window(cx, connection, limit)
            }
            Control::RekeyNow => self.share_at = self.earliest_share(cx),
            Control::PuzzSoln(solution) => {
                let posed = self
                    .puzzle_at
                    .take()
                    .ok_or(Violation("it solved a puzzle that was not posed"))?;
                if !responder
                    .puzzler
                    .verify(cx.now, &solution, cx.now - posed, &cx.id.to_bytes())
                {
                    return Err(Violation("its solution to a puzzle is wrong"));
                }
                self.credit = CREDIT_PER_PUZZLE;
            }
            Control::RequestCert { request, name } => {
                if let Some(answer) = responder.look_up(cx, request, name) {
                    self.answer(request, &answer);
                }
            }
            Control::GiveCert {
                request,
                name,
                record,
            } => {
                let paid = if responder.is_registered(name, record) {
                    Ok(())
                } else {
                    self.charge(cx, responder)
                };
                self.channel.send(
                    match paid.and_then(|()| responder.register(cx, name, record)) {
                        Ok(()) => Control::Ok { request },
                        Err(refusal) => Control::Deny { request, refusal },
                    },
                );
            }
            _ => return Err(Violation("it sent a control RPC out of place")),
        }
        Ok(())
    }

    /// Answers a `requestCert`.
    pub(crate) fn answer(&mut self, request: u32, answer: &Result<Record, Refusal>) {
        self.channel.send(match answer {
            Ok(_) if self.channel.transport.outgoing.held() > RECORD_BACKLOG => Control::Deny {
                request,
                refusal: Refusal::Busy,
            },
            Ok(record) => Control::GiveCert {
                request,
                name: "",
                record: record.as_bytes(),
            },
            &Err(refusal) => Control::Deny { request, refusal },
        });
    }

    fn admit(
        &mut self,
        cx: &mut Cx<'_>,
        responder: &mut Responder,
        connection: u32,
        authenticator: Option<Authenticator>,
        service: &str,
    ) -> Result<(), Refusal> {
        if self.connections.len() >= cx.settings().max_connections {
            return Err(Refusal::Busy);
        }
        let context = || authenticator_context(connection, service);
        let user = authenticator
            .map(|claim| self.authenticate(cx, responder, &claim, &context()))
            .transpose()?;
        responder.services.offer(
            cx.shared,
            service,
            user.as_ref(),
            cx.id.connection(connection),
        )?;
        self.connections.admit(connection, user);
        Ok(())
    }

    fn authenticate(
        &mut self,
        cx: &Cx<'_>,
        responder: &mut Responder,
        authenticator: &Authenticator,
        context: &[u8],
    ) -> Result<Id, Refusal> {
        if !responder.host.remembers(authenticator) {
            self.charge(cx, responder)?;
        }
        let binding = self.binding.as_ref().ok_or(Refusal::User)?;
        responder
            .host
            .verify(authenticator, binding, context)
            .ok_or(Refusal::User)
    }

    /// Accounts for a public-key operation. Under load, the client must have paid for it.
    fn charge(&mut self, cx: &Cx<'_>, responder: &mut Responder) -> Result<(), Refusal> {
        if let Some(bits) = responder.load.on_demand(cx.now, false) {
            let credit = self.credit.checked_sub(1);
            self.credit = credit.unwrap_or(0);
            if self.credit == 0 {
                self.pose(cx, responder, bits);
            }
            credit.ok_or(Refusal::Busy)?;
        }
        responder.load.on_work();
        Ok(())
    }

    fn pose(&mut self, cx: &Cx<'_>, responder: &Responder, bits: u8) {
        if self.puzzle_at.is_none() {
            self.puzzle_at = Some(cx.now);
            self.channel.send(Control::Puzz(responder.puzzler.pose(
                cx.now,
                bits,
                &cx.id.to_bytes(),
            )));
        }
    }

    /// Appends the packet that is due, if it fits in `cap` bytes, and returns its length.
    pub(crate) fn write(
        &mut self,
        cx: &mut Cx<'_>,
        cap: usize,
        out: &mut Vec<u8>,
    ) -> Option<usize> {
        let (overhead, opening) = (self.channel.overhead()?, self.channel.is_opening());
        let limit = cap.min(self.path.budget());
        if limit < overhead + MIN_BODY_LEN {
            return None;
        }
        let due = self
            .channel
            .transport
            .due(cx.now, !opening && limit == usize::MAX);
        let due = due.or(self.path.is_challenge_due().then_some(Due::Bare))?;
        let extras = Extras {
            challenge: self.path.challenge(),
            ..Extras::default()
        };
        let (min, max) = match due {
            Due::Data(max) if !opening && extras.challenge.is_none() => (0, max.min(limit)),
            Due::Data(_) | Due::Bare => (0, BASE_MTU.min(limit)),
            Due::MtuProbe(len) => (len, len),
        };
        let step = if opening { REPLY_STEP } else { 1 };
        let len = self.channel.write(
            cx,
            due,
            Shape {
                overhead,
                max,
                step,
                min,
            },
            extras,
            out,
        )?;
        self.path.on_sent(len);
        Some(len)
    }

    /// Ends the tunnel if it is over. It is called when there is nothing left to send.
    pub(crate) fn conclude(&mut self, cx: &mut Cx<'_>) {
        self.channel.conclude(cx);
        if self.channel.has_ended() {
            (self.share, self.binding) = (None, None);
        }
    }

    /// Whether the tunnel is for connections, and its client has proved an address.
    fn is_established(&self) -> bool {
        self.binding.is_some() && self.path.was_proven() && self.channel.cause().is_none()
    }

    fn give_up_at(&self, cx: &Cx<'_>) -> Option<Instant> {
        let settings = cx.settings();
        match (
            self.binding.is_some() && self.path.was_proven(),
            self.puzzle_at,
        ) {
            (false, _) => Some(self.channel.heard_at + settings.connect_timeout),
            (true, Some(posed)) => Some(posed + settings.timeout),
            (true, None) => {
                Some(self.channel.heard_at + settings.liveness_interval + 2 * settings.timeout)
            }
        }
    }

    fn pose_at(&self, cx: &Cx<'_>) -> Option<Instant> {
        let due = self.is_established() && self.puzzle_at.is_none();
        due.then(|| self.channel.heard_at + cx.settings().liveness_interval)
    }

    /// When to send a share, or with one sent, to ask for the rekey.
    fn rekey_step_at(&self) -> Option<Instant> {
        let at = if self.share.is_none() {
            Some(self.share_at)
        } else {
            self.rekey_at
        };
        at.filter(|_| self.is_established() && !self.channel.is_opening())
    }

    pub(crate) fn deadline(&self, cx: &Cx<'_>) -> Option<Instant> {
        earliest([
            self.channel.deadline(cx),
            self.give_up_at(cx),
            self.pose_at(cx),
            self.rekey_step_at(),
        ])
    }

    pub(crate) fn on_timeout(&mut self, cx: &mut Cx<'_>, responder: &mut Responder) {
        if cx.is_past(self.give_up_at(cx)) {
            return self.channel.end(cx, Cause::TimedOut);
        }
        if cx.is_past(self.channel.tidy_at()) {
            self.connections.shrink();
        }
        self.channel.on_timeout(cx);
        if cx.is_past(self.pose_at(cx)) {
            let bits = responder.load.difficulty(cx.now).unwrap_or(LIVENESS_BITS);
            self.pose(cx, responder, bits);
        }
        while cx.is_past(self.rekey_step_at()) {
            if self.share.is_some() {
                self.rekey_at = None;
                self.channel.send(Control::RekeyNow);
            } else {
                let pair = KeyPair::generate(&*cx.env().random);
                self.channel.send(Control::Share(pair.share()));
                (self.share, self.share_sent_at) = (Some(Box::new(pair)), Some(cx.now));
            }
        }
    }
}
