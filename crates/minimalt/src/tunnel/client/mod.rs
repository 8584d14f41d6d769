//! A client's end of a tunnel: it creates connections, and runs what the server sends.
//!
//! No notice ends an open tunnel. One only sends out a scout, whose answer is authentic.

mod rekey;

use std::{collections::BTreeMap, net::SocketAddr, time::Instant};

use firstflight_record::{Identity, Record};
use firstflight_session::Secret;

use self::rekey::Rekeying;
use super::{
    Channel, Connections, Cx,
    caller::Caller,
    control::{AUTHENTICATOR_OFFSET, Control, MAX_NAME_LEN, authenticator_context},
    dial::{Dial, Unbound},
    earliest,
    packet::{Header, Notice, Tid},
    puzzle::Solution,
    scout::Scout,
};
use crate::{
    Cause, Error, Refusal,
    error::Violation,
    exchange::{Authenticator, ServerId},
};

/// A directory's answer: a record's bytes for a lookup, and none for a registration.
pub(crate) type Answer = Result<Vec<u8>, Refusal>;

#[derive(Debug)]
pub(crate) struct ClientTunnel {
    pub(super) caller: Caller,
    pub(crate) connections: Connections,
    pub(super) server: ServerId,
    /// The newest record that the server is known to have.
    pub(crate) record: Option<Record>,
    pub(super) binding: Option<Secret>,
    pub(super) dial: Option<Box<Dial>>,
    pub(super) scouts: Vec<Scout>,
    rekeying: Rekeying,
    /// The requests to a directory that someone waits for.
    pub(crate) answers: BTreeMap<u32, Option<Answer>>,
    last_request: u32,
    /// Whether the last packet from the server had data in it.
    heard_data: bool,
    pinged_at: Instant,
}

impl ClientTunnel {
    pub(super) fn new(cx: &Cx<'_>, server: ServerId, address: SocketAddr, dial: Dial) -> Self {
        Self {
            caller: Caller::new(cx, address),
            connections: Connections::default(),
            server,
            record: None,
            binding: None,
            dial: Some(Box::new(dial)),
            scouts: Vec::new(),
            rekeying: Rekeying::default(),
            answers: BTreeMap::new(),
            last_request: 0,
            heard_data: false,
            pinged_at: cx.now,
        }
    }

    pub(crate) fn channel(&self) -> &Channel {
        &self.caller.channel
    }

    pub(crate) fn parts(&mut self) -> (&mut Channel, &mut Connections) {
        (&mut self.caller.channel, &mut self.connections)
    }

    pub(crate) fn remote(&self) -> SocketAddr {
        self.caller.remote
    }

    pub(crate) fn open(
        &mut self,
        cx: &mut Cx<'_>,
        service: &str,
        user: Option<&Identity>,
    ) -> Result<u32, Error> {
        let refused = |refusal| Error::NotDelivered(Cause::Refused(refusal));
        self.check_open()?;
        if service.len() > MAX_NAME_LEN {
            return Err(refused(Refusal::UnknownService));
        }
        let key = user
            .map(|user| cx.shared.user_keys.at_client(user, &self.server))
            .transpose();
        let key = key.map_err(|_| Error::NotDelivered(Cause::WrongServer))?;
        let offset = self.caller.channel.transport.outgoing.end();
        let Some(connection) = self.connections.create(offset) else {
            self.caller.channel.close();
            return Err(Error::NotDelivered(Cause::Shutdown));
        };
        let user = key.map(|key| {
            let context = authenticator_context(connection, service);
            let blank = Authenticator {
                user: [0; 32],
                tag: [0; 32],
            };
            let authenticator = self
                .binding
                .as_ref()
                .map_or(blank, |binding| key.authenticate(binding, &context));
            if let Some(dial) = &mut self.dial {
                let offset = offset + AUTHENTICATOR_OFFSET as u64;
                dial.unbound.push(Unbound {
                    offset,
                    key,
                    context,
                });
            }
            authenticator
        });
        self.caller.channel.send(Control::Create {
            connection,
            user,
            service,
        });
        Ok(connection)
    }

