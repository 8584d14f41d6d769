//! Counts round trips to a resolver without a clock.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;

use firstflight_dns::{Found, Resolver};
use firstflight_record::Target;
use firstflight_session::{Env, SystemClock};
use firstflight_testkit::SeededRandom;
use hickory_proto::op::Message;
use tokio::net::UdpSocket;

use super::patient;

/// Looks `target` up through a relay that has no TCP, and answers in rounds.
///
/// A round is answered only when all of its questions have been asked, so a lookup that waits for one
/// answer before it asks for another never ends. After the last round nothing is answered.
pub(super) async fn lookup_in_rounds(
    upstream: SocketAddr,
    target: &Target,
    rounds: &[usize],
) -> Found {
    let front = UdpSocket::bind("127.0.0.1:0").await.unwrap();
    let resolver = patient(Resolver::new([front.local_addr().unwrap()]).unwrap()).with_env(
        Env::new(Arc::new(SystemClock), Arc::new(SeededRandom::new(1))),
    );
    let relay = async {
        let (mut buffer, mut answered) = ([0; 2000], BTreeSet::new());
        for questions in rounds {
            let mut held = BTreeMap::new();
            while held.len() < *questions {
                let (len, client) = front.recv_from(&mut buffer).await.unwrap();
                let question = Message::from_vec(&buffer[..len]).unwrap().queries[0].to_string();
                if answered.insert(question.clone()) {
                    held.insert(question, (buffer[..len].to_vec(), client));
                }
            }
            for (request, client) in held.into_values() {
                let back = UdpSocket::bind("127.0.0.1:0").await.unwrap();
                back.send_to(&request, upstream).await.unwrap();
                let len = back.recv(&mut buffer).await.unwrap();
                assert!(len <= 1232, "{len}");
                front.send_to(&buffer[..len], client).await.unwrap();
            }
        }
        std::future::pending().await
    };
    let found = tokio::select! {
        found = resolver.lookup(target) => found.unwrap(),
        never = relay => never,
    };
    assert!(found.problems().is_empty(), "{found:#?}");
    found
}
