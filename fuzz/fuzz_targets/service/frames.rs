//! The two frame readers that do no I/O of their own, each against a plain reading of whole input.

use bytes::Bytes;
use firstflight_fuzz::{Input, tally};
use firstflight_session::codec::Put;
use quinn::Dir;
use quinn_proto::{VarInt, coding::Codec};

use crate::{
    Fault, MAX_FIELD_SECTION,
    frame::{Frame, MAX_DATA},
    framing::{Framing, Violation},
};

pub(crate) const DATA: u64 = 0;
pub(crate) const HEADERS: u64 = 1;

/// A few HTTP/3 frames, of which those for headers start as `fields`.
pub(crate) fn some_frames(fields: &[u8], input: &mut Input<'_>) -> Vec<u8> {
    let mut stream = Vec::new();
    for _ in 0..input.below(6) {
        let kind = *input.pick(&[DATA, DATA, HEADERS, 0x21, 2, 3, 4, 5, 7, 0xd, 0x41, 1 << 40]);
        stream.put_varint(kind);
        stream.put_vector(&input.edited(if kind == HEADERS { fields } else { b"\0" }));
    }
    stream
}

/// The kind and the payload of each whole HTTP/3 frame, and what is left.
pub(crate) fn split(mut stream: &[u8]) -> (Vec<(u64, &[u8])>, &[u8]) {
    fn next(mut stream: &[u8]) -> Option<(u64, (&[u8], &[u8]))> {
        let mut varint = || VarInt::decode(&mut stream).ok().map(VarInt::into_inner);
        let (kind, len) = (varint()?, varint()?);
        Some((kind, stream.split_at_checked(len.try_into().ok()?)?))
    }
    let mut frames = Vec::new();
    while let Some((kind, (payload, rest))) = next(stream) {
        frames.push((kind, payload));
        stream = rest;
    }
    (frames, stream)
}

/// However a stream is cut, h3 is given its known frames and no others, within the budget.
pub(crate) fn http3(input: &mut Input<'_>) {
    let (dir, step) = (*input.pick(&[Dir::Bi, Dir::Uni]), input.below(64) + 1);
    let stream = some_frames(b"fields", input);
    let stream = input.edited(&stream);
    let guarded = |step| {
        let (mut framing, mut passed) = (Framing::new(dir), Vec::new());
        let control = [&b"\0"[..]].into_iter().filter(|_| dir == Dir::Uni);
        for chunk in control.chain(stream.chunks(step)) {
            framing.feed(Bytes::copy_from_slice(chunk));
            while let Some(piece) = framing.next()? {
                assert!(!piece.is_empty());
                passed.extend_from_slice(&piece);
            }
        }
        framing.end().map(|()| passed)
    };
    let result = guarded(step);
    assert_eq!(result, guarded(usize::MAX));

    let (mut frames, rest) = split(&stream);
    let is_body = |kind| kind == DATA && dir == Dir::Bi;
    frames.retain(|&(kind, data)| matches!(kind, 0..=9 | 0xd) && !(is_body(kind) && data == b""));
    let buffered = frames.iter().filter(|(kind, _)| !is_body(*kind));
    let buffered: usize = buffered.map(|(_, payload)| payload.len()).sum();
    let is_fitting = dir == Dir::Uni || frames.iter().all(|(kind, _)| *kind <= HEADERS);
    match result {
        Ok(passed) => {
            assert_eq!(split(&passed[usize::from(dir == Dir::Uni)..]).0, frames);
            assert!(is_fitting && (rest.is_empty() || dir == Dir::Uni));
            assert!(buffered as u64 <= 2 * MAX_FIELD_SECTION);
            tally::count("frames passed");
        }
        Err(violation) => {
            assert!(match violation {
                _ if !rest.is_empty() => true,
                Violation::TooLong => buffered as u64 > MAX_FIELD_SECTION,
                Violation::Unexpected => !is_fitting,
                Violation::CutOff => false,
            });
            tally::variant(&violation);
        }
    }
}

/// Every frame that is read writes back as the same bytes, and a refusal is of no whole frame.
pub(crate) async fn tunnel(input: &mut Input<'_>) {
    let stream = input.edited(b"\0\0\x02hi\x01\0\0\x02\0\x02no");
    let (mut unread, mut written, mut buffer) = (&stream[..], Vec::new(), Vec::new());
    let fault = loop {
        match Frame::read(&mut unread, &mut buffer).await {
            Ok(frame) => frame.write(&mut written).await.unwrap(),
            Err(fault) => break fault,
        }
        tally::count("tunnel frame");
    };
    assert!(matches!(fault, Fault::Malformed) && buffer.len() <= MAX_DATA);
    if let [kind, high, low, rest @ ..] = stream.strip_prefix(&written[..]).unwrap() {
        let len = usize::from(u16::from_be_bytes([*high, *low]));
        assert!(len > rest.len().min(MAX_DATA) || *kind > 2 || (*kind == 1 && len > 0));
    }
}
