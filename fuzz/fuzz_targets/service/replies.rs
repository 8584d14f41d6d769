//! A call to a server that replies with any bytes, or closes with any code and reason.
//!
//! The call ends in time. It is sent again, or said not to be delivered, only if the server has
//! disowned each copy in a way that nobody on the path could.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use firstflight::{Connection, Error};
use firstflight_fuzz::{Tape, tally};
use quinn::VarInt;
use tokio::{io::AsyncWriteExt, time::Instant};

use crate::site::{LIMIT, Site, TIMEOUT, pause};

const REFUSED: u64 = 1 << 32;
const SHUTTING_DOWN: u64 = REFUSED + 2;
const BUSY: u64 = REFUSED + 3;
const IDLE: u64 = REFUSED + 4;

/// What became of one copy of the request.
#[derive(Clone, Default)]
struct Copy {
    reply: Option<Vec<u8>>,
    is_disowned: bool,
}

type Copies = Arc<Mutex<Vec<Copy>>>;

pub(crate) async fn run(tape: Tape) {
    let is_idempotent = tape.below(4) == 1;
    let site = Site::new(tape.below(8) == 1, |server| server).await;
    let (server, copies) = (site.server.clone(), Copies::default());
    let log = copies.clone();
    tokio::spawn(async move {
        while let Some(connection) = server.accept().await {
            tokio::spawn(answer(connection, tape.clone(), log.clone()));
        }
    });
    let client = site.client(2).await.build().unwrap();
    let mut call = client.request(&site.target, "request");
    if is_idempotent {
        call = call.idempotent();
    }
    let start = Instant::now();
    let result = call.send().await;
    assert!(start.elapsed() < TIMEOUT + Duration::from_millis(50));

    tokio::time::sleep(TIMEOUT).await;
    let copies = copies.lock().unwrap();
    let owned = copies.iter().filter(|copy| !copy.is_disowned).count();
    assert!(copies.len() <= 4 && (is_idempotent || owned <= 1));
    if copies.len() > 1 {
        tally::count("call sent again");
    }
    match result {
        Ok(response) => {
            let reply = Some([&[0], &response.body[..]].concat());
            assert!(response.body.len() <= LIMIT && copies.iter().any(|c| c.reply == reply));
            tally::count("call answered");
        }
        Err(error) => {
            assert!(!error.to_string().contains(char::is_control), "{error:?}");
            assert!(owned == 0 || !matches!(error, Error::NotDelivered(_)));
            tally::variant(&error);
            error.cause().map(tally::variant);
        }
    }
}

async fn answer(connection: Connection, tape: Tape, copies: Copies) {
    while let Ok((mut send, mut recv)) = connection.accept_bi().await {
        if recv.read_all(LIMIT).await.is_err() {
            continue;
        }
        let at = {
            let mut copies = copies.lock().unwrap();
            copies.push(Copy::default());
            copies.len() - 1
        };
        pause(tape.read(|input| input.u8())).await;
        let (ending, status) = (tape.below(4), tape.below(5) as u8);
        let reply = tape.read(|input| input.edited(&[status, 0, 0, 0, 0, 0, 0, 0, 9]));
        drop(send.write_all(&reply).await);
        copies.lock().unwrap()[at] = match ending {
            0 => {
                send.finish();
                Copy {
                    is_disowned: matches!(reply[..], [2 | 3, ..]),
                    reply: Some(reply),
                }
            }
            1 => {
                send.reset(status.into());
                Copy::default()
            }
            _ => Copy {
                reply: None,
                is_disowned: close(&connection, recv.id().index(), &tape).await,
            },
        };
    }
}

/// Closes `connection`, and says whether that truly disowns the call with this index.
async fn close(connection: &Connection, index: u64, tape: &Tape) -> bool {
    let code = REFUSED - 1 + tape.below(7) as u64;
    let count = (tape.below(3) as u64).checked_sub(1);
    let mut reason = count.map_or(Vec::new(), |count| count.to_be_bytes().into());
    let (mut tag, context) = ([0; 16], [&code.to_be_bytes()[..], &reason].concat());
    let quinn = connection.quinn().await.unwrap();
    let tagged = quinn.export_keying_material(&mut tag, b"EXPORTER-firstflight close", &context);
    reason.extend(tag);
    let mut sent = tape.read(|input| input.edited(&reason));
    sent.truncate(500);
    quinn.close(VarInt::from_u64(code).unwrap(), &sent);
    let disowns = match code {
        REFUSED | BUSY => true,
        SHUTTING_DOWN | IDLE => count.is_some_and(|count| count <= index),
        _ => false,
    };
    disowns && tagged.is_ok() && sent == reason
}
