//! The scenarios, against the real servers that `cargo xtask interop` starts.
//!
//! The key may change TXT records in `example.test`, and nothing in `locked.test`.

mod scenarios;

use std::{env, fs};

use firstflight_dns::{PublishError, Publisher, Rfc2136, TsigKey, ZonePublisher};

use self::scenarios::{Dns, record};

async fn dns() -> Dns {
    let var = |name| env::var(name).expect("run this through `cargo xtask interop`");
    Dns {
        primary: var("FIRSTFLIGHT_TEST_PRIMARY").parse().unwrap(),
        resolver: var("FIRSTFLIGHT_TEST_RESOLVER").parse().unwrap(),
        key_file: fs::read_to_string(var("FIRSTFLIGHT_TEST_KEY")).unwrap(),
        _running: Box::new(()),
    }
}

#[tokio::test]
async fn a_refused_update_is_named() {
    let dns = dns().await;
    let store = Rfc2136::new(dns.primary, TsigKey::parse(&dns.key_file).unwrap());
    let mut publisher = ZonePublisher::new("api.locked.test", store).unwrap();
    let refused = PublishError::Refused("_ff.api.locked.test.".into());
    assert_eq!(publisher.publish(&record(1, 1)).await, Err(refused));
}
