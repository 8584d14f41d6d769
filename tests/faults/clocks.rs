//! Clocks that are wrong, and machines that sleep.

use std::time::Duration;

use firstflight::{Credential, Error, Handshake, Identity, record::Delegation, session::UnixTime};
use firstflight_testkit::TestClock;
use tokio::time::sleep;

use crate::rig::{Rig, SECOND, within};

const HOUR: Duration = Duration::from_secs(3600);

fn wrong_times() -> [UnixTime; 2] {
    [UnixTime::from_secs(0), TestClock::START + 365 * 24 * HOUR]
}

#[tokio::test(start_paused = true)]
async fn a_client_in_1970_or_next_year_is_answered_in_two_round_trips() {
    let rig = Rig::new();
    let node = rig.echo(rig.server()).await;
    for &handshake in Handshake::ALL {
        for time in wrong_times() {
            rig.client_clock.set_wall(time);
            let client = rig.client_of(&node, handshake);
            for _ in 0..2 {
                within(2, rig.call_once(&client, 100)).await;
                sleep(30 * SECOND).await;
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_delegation_that_the_clock_rules_out_names_the_clock() {
    let mut rig = Rig::new();
    let key = Identity::from_seed(&[3; 32]);
    let (from, until) = (TestClock::START - HOUR, TestClock::START + 48 * HOUR);
    let delegation = Delegation::issue(&rig.identity, key.id(), from, until).unwrap();
    rig.credential = Credential::from(key).with_delegation(delegation).unwrap();
    let node = rig.echo(rig.server()).await;
    for &handshake in Handshake::ALL {
        for time in wrong_times() {
            rig.client_clock.set_wall(time);
            let client = rig.client_of(&node, handshake);
            let error = within(2, client.call(&rig.target(), "hello")).await;
            let error = error.unwrap_err();
            assert!(
                matches!(error, Error::NotDelivered(_)) && error.to_string().contains("clock"),
                "{handshake}: {error}"
            );
        }
        rig.client_clock.set_wall(TestClock::START);
        rig.call_once(&rig.client_of(&node, handshake), 10).await;
    }
}

/// The naps end after the server has dropped the connection, and after the ticket, the record and
/// the key have expired.
#[tokio::test(start_paused = true)]
async fn the_request_after_a_long_sleep_succeeds_once() {
    for &handshake in Handshake::ALL {
        let rig = Rig::new();
        let node = rig.echo(rig.server()).await;
        let client = rig.client_of(&node, handshake);
        rig.call_once(&client, 100).await;
        for nap in [60 * SECOND, 13 * HOUR, 25 * HOUR, 30 * 24 * HOUR] {
            rig.client_clock.suspend(nap);
            rig.server_clock.suspend(nap);
            // The server was awake, so it has tended its keys.
            sleep(3 * SECOND).await;
            within(2, rig.call_once(&client, 100)).await;
        }
    }
}
