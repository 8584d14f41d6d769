//! Writes to the standard streams. Unlike `println!`, nothing here panics when one is closed.

use std::{
    fmt,
    io::{self, ErrorKind, Write},
};

use serde_json::Value;

use crate::exit::{Code, Failure};

/// Writes a result. A reader that has left, as `head` does, is no error.
pub(crate) fn bytes(bytes: &[u8]) -> Result<(), Failure> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(Failure::new(
            Code::Failed,
            format_args!("cannot write to standard output: {error}"),
        )),
        _ => Ok(()),
    }
}

/// Writes a result and a line ending.
pub(crate) fn line(text: impl fmt::Display) -> Result<(), Failure> {
    bytes(format!("{text}\n").as_bytes())
}

/// Writes a line to standard error, in one piece.
pub(crate) fn note(text: impl fmt::Display) {
    // There is nowhere left to report a failure.
    let _ = io::stderr().write_all(format!("{text}\n").as_bytes());
}

/// A JSON object on one line, with its fields in this order.
pub(crate) fn object(fields: &[(&str, Value)]) -> String {
    let field = |(name, value): &(&str, Value)| format!("{}:{value}", Value::from(*name));
    let fields: Vec<_> = fields.iter().map(field).collect();
    format!("{{{}}}", fields.join(","))
}
