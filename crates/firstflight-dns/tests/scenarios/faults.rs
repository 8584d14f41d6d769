use std::time::Duration;

use firstflight_dns::{PublishError, Publisher, Rfc2136, TsigKey, Txt, TxtStore, ZonePublisher};
use firstflight_record::Identity;
use firstflight_testkit::TestClock;

use super::{HOUR, address, assert_says, builder, now, problems, record, target};
use crate::dns;

#[tokio::test]
async fn a_forged_or_stale_record_is_named_and_the_address_still_found() {
    let dns = dns().await;
    let forged = builder(1, 1, HOUR)
        .sign(&Identity::from_seed(&[2; 32]).into())
        .unwrap();
    let mut publisher = dns.publisher("bad");
    publisher.publish(&forged).await.unwrap();
    let found = dns.lookup("bad").await;
    assert!(
        problems(&found).contains("from another identity"),
        "{found:?}"
    );
    let tried = |found: &firstflight_dns::Found| {
        Vec::from_iter(
            found
                .candidates()
                .into_iter()
                .map(|c| (c.address, c.record)),
        )
    };
    let plain = ("127.0.0.1:4433".parse().unwrap(), None);
    assert_eq!(tried(&found), std::slice::from_ref(&plain));

    publisher.publish(&record(1, 2)).await.unwrap();
    dns.eventually("bad", |found| !found.records().is_empty())
        .await;
    for time in [now() + 2 * HOUR, Default::default()] {
        let clock = TestClock::new();
        clock.set_wall(time);
        let found = dns
            .resolver()
            .with_env(clock.env(1))
            .lookup(&target("bad"))
            .await
            .unwrap();
        assert!(
            problems(&found).contains("this machine's clock says"),
            "{found:?}"
        );
        assert_eq!(tried(&found), [plain.clone(), (address(1), None)]);
    }
}

#[tokio::test]
async fn a_truncated_part_means_no_record() {
    let dns = dns().await;
    dns.publisher("truncated")
        .publish(&record(1, 1))
        .await
        .unwrap();
    let filler = Txt::new(&"x".repeat(600));
    dns.store()
        .add("0-1._ff.truncated.example.test.", filler, 1)
        .await
        .unwrap();
    let found = dns.lookup("truncated").await;
    assert_eq!(
        problems(&found),
        "the answer for 0-1._ff.truncated.example.test is too large for UDP\n"
    );
    assert_eq!((found.records().len(), found.candidates().len()), (0, 1));
}

#[tokio::test]
async fn a_wrong_key_clock_or_server_is_named() {
    let dns = dns().await;
    let key = TsigKey::parse(&dns.key_file).unwrap();
    let publish = async |service: &str, store: Rfc2136| {
        ZonePublisher::new(service, store)
            .unwrap()
            .publish(&record(1, 1))
            .await
    };
    let with_key = |name: &str| {
        Rfc2136::new(
            dns.primary,
            TsigKey::parse(&format!("hmac-sha256:{name}:d3Jvbmc=")).unwrap(),
        )
    };
    let service = "denied.example.test";
    assert_eq!(
        publish(service, with_key(&key.name())).await,
        Err(PublishError::WrongSecret(key.name()))
    );
    assert_eq!(
        publish(service, with_key("nobody")).await,
        Err(PublishError::UnknownKey("nobody".into()))
    );
    assert_says(
        publish("api.elsewhere.test", dns.store()).await,
        "not the authority",
    );

    for time in [now() + Duration::from_secs(600), Default::default()] {
        let clock = TestClock::new();
        clock.set_wall(time);
        assert_eq!(
            publish(service, dns.store().with_env(clock.env(1))).await,
            Err(PublishError::Clock)
        );
    }
}
