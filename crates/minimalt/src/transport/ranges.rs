//! A set of integers, kept as sorted ranges that neither overlap nor touch.

use std::{collections::VecDeque, ops::Range};

#[derive(Debug, Default)]
pub(super) struct Ranges(VecDeque<Range<u64>>);

impl Ranges {
    pub(super) fn insert(&mut self, new: Range<u64>) {
        if new.is_empty() {
            return;
        }
        if let Some(last) = self.0.back_mut().filter(|last| last.end == new.start) {
            last.end = new.end;
            return;
        }
        let from = self.0.partition_point(|range| range.end < new.start);
        let to = self.0.partition_point(|range| range.start <= new.end);
        if from == to {
            self.0.insert(from, new);
        } else {
            self.0[from] = new.start.min(self.0[from].start)..new.end.max(self.0[to - 1].end);
            self.0.drain(from + 1..to);
        }
    }

    pub(super) fn remove(&mut self, gone: Range<u64>) {
        let from = self.0.partition_point(|range| range.end <= gone.start);
        let to = self.0.partition_point(|range| range.start < gone.end);
        if from < to {
            let (start, end) = (self.0[from].start, self.0[to - 1].end);
            self.0.drain(from..to);
            self.insert(start..gone.start);
            self.insert(gone.end..end);
        }
    }

    pub(super) fn contains(&self, number: u64) -> bool {
        let index = self.0.partition_point(|range| range.end <= number);
        self.0.get(index).is_some_and(|range| range.start <= number)
    }

    pub(super) fn first(&self) -> Option<Range<u64>> {
        self.0.front().cloned()
    }

    pub(super) fn last(&self) -> Option<Range<u64>> {
        self.0.back().cloned()
    }

    pub(super) fn pop_first(&mut self) -> Option<Range<u64>> {
        self.0.pop_front()
    }

    pub(super) fn iter(&self) -> impl DoubleEndedIterator<Item = Range<u64>> + '_ {
        self.0.iter().cloned()
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn shrink(&mut self) {
        self.0.shrink_to_fit();
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn agrees_with_a_bitmap(steps in prop::collection::vec((any::<bool>(), 0u64..56, 0u64..8), 0..40)) {
            let (mut ranges, mut bitmap) = (super::Ranges::default(), 0u64);
            for (insert, start, len) in steps {
                let bits = ((1 << len) - 1) << start;
                if insert {
                    ranges.insert(start..start + len);
                    bitmap |= bits;
                } else {
                    ranges.remove(start..start + len);
                    bitmap &= !bits;
                }
                for number in 0..64 {
                    prop_assert_eq!(ranges.contains(number), bitmap >> number & 1 == 1);
                }
                prop_assert_eq!(ranges.len() as u32, (bitmap & !(bitmap << 1)).count_ones());
            }
        }
    }
}
