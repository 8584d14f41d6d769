//! The handshake under plain quinn. Whole systems are tested from the workspace's root.

mod conformance;
