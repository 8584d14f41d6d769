//! Runs every state of one side of a handshake under a [`Script`].

use std::sync::Arc;

use firstflight_session::{
    ClientHandshake, HandshakeError, Output, ServerHandshake, Session, Step, Version,
};

use crate::hostile::Script;

pub struct Liar<T>(pub T, pub Script);

impl ClientHandshake for Liar<Arc<dyn ClientHandshake>> {
    fn version(&self) -> Version {
        self.0.version()
    }

    fn start(
        self: Arc<Self>,
        name: &str,
        parameters: &[u8],
        out: &mut Output,
    ) -> Result<Box<dyn Session>, HandshakeError> {
        let state = self.1.run(|| self.0.clone().start(name, parameters, out))?;
        Ok(Box::new(Liar(state, self.1.clone())))
    }
}

impl ServerHandshake for Liar<Arc<dyn ServerHandshake>> {
    fn version(&self) -> Version {
        self.0.version()
    }

    fn start(self: Arc<Self>, parameters: Vec<u8>) -> Box<dyn Session> {
        Box::new(Liar(self.0.clone().start(parameters), self.1.clone()))
    }
}

impl Session for Liar<Box<dyn Session>> {
    fn receive(self: Box<Self>, message: &[u8], out: &mut Output) -> Result<Step, HandshakeError> {
        let Self(state, script) = *self;
        Ok(match script.run(|| state.receive(message, out))? {
            Step::Expect(next) => Step::expect(Self(next, script)),
            Step::Finished => Step::Finished,
        })
    }
}
