//! Puts the peer's bytes back in order. Each is handed on exactly once.
//!
//! Bytes that arrive in order are never copied here.

use std::{collections::BTreeMap, time::Instant};

use super::{FIRST_OFFSET, wrapping::expand};

/// What a held piece is charged beyond its length, so that tiny pieces are bounded too.
const PIECE_OVERHEAD: usize = 64;

#[derive(Debug)]
pub(super) struct Incoming {
    next: u64,
    early: BTreeMap<u64, Box<[u8]>>,
    held: usize,
    /// The last offset that was held at some moment, until the stream reaches it, and that moment.
    awaited: Option<(u64, Instant)>,
}

impl Incoming {
    pub(super) fn new() -> Self {
        Self {
            next: FIRST_OFFSET,
            early: BTreeMap::new(),
            held: 0,
            awaited: None,
        }
    }

    /// The memory charged for bytes that wait for a gap to fill.
    pub(super) fn held(&self) -> usize {
        self.held
    }

    /// Since when some bytes have been held. It moves on only when all that was held then is gone.
    pub(super) fn gap_since(&self) -> Option<Instant> {
        self.awaited.map(|(_, since)| since)
    }

    /// Brings [`Self::gap_since`] up to date.
    pub(super) fn watch_gap(&mut self, now: Instant) {
        if self.awaited.is_none_or(|(offset, _)| offset <= self.next) {
            self.awaited = self.early.last_key_value().map(|(last, _)| (*last, now));
        }
    }

    /// Takes a piece, and returns the part of it that is next in order.
    ///
    /// Returns `None`, and keeps nothing, if holding it would cost more than `room`.
    pub(super) fn insert<'a>(
        &mut self,
        offset: u32,
        bytes: &'a [u8],
        room: usize,
    ) -> Option<&'a [u8]> {
        let offset = expand(offset, self.next);
        if offset <= self.next {
            return Some(self.advance(offset, bytes));
        }
        let cost = bytes.len() + PIECE_OVERHEAD;
        if self
            .early
            .get(&offset)
            .is_none_or(|held| held.len() < bytes.len())
        {
            if cost > room {
                return None;
            }
            self.held += cost;
            if let Some(shorter) = self.early.insert(offset, bytes.into()) {
                self.held -= shorter.len() + PIECE_OVERHEAD;
            }
        }
        Some(&[])
    }

    /// The next held bytes that no gap precedes.
    pub(super) fn pop(&mut self) -> Option<Vec<u8>> {
        let entry = self
            .early
            .first_entry()
            .filter(|entry| *entry.key() <= self.next)?;
        let (offset, piece) = entry.remove_entry();
        self.held -= piece.len() + PIECE_OVERHEAD;
        let old = piece.len() - self.advance(offset, &piece).len();
        let mut piece = piece.into_vec();
        piece.drain(..old);
        Some(piece)
    }

    fn advance<'a>(&mut self, offset: u64, bytes: &'a [u8]) -> &'a [u8] {
        let new = bytes
            .get((self.next - offset) as usize..)
            .unwrap_or_default();
        self.next += new.len() as u64;
        new
    }

    pub(super) fn shrink(&mut self) {
        if self.early.is_empty() {
            self.early = BTreeMap::new();
        }
    }
}
