//! Wraps a handshake so that a check can damage what it is given.

use std::sync::{Arc, Mutex};

use firstflight_session::{
    ClientHandshake, HandshakeError, Output, ServerHandshake, Session, Side, Step, Version,
};

use crate::lock;

type Edit = Box<dyn Fn(&mut Vec<u8>) + Send>;

/// One input of a handshake.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Input {
    /// The transport parameters that this side sends.
    Parameters(Side),
    /// The message with this index among those that this side receives.
    Message(Side, usize),
}

/// Shared by a check and both sides of its handshake.
#[derive(Clone, Default)]
pub(super) struct Tamper(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    edit: Option<(Input, Edit)>,
    seen: Vec<(Input, usize)>,
}

impl Tamper {
    pub(super) fn set(&self, input: Input, edit: impl Fn(&mut Vec<u8>) + Send + 'static) {
        lock(&self.0).edit = Some((input, Box::new(edit)));
    }

    pub(super) fn clear(&self) {
        lock(&self.0).edit = None;
    }

    /// The messages received since the last call, with their lengths.
    pub(super) fn take_messages(&self) -> Vec<(Input, usize)> {
        let seen = std::mem::take(&mut lock(&self.0).seen);
        seen.into_iter()
            .filter(|(input, _)| matches!(input, Input::Message(..)))
            .collect()
    }

    pub(super) fn wrap<H: ?Sized>(&self, inner: Arc<H>) -> Tampered<H> {
        Tampered {
            inner,
            tamper: self.clone(),
        }
    }

    fn pass(&self, input: Input, bytes: &[u8]) -> Vec<u8> {
        let mut state = lock(&self.0);
        let mut bytes = bytes.to_vec();
        state.seen.push((input, bytes.len()));
        if let Some((_, edit)) = state.edit.as_ref().filter(|(target, _)| *target == input) {
            edit(&mut bytes);
        }
        bytes
    }

    fn state(&self, side: Side, index: usize, inner: Box<dyn Session>) -> Box<dyn Session> {
        Box::new(TamperedState {
            inner,
            side,
            index,
            tamper: self.clone(),
        })
    }
}

pub(super) struct Tampered<H: ?Sized> {
    inner: Arc<H>,
    tamper: Tamper,
}

impl ClientHandshake for Tampered<dyn ClientHandshake> {
    fn version(&self) -> Version {
        self.inner.version()
    }

    fn start(
        self: Arc<Self>,
        name: &str,
        parameters: &[u8],
        out: &mut Output,
    ) -> Result<Box<dyn Session>, HandshakeError> {
        let parameters = self
            .tamper
            .pass(Input::Parameters(Side::Client), parameters);
        Ok(self.tamper.state(
            Side::Client,
            0,
            self.inner.clone().start(name, &parameters, out)?,
        ))
    }
}

impl ServerHandshake for Tampered<dyn ServerHandshake> {
    fn version(&self) -> Version {
        self.inner.version()
    }

    fn start(self: Arc<Self>, parameters: Vec<u8>) -> Box<dyn Session> {
        let parameters = self
            .tamper
            .pass(Input::Parameters(Side::Server), &parameters);
        self.tamper
            .state(Side::Server, 0, self.inner.clone().start(parameters))
    }
}

struct TamperedState {
    inner: Box<dyn Session>,
    side: Side,
    index: usize,
    tamper: Tamper,
}

impl Session for TamperedState {
    fn receive(self: Box<Self>, message: &[u8], out: &mut Output) -> Result<Step, HandshakeError> {
        let message = self
            .tamper
            .pass(Input::Message(self.side, self.index), message);
        Ok(match self.inner.receive(&message, out)? {
            Step::Expect(next) => Step::Expect(self.tamper.state(self.side, self.index + 1, next)),
            Step::Finished => Step::Finished,
        })
    }
}
