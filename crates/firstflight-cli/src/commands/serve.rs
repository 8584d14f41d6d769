//! `firstflight serve`: runs a server until it is told to stop.
//!
//! `listening` is always the first event. If the first key is quick to make, the record's file is
//! in place by then. Each `record` event follows the write that it reports.

use std::{convert::Infallible, path::PathBuf, pin::pin, time::Duration};

use firstflight::{Record, Server};
use tokio::{sync::watch, task::spawn_blocking, time::sleep};

use crate::{events::Events, exit::Failure, options::ServerOptions, stop::Stop};

/// How soon a record that could not be written is tried again.
const RETRY: Duration = Duration::from_secs(5);

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    server: ServerOptions,
    /// Answer each request with itself
    #[arg(long, required = true)]
    echo: bool,
    /// Keep the current record in this file, for clients to use with --record
    #[arg(long, value_name = "FILE")]
    record_out: Option<PathBuf>,
    /// Print one JSON object a line on standard output: listening, record and request events
    #[arg(long)]
    json: bool,
}

pub(crate) async fn run(args: Args) -> Result<(), Failure> {
    let mut stop = Stop::listen()?;
    let events = Events::new(args.json);
    let credential = args.server.credential()?;
    let server = args.server.start(&credential, |builder| builder).await?;

    let mut serving = pin!(echo(&server, &events));
    let result = tokio::select! {
        () = &mut serving => unreachable!("it ends only after `shutdown`"),
        Err(failure) = announce(&server, args.record_out, &events) => Err(failure),
        () = stop.requested() => Ok(()),
    };
    stop.drain(async { tokio::join!(server.shutdown(), serving) })
        .await;
    result
}

async fn echo(server: &Server, events: &Events) {
    let events = events.clone();
    let handler = move |request: firstflight::Request| {
        let events = events.clone();
        async move {
            events
                .request(&request.connection, request.body.len(), request.early)
                .await;
            Ok(request.body)
        }
    };
    server.serve(handler).await;
}

/// Says that the server listens, and then follows its records. Only the first write is fatal.
async fn announce(
    server: &Server,
    path: Option<PathBuf>,
    events: &Events,
) -> Result<Infallible, Failure> {
    let mut records = server.records();
    let has_record = records.borrow().is_some();
    if has_record {
        save(&mut records, &path).await?;
    }
    tracing::info!(address = %server.local_addr(), id = %server.id(), "listening");
    events.listening("target", server.target()).await;
    if !has_record {
        server.record().await;
        save(&mut records, &path).await?;
    }
    loop {
        events.emit("record", &[]).await;
        records.changed().await?;
        while let Err(error) = save(&mut records, &path).await {
            tracing::error!(%error, "the record's file is out of date");
            sleep(RETRY).await;
        }
    }
}

async fn save(
    records: &mut watch::Receiver<Option<Record>>,
    path: &Option<PathBuf>,
) -> anyhow::Result<()> {
    let record = records.borrow_and_update().clone();
    if let Some((record, path)) = record.zip(path.clone()) {
        spawn_blocking(move || record.save(path)).await??;
    }
    Ok(())
}
