//! Code that the examples, benches and whole-system tests share.
