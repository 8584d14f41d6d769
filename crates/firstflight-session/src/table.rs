//! A map with a limit, for everything that a peer can add to.

use std::{
    collections::{BTreeMap, HashMap},
    hash::Hash,
};

/// A map that makes room by dropping the entry that was inserted longest ago.
#[derive(Clone, Debug)]
pub struct Table<K, V> {
    entries: HashMap<K, (u64, V)>,
    by_age: BTreeMap<u64, K>,
    inserted: u64,
    capacity: usize,
}

impl<K: Clone + Eq + Hash, V> Table<K, V> {
    /// A table for at most `capacity` entries. Its memory follows the number of entries.
    pub fn new(capacity: usize) -> Self {
        Self {
            entries: HashMap::new(),
            by_age: BTreeMap::new(),
            inserted: 0,
            capacity,
        }
    }

    /// Makes `value` the newest entry, in place of any other under `key`.
    pub fn insert(&mut self, key: K, value: V) {
        self.inserted += 1;
        if let Some((age, _)) = self.entries.insert(key.clone(), (self.inserted, value)) {
            self.by_age.remove(&age);
        }
        self.by_age.insert(self.inserted, key);
        if self.len() > self.capacity {
            self.pop_oldest_if(|_| true);
        }
    }

    /// The value under `key`.
    pub fn get(&self, key: &K) -> Option<&V> {
        self.entries.get(key).map(|(_, value)| value)
    }

    /// The value under `key`, to change in place.
    pub fn get_mut(&mut self, key: &K) -> Option<&mut V> {
        self.entries.get_mut(key).map(|(_, value)| value)
    }

    /// Takes out the value under `key`.
    pub fn remove(&mut self, key: &K) -> Option<V> {
        let (age, value) = self.entries.remove(key)?;
        self.by_age.remove(&age);
        if self.entries.capacity() > 1024 && self.len() < self.entries.capacity() / 8 {
            self.entries.shrink_to_fit();
        }
        Some(value)
    }

    /// Takes out the oldest value, if `condition` holds for it.
    pub fn pop_oldest_if(&mut self, condition: impl FnOnce(&V) -> bool) -> Option<V> {
        let key = self.by_age.first_key_value()?.1.clone();
        condition(self.get(&key)?).then(|| self.remove(&key))?
    }

    /// Drops every entry.
    pub fn clear(&mut self) {
        *self = Self::new(self.capacity);
    }

    /// Drops every value for which `keep` is false.
    pub fn retain(&mut self, mut keep: impl FnMut(&V) -> bool) {
        let dropped = self.entries.iter().filter(|(_, (_, value))| !keep(value));
        for key in Vec::from_iter(dropped.map(|(key, _)| key.clone())) {
            self.remove(&key);
        }
    }

    /// The number of entries.
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether there are no entries.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_table_drops_what_was_inserted_longest_ago() {
        let mut table = Table::new(2);
        for (key, value) in [('a', 1), ('b', 2), ('a', 3), ('c', 4)] {
            table.insert(key, value);
        }
        assert_eq!(
            ['a', 'b', 'c'].map(|key| table.get(&key)),
            [Some(&3), None, Some(&4)]
        );
        assert_eq!(table.pop_oldest_if(|&value| value == 4), None);
        assert_eq!(table.pop_oldest_if(|&value| value == 3), Some(3));
        assert_eq!((table.len(), table.by_age.len()), (1, 1));
    }
}
