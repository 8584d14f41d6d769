//! Makes the product's own sender lie, by changing what it writes before it signs or seals that.
//!
//! The receiver gets a message that is properly authenticated and says whatever the fuzzer likes.
//! Only code that runs inside [`Script::run`] is affected.

use std::{
    borrow::Cow,
    cell::RefCell,
    collections::VecDeque,
    mem,
    sync::{Arc, Mutex},
};

use firstflight_session::fuzzing;

use crate::{Edit, Input};

/// Starts a MinimaLT message whose remainder the hostile sender puts in the stream as bare RPCs.
pub const SMUGGLE: &[u8; 8] = b"\xf0smuggle";

thread_local! {
    static RUNNING: RefCell<Option<Script>> = const { RefCell::new(None) };
}

/// The lies of one sender. Clones share them.
#[derive(Clone, Default)]
pub struct Script(Arc<Mutex<Lies>>);

#[derive(Default)]
struct Lies {
    fields: Queue,
    plaintexts: Queue,
    told: bool,
}

/// Edits, each with the number of chances that it lets pass first.
#[derive(Default)]
struct Queue(VecDeque<(usize, Edit)>);

impl Queue {
    fn next(&mut self) -> Option<Edit> {
        let (wait, _) = self.0.front_mut()?;
        if mem::replace(wait, wait.saturating_sub(1)) > 0 {
            return None;
        }
        self.0.pop_front().map(|(_, edit)| edit)
    }
}

impl Script {
    /// Plans an edit of a field that the sender will encode.
    pub fn add_field(&self, input: &mut Input<'_>) {
        let lie = (input.u8().into(), input.edit());
        self.0.lock().unwrap().fields.0.push_back(lie);
    }

    /// Plans an edit of a plaintext that the sender will seal.
    pub fn add_plaintext(&self, input: &mut Input<'_>) {
        let lie = (input.below(16), input.edit());
        self.0.lock().unwrap().plaintexts.0.push_back(lie);
    }

    /// Whether anything has been changed so far.
    pub fn has_lied(&self) -> bool {
        self.0.lock().unwrap().told
    }

    pub fn run<T>(&self, sender: impl FnOnce() -> T) -> T {
        fuzzing::FIELD.get_or_init(|| field);
        fuzzing::PLAINTEXT.get_or_init(|| plaintext);
        RUNNING.set(Some(self.clone()));
        let result = sender();
        RUNNING.set(None);
        result
    }
}

fn with_lies(tell: impl FnOnce(&mut Lies)) {
    RUNNING.with_borrow(|script| {
        if let Some(script) = script {
            tell(&mut script.0.lock().unwrap());
        }
    });
}

fn field(honest: &[u8]) -> Cow<'_, [u8]> {
    let mut bytes = Cow::from(honest);
    with_lies(|lies| {
        if let Some(edit) = lies.fields.next() {
            edit.apply(bytes.to_mut());
            lies.told |= *bytes != *honest;
        }
    });
    bytes
}

fn plaintext(text: &mut [u8]) {
    with_lies(|lies| {
        if let Some(edit) = lies.plaintexts.next() {
            let honest = text.to_vec();
            edit.apply_in_place(text);
            lies.told |= *text != honest;
        }
        // An RPC's header ends in its length. With that shortened, what follows is the next RPC.
        for at in 2..text.len() {
            if text[at] == SMUGGLE[0] && text[at..].starts_with(SMUGGLE) {
                text[at - 2..at].copy_from_slice(&(SMUGGLE.len() as u16).to_be_bytes());
                lies.told = true;
            }
        }
    });
}
