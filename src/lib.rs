//! The examples, benches and whole-system tests live in this package. Its library only turns the
//! code in the manual into tests.

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
mod readme {}

#[cfg(doctest)]
#[doc = include_str!("../docs/guide.md")]
mod guide {}
