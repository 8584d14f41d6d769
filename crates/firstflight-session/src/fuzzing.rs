//! Lets a fuzz target turn an honest sender into a hostile one that holds the right keys.
//!
//! The hooks see what is written before it is hashed, signed or sealed. They switch off no check,
//! and do nothing until they are set. This module exists only under `--cfg fuzzing`.

use std::{borrow::Cow, sync::OnceLock};

/// Gives the bytes that an encoder writes in place of a field.
pub static FIELD: OnceLock<fn(&[u8]) -> Cow<'_, [u8]>> = OnceLock::new();

/// Changes a plaintext that is about to be sealed.
pub static PLAINTEXT: OnceLock<fn(&mut [u8])> = OnceLock::new();

pub(crate) fn field(bytes: &[u8]) -> Cow<'_, [u8]> {
    FIELD.get().map_or(bytes.into(), |hook| hook(bytes))
}

pub(crate) fn plaintext(text: &mut [u8]) {
    if let Some(hook) = PLAINTEXT.get() {
        hook(text);
    }
}
