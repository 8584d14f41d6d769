//! HTTP/3 against a peer that writes its frames and its header blocks by hand.
//!
//! A body that ends well is all the DATA that was sent, and is as long as it was said to be.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use firstflight::{Bytes, Connection, Error, SendStream, ServerBuilder, http3::Body};
use firstflight_fuzz::{Input, tally};
use firstflight_session::codec::Put;
use http::{HeaderMap, Request, Response, header::CONTENT_LENGTH};
use http_body_util::BodyExt;
use tokio::{
    io::AsyncWriteExt,
    time::{sleep, timeout},
};

use crate::{
    frames::{DATA, HEADERS, some_frames, split},
    site::{Site, TIMEOUT},
};

/// In QPACK: `POST https://a/b`, also with a length and with a Huffman-coded field.
const REQUESTS: &[&[u8]] = &[
    b"\0\0\xd4\xd7\x50\x01a\x51\x02/b",
    b"\0\0\xd4\xd7\x50\x01a\x51\x02/b\x54\x012",
    b"\0\0\xd4\xd7\x50\x01a\x51\x02/b\x21c\x86\xa8\xeb\x10\x64\x9c\xbf",
];
/// Status 200, also with a length, and 103.
const RESPONSES: &[&[u8]] = &[b"\0\0\xd9", b"\0\0\xd9\x54\x012", b"\0\0\xd8"];
const TRAILERS: &[u8] = b"\0\0\x21a\x01b";

/// What the hostile side sends.
#[derive(Clone)]
struct Streams {
    message: Vec<u8>,
    is_reset: bool,
    /// A control stream, and perhaps one more that goes one way.
    others: Vec<Vec<u8>>,
    step: usize,
}

impl Streams {
    fn new(heads: &[&[u8]], input: &mut Input<'_>) -> Self {
        let [is_reset, has_second, is_slow, ..] = input.flags();
        let mut message = vec![HEADERS as u8];
        let head = *input.pick(heads);
        message.put_vector(&input.edited(head));
        let fields = *input.pick(&[TRAILERS, heads[0]]);
        message.extend(some_frames(fields, input));
        let control = [&b"\0\x04\x02\x06\x3f"[..], &some_frames(fields, input)].concat();
        let mut others = vec![input.edited(&control)];
        others.extend(has_second.then(|| input.bytes().to_vec()));
        Self {
            message: input.edited(&message),
            is_reset,
            others,
            step: if is_slow { 7 } else { usize::MAX },
        }
    }

    /// Holds the other streams open for as long as the connection lasts.
    async fn send(self, connection: Connection, mut send: SendStream) -> Result<(), Error> {
        let mut open = Vec::new();
        for bytes in &self.others {
            open.push(connection.open_uni().await?);
            drop(open.last_mut().unwrap().write_all(bytes).await);
        }
        for chunk in self.message.chunks(self.step.max(self.message.len() / 16)) {
            drop(send.write_all(chunk).await);
            sleep(Duration::from_millis(1)).await;
        }
        match self.is_reset {
            true => send.reset(0x10b),
            false => send.finish(),
        }
        connection.closed().await;
        Ok(())
    }

    fn check(&self, headers: &HeaderMap, body: &[u8]) {
        let (mut frames, rest) = split(&self.message);
        frames.retain(|&(kind, data)| kind == HEADERS || (kind == DATA && !data.is_empty()));
        let data = frames.iter().filter(|(kind, _)| *kind == DATA);
        assert_eq!(body, Vec::from_iter(data.map(|frame| frame.1)).concat());
        assert!(rest.is_empty() && !self.is_reset, "a cut body looks whole");
        for length in headers.get_all(CONTENT_LENGTH) {
            assert_eq!(length.to_str().unwrap().trim().parse(), Ok(body.len()));
        }
    }
}

async fn collect(what: &str, body: Body) -> Option<Bytes> {
    Some(tally::parsed(what, body.collect().await)?.to_bytes())
}

pub(crate) async fn requests(input: &mut Input<'_>) {
    let site = Site::new(false, ServerBuilder::http3).await;
    let (streams, seen) = (Streams::new(REQUESTS, input), Arc::new(Mutex::new(0)));
    let (server, sent) = (site.server.clone(), streams.clone());
    let service = tower::service_fn(move |request: Request<Body>| {
        let (sent, mut seen) = (sent.clone(), seen.lock().unwrap());
        *seen += 1;
        assert_eq!(*seen, 1, "a request was served twice");
        tally::count("HTTP request");
        async move {
            let (head, body) = request.into_parts();
            if let Some(body) = collect("HTTP request's body", body).await {
                sent.check(&head.headers, &body);
            }
            Response::builder().body(String::from("reply"))
        }
    });
    tokio::spawn(async move { server.serve_http(service).await });
    let client = site.client(2).await.http3().build().unwrap();
    let connection = client.connect(&site.target).await.unwrap();
    let (send, mut recv) = connection.open_bi().await.unwrap();
    tokio::spawn(streams.send(connection, send));
    drop((timeout(3 * TIMEOUT, recv.read_all(1000)).await).expect("a request hangs"));
}

pub(crate) async fn responses(input: &mut Input<'_>) {
    let site = Site::new(false, ServerBuilder::http3).await;
    let streams = Streams::new(RESPONSES, input);
    let (server, sent) = (site.server.clone(), streams.clone());
    tokio::spawn(async move {
        let connection = server.accept().await.unwrap();
        let (send, _recv) = connection.accept_bi().await?;
        sent.send(connection, send).await
    });
    let client = site.client(2).await.http3().build().unwrap();
    let exchange = async {
        let client = client.http(site.target.clone());
        let response = client.send(Request::new(String::new())).await;
        if let Err(error) = &response {
            assert!(!error.to_string().contains(char::is_control), "{error:?}");
        }
        let (mut head, body) = tally::parsed("HTTP response", response)?.into_parts();
        assert!(!head.status.is_informational());
        if matches!(head.status.as_u16(), 204 | 304) {
            head.headers.remove(CONTENT_LENGTH);
        }
        streams.check(&head.headers, &collect("HTTP response's body", body).await?);
        Some(())
    };
    (timeout(3 * TIMEOUT, exchange).await).expect("a response hangs");
}
