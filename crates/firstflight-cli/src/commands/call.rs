//! `firstflight call`: one request and its reply.
//!
//! With `--json`, the last line on standard error is one object, whether or not the call succeeded.

use std::{
    io::{self, IsTerminal, Read},
    time::{Duration, Instant},
};

use firstflight::{EarlyStatus, Target};
use serde_json::Value;

use crate::{
    exit::{self, Failure},
    options::{ClientOptions, MAX_SIZE},
    output,
};

#[derive(Debug, clap::Args)]
#[command(after_help = exit::HELP)]
pub(crate) struct Args {
    /// The server: ID@HOST:PORT or ID@NAME. Several ids may be listed with commas
    target: Target,
    #[command(flatten)]
    client: ClientOptions,
    /// The request is harmless to run twice, so send it again when its outcome is unknown
    #[arg(long)]
    idempotent: bool,
    /// Pad the first flight, so that a reply of up to this size (about 11,000 at most) still takes
    /// one round trip. Without padding that holds up to about 3,000
    #[arg(long, value_name = "BYTES")]
    expect_reply: Option<usize>,
    /// The largest request, and the largest reply
    #[arg(long, value_name = "BYTES", default_value_t = MAX_SIZE)]
    max_size: usize,
    /// End with a JSON object on standard error that says how the request travelled
    #[arg(long)]
    json: bool,
}

pub(crate) async fn run(args: Args) -> Result<(), Failure> {
    let result = call(&args).await;
    if !args.json {
        return result.map(drop);
    }
    let handshake = ("handshake", Value::from(args.client.handshake.name()));
    let (fields, result) = match result {
        Ok((early, elapsed)) => {
            let tenths_of_ms = (elapsed.as_secs_f64() * 1e4).round();
            let early = ("early", early.to_string().into());
            (
                [
                    handshake,
                    early,
                    ("elapsed_ms", (tenths_of_ms / 10.0).into()),
                ],
                Ok(()),
            )
        }
        Err(Failure { code, message }) => (
            [
                handshake,
                ("error", message.into()),
                ("exit", (code as u8).into()),
            ],
            Err(Failure::silent(code)),
        ),
    };
    output::note(output::object(&fields));
    result
}

async fn call(args: &Args) -> Result<(EarlyStatus, Duration), Failure> {
    let builder = args.client.builder(&args.target)?;
    let client = builder.max_message_size(args.max_size).build()?;
    let request = read_request(args.max_size)?;

    let start = Instant::now();
    let mut call = client
        .request(&args.target, request)
        .expect_reply_of(args.expect_reply.unwrap_or(0));
    if args.idempotent {
        call = call.idempotent();
    }
    let response = call.send().await;
    let elapsed = start.elapsed();

    let written = response
        .as_ref()
        .map_or(Ok(()), |response| output::bytes(&response.body));
    // Even a call that failed may have brought a record, which the next one needs.
    client.close().await;
    written?;
    Ok((response?.early, elapsed))
}

/// Reads one byte past the limit at most, which is enough for the client to refuse it.
fn read_request(limit: usize) -> Result<Vec<u8>, Failure> {
    if io::stdin().is_terminal() {
        output::note("Type the request, and end it with Ctrl-D.");
    }
    let mut request = Vec::new();
    io::stdin()
        .take((limit as u64).saturating_add(1))
        .read_to_end(&mut request)
        .map_err(|error| Failure::usage(format_args!("cannot read standard input: {error}")))?;
    Ok(request)
}