    /// Asks a directory for the record of `name`, or gives it `record`.
    pub(crate) fn request(&mut self, name: &str, record: Option<&Record>) -> Result<u32, Error> {
        self.check_open()?;
        if name.is_empty() || name.len() > MAX_NAME_LEN {
            return Err(Error::NotDelivered(Cause::Refused(Refusal::UnknownName)));
        }
        self.last_request = self.last_request.wrapping_add(1);
        let request = self.last_request;
        self.answers.insert(request, None);
        self.caller
            .channel
            .send(match record.map(Record::as_bytes) {
                Some(record) => Control::GiveCert {
                    request,
                    name,
                    record,
                },
                None => Control::RequestCert { request, name },
            });
        Ok(request)
    }

    pub(crate) fn check_open(&self) -> Result<(), Error> {
        self.channel()
            .cause()
            .map_or(Ok(()), |cause| Err(Error::NotDelivered(cause.clone())))
    }

    pub(crate) fn receive(&mut self, cx: &mut Cx<'_>, header: &Header, packet: &mut [u8]) {
        if let Some(scout) = self
            .scouts
            .iter_mut()
            .find(|scout| scout.caller.owns(header.tid))
        {
            if let Some(report) = scout.receive(cx, header, packet) {
                self.on_report(cx, report);
            }
        } else if let Err(violation) = self.run(cx, header, packet) {
            self.caller.channel.reject(cx, violation);
        }
    }

    fn run(
        &mut self,
        cx: &mut Cx<'_>,
        header: &Header,
        packet: &mut [u8],
    ) -> Result<(), Violation> {
        let was_opening = self.channel().is_opening();
        let Some(opened) = self.caller.channel.open(cx, header, packet) else {
            return Ok(());
        };
        let answered = was_opening && !self.channel().is_opening();
        if answered && self.dial.take().is_some() {
            self.caller.forgive_effort();
            self.rekeying.on_established(cx);
        }
        if opened.share_spent {
            self.rekeying.on_completed(cx);
        }
        let Some(mut delivery) = self.caller.accept(cx, &opened.body, answered)? else {
            return Ok(());
        };
        self.heard_data = opened.body.has_data();
        self.recall_scouts(cx);
        while let Some(rpc) = self.caller.channel.next_rpc(&mut delivery)? {
            match rpc.control()? {
                Some(control) => self.on_control(cx, control)?,
                None => self.connections.on_rpc(cx, rpc)?,
            }
        }
        self.rekey_if_wanted(cx);
        Ok(())
    }

    fn on_control(&mut self, cx: &mut Cx<'_>, control: Control<'_>) -> Result<(), Violation> {
        match control {
            Control::Ack { connection } => self.connections.on_ack(cx, connection),
            Control::Refuse {
                connection,
                refusal,
            } => {
                self.connections
                    .fail(cx, connection, Error::NotDelivered(Cause::Refused(refusal)));
            }
            Control::Close { connection, reason } => {
                self.connections.on_close(cx, connection, reason)
            }
            Control::WindowSize { connection, limit } => {
                self.connections.on_window(cx, connection, limit)
            }
            Control::Share(share) => self.rekeying.on_share(share)?,
            Control::RekeyNow => self.rekeying.on_request(),
            Control::Puzz(puzzle) => {
                self.caller.solve(cx, puzzle, None);
                if let Some(bits) = self.caller.too_hard {
                    self.caller.channel.end(cx, Cause::Puzzle(bits));
                }
            }
            Control::GiveCert {
                request, record, ..
            } => self.on_answer(cx, request, Ok(record.to_vec())),
            Control::Ok { request } => self.on_answer(cx, request, Ok(Vec::new())),
            Control::Deny { request, refusal } => self.on_answer(cx, request, Err(refusal)),
            _ => return Err(Violation("it sent a control RPC out of place")),
        }
        Ok(())
    }

    fn on_answer(&mut self, cx: &mut Cx<'_>, request: u32, answer: Answer) {
        if let Some(slot @ None) = self.answers.get_mut(&request) {
            *slot = Some(answer);
            cx.tunnel_changed();
        }
    }

