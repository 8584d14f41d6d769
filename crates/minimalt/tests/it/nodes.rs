//! A node id names one memory of offers. Two servers with their own memories never share one by accident.

use firstflight_session::Limits;
use minimalt::ServerConfig;

use crate::world::*;

#[test]
fn a_clone_that_gets_keys_of_its_own_is_another_node() {
    let node = |config: &ServerConfig| config.record(&[], Limits::default()).unwrap().node_id();
    let original = ServerConfig::new(identity(1)).unwrap();
    assert_eq!(node(&original.clone()), node(&original));
    for changed in [
        original.clone().with_key_lifetime(60 * SECOND),
        original.clone().with_key_capacity(100),
        original.clone().with_env(firstflight_testkit::env(1)),
    ] {
        assert_ne!(node(&changed), node(&original));
    }
    assert_eq!(
        node(&original.with_node_id(NODE).with_key_capacity(100)),
        NODE
    );
}
