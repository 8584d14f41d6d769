//! Reads a fuzzer's bytes as choices and edits. Past their end every choice is zero.

use std::time::Duration;

/// The unread part of a fuzzer's input.
pub struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn u8(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    pub fn u16(&mut self) -> u16 {
        u16::from_le_bytes([self.u8(), self.u8()])
    }

    pub fn below(&mut self, bound: usize) -> usize {
        usize::from(self.u8()) % bound
    }

    /// Eight choices from one byte.
    pub fn flags(&mut self) -> [bool; 8] {
        let byte = self.u8();
        std::array::from_fn(|bit| byte >> bit & 1 == 1)
    }

    pub fn pick<'b, T>(&mut self, items: &'b [T]) -> &'b T {
        &items[self.below(items.len())]
    }

    /// Up to 255 bytes.
    pub fn bytes(&mut self) -> &'a [u8] {
        let len = usize::from(self.u8()).min(self.0.len());
        self.0.split_off(..len).unwrap_or_default()
    }

    /// Nothing, or a power of two of milliseconds up to about 100 days.
    pub fn duration(&mut self) -> Duration {
        Duration::from_millis((1 << self.below(35)) / 2)
    }

    /// `sample` after up to seven edits.
    pub fn edited(&mut self, sample: &[u8]) -> Vec<u8> {
        let mut bytes = sample.to_vec();
        for _ in 0..self.below(8) {
            self.edit().apply(&mut bytes);
        }
        bytes
    }

    pub fn edit(&mut self) -> Edit {
        let (kind, at) = (self.below(8), self.u16().into());
        let change = match kind {
            0 => Change::Add(self.u8()),
            1 => Change::Overwrite(self.bytes().to_vec()),
            2 => Change::Insert(self.bytes().to_vec()),
            3 => Change::Insert(vec![self.u8(); usize::from(self.u8()) * 80]),
            4 => Change::Overwrite(vec![self.u8(); self.u8().into()]),
            5 => Change::Remove(self.u8().into()),
            6 => Change::Remove(usize::MAX),
            _ => Change::Replace(self.bytes().to_vec()),
        };
        Edit { at, change }
    }
}

/// One change to a string of bytes. Its position wraps around the string's length.
pub struct Edit {
    at: usize,
    change: Change,
}

enum Change {
    Add(u8),
    Overwrite(Vec<u8>),
    Insert(Vec<u8>),
    Remove(usize),
    Replace(Vec<u8>),
}

impl Edit {
    pub fn apply(&self, bytes: &mut Vec<u8>) {
        let at = self.at % (bytes.len() + 1);
        let rest = &mut bytes[at..];
        match &self.change {
            Change::Add(n) => rest
                .iter_mut()
                .take(1)
                .for_each(|b| *b = b.wrapping_add(*n)),
            Change::Overwrite(new) => rest.iter_mut().zip(new).for_each(|(b, new)| *b = *new),
            Change::Insert(new) => drop(bytes.splice(at..at, new.iter().copied())),
            Change::Remove(len) => {
                let end = at + rest.len().min(*len);
                bytes.drain(at..end);
            }
            Change::Replace(new) => bytes.clone_from(new),
        }
    }

    /// Applies the change, then cuts or pads the result to the length it had.
    pub fn apply_in_place(&self, bytes: &mut [u8]) {
        let mut changed = bytes.to_vec();
        self.apply(&mut changed);
        changed.resize(bytes.len(), 0);
        bytes.copy_from_slice(&changed);
    }
}
