//! The `Session` trait and its quinn adapter.