    pub(crate) fn on_notice(&mut self, cx: &mut Cx<'_>, notice: &Notice) {
        if let Some(scout) = self
            .scouts
            .iter_mut()
            .find(|scout| scout.caller.owns(notice.tid))
        {
            if let Some(report) = scout.on_notice(cx, notice) {
                self.on_report(cx, report);
            }
        } else if self.caller.is_current(notice) {
            match notice.puzzle {
                Some(puzzle) if self.dial.is_some() => {
                    self.caller.solve(cx, puzzle, Some(notice.tid))
                }
                _ if self.channel().is_lingering() => self.caller.channel.end(cx, Cause::Shutdown),
                _ => self.send_scout(cx, self.caller.remote),
            }
        }
    }

    /// `tid` is that of the notice that held the puzzle, and `None` for a `puzz`.
    pub(crate) fn on_solved(
        &mut self,
        cx: &mut Cx<'_>,
        tid: Option<Tid>,
        solution: Option<Solution>,
    ) {
        match (tid, solution) {
            (Some(tid), _) => {
                let scout = self.scouts.iter_mut().find(|scout| scout.caller.owns(tid));
                scout
                    .map_or(&mut self.caller, |scout| &mut scout.caller)
                    .on_solution(cx, tid, solution);
            }
            (None, Some(solution)) => self.caller.channel.send(Control::PuzzSoln(solution)),
            (None, None) => self
                .caller
                .channel
                .reject(cx, Violation("it posed a puzzle with no solution")),
        }
    }

    pub(crate) fn write(
        &mut self,
        cx: &mut Cx<'_>,
        cap: usize,
        out: &mut Vec<u8>,
    ) -> Option<usize> {
        self.caller.write(cx, cap, out)
    }

    /// Appends a packet of a scout, and returns where it goes.
    pub(crate) fn write_scout(&mut self, cx: &mut Cx<'_>, out: &mut Vec<u8>) -> Option<SocketAddr> {
        let written = |scout: &mut Scout| {
            scout
                .caller
                .write(cx, usize::MAX, out)
                .map(|_| scout.caller.remote)
        };
        self.scouts.iter_mut().find_map(written)
    }

    /// Ends whatever is over. It is called when there is nothing left to send.
    pub(crate) fn conclude(&mut self, cx: &mut Cx<'_>) {
        self.caller.channel.conclude(cx);
        let ended = self.channel().has_ended();
        self.scouts.retain_mut(|scout| {
            match ended {
                true => scout.caller.channel.end(cx, Cause::Shutdown),
                false => scout.caller.channel.conclude(cx),
            }
            !scout.caller.channel.has_ended()
        });
        if ended {
            (self.dial, self.binding) = (None, None);
        }
    }

    fn ping_at(&self, cx: &Cx<'_>) -> Option<Instant> {
        let quiet_since = self.channel().heard_at.max(self.pinged_at);
        self.dial
            .is_none()
            .then(|| quiet_since + cx.settings().liveness_interval * 3 / 2)
    }

    pub(crate) fn deadline(&self, cx: &Cx<'_>) -> Option<Instant> {
        let dial = self.dial.as_ref().and_then(|dial| dial.deadline());
        let own = [
            self.channel().deadline(cx),
            dial,
            self.rekeying.deadline(),
            self.ping_at(cx),
        ];
        earliest(
            own.into_iter()
                .chain(self.scouts.iter().map(|scout| scout.deadline(cx))),
        )
    }

    pub(crate) fn on_timeout(&mut self, cx: &mut Cx<'_>) {
        let falls_quiet = cx.is_past(self.channel().tidy_at());
        // If a NAT has dropped us in mid-download, only a packet of ours can tell the server.
        let cut_off = falls_quiet && self.heard_data && !self.connections.is_empty();
        if cut_off || cx.is_past(self.ping_at(cx)) {
            self.pinged_at = cx.now;
            self.caller.channel.transport.ping(1);
        }
        if falls_quiet {
            self.connections.shrink();
        }
        self.on_rekey_timeout(cx);
        self.on_dial_timeout(cx);
        self.scouts
            .iter_mut()
            .for_each(|scout| scout.on_timeout(cx));
        self.caller.channel.on_timeout(cx);
    }
}
