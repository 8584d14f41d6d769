//! Who may speak for a service: delegated nodes, keys behind a signer, and certificates for names.

use std::{
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use firstflight::{
    Cause, Credential, EarlyStatus, Error, Handshake, Id, Identity,
    record::{Delegation, Roots, SignError, Signature, Signer, load_certificates},
    session::{Clock, ErrorKind, UnixTime},
};

use crate::{
    assert_fails,
    service::{NAME, Service, published},
    world::{SERVER, World, address, pause},
};

const HOUR: Duration = Duration::from_secs(3600);

/// Like a hardware module, it signs and gives nothing else away.
#[derive(Debug)]
struct SignOnly(Identity, AtomicUsize);

impl Signer for SignOnly {
    fn id(&self) -> Id {
        self.0.id()
    }

    fn sign(&self, message: &[u8]) -> Result<Signature, SignError> {
        self.1.fetch_add(1, Ordering::Relaxed);
        Signer::sign(&self.0, message)
    }
}

/// What a client with the node's record gets from each handshake.
async fn outcomes(world: &World, record: &firstflight::Record) -> Vec<Result<(), Error>> {
    let mut outcomes = Vec::new();
    for &handshake in Handshake::ALL {
        let client = world.client().handshake(handshake).record(record.clone());
        outcomes.push(world.call(&client.build().unwrap(), "hi").await.map(drop));
    }
    outcomes
}

#[tokio::test(start_paused = true)]
async fn a_signer_that_only_signs_serves_the_handshakes_that_need_no_more() {
    let world = World::new();
    let signer = Arc::new(SignOnly(world.identity.clone(), AtomicUsize::new(0)));
    let node = world
        .start(world.server_for(Credential::new(signer.clone())))
        .await;
    let record = node.server.record().await;
    let first = world.call(&world.client_with(record.clone()), "hi").await;
    assert_eq!(first.unwrap(), (1, EarlyStatus::Accepted));

    for (handshake, outcome) in Handshake::ALL.iter().zip(outcomes(&world, &record).await) {
        match handshake {
            Handshake::Noise | Handshake::Minimalt => {
                assert_fails!(outcome, Error::NotDelivered(Cause::Unsupported(_)));
            }
            _ => outcome.unwrap(),
        }
    }
    assert!(signer.1.load(Ordering::Relaxed) > 0);
}

#[tokio::test(start_paused = true)]
async fn a_signer_that_delegates_signs_once_and_its_node_serves_every_handshake() {
    let (world, key) = (World::new(), Identity::from_seed(&[2; 32]));
    let (signer, now) = (
        SignOnly(world.identity.clone(), AtomicUsize::new(0)),
        world.clock.wall(),
    );
    let delegation = Delegation::issue(&signer, key.id(), now, now + HOUR).unwrap();
    let credential = Credential::from(key).with_delegation(delegation).unwrap();
    let node = world.start(world.server_for(credential)).await;
    for outcome in outcomes(&world, &node.server.record().await).await {
        outcome.unwrap();
    }
    assert_eq!(signer.1.load(Ordering::Relaxed), 1);
}

#[tokio::test(start_paused = true)]
async fn an_expired_delegation_is_named_and_a_renewal_needs_no_restart() {
    let (world, key) = (World::new(), Identity::from_seed(&[2; 32]));
    let issue = |length| {
        let now = world.clock.wall();
        Delegation::issue(&world.identity, key.id(), now, now + length).unwrap()
    };
    let credential = Credential::from(key.clone())
        .with_delegation(issue(HOUR / 60))
        .unwrap();
    let node = world.start(world.server_for(credential.clone())).await;
    let old = node.server.record().await;

    pause(90).await;
    for (handshake, outcome) in Handshake::ALL.iter().zip(outcomes(&world, &old).await) {
        let text = outcome.unwrap_err().to_string().to_lowercase();
        assert!(text.starts_with("not delivered"), "{handshake}: {text}");
        assert!(text.contains("expired"), "{handshake}: {text}");
    }

    credential.renew(issue(HOUR)).unwrap();
    pause(5).await;
    let new = node.server.record().await;
    for outcome in outcomes(&world, &new).await {
        outcome.unwrap();
    }
    let first = world.call(&world.client_with(new), "hi").await;
    assert_eq!(first.unwrap(), (1, EarlyStatus::Accepted));
}

fn fixture(name: &str) -> PathBuf {
    let folder = "crates/firstflight-dns/tests/fixtures";
    [env!("CARGO_MANIFEST_DIR"), folder, name].iter().collect()
}

/// A node whose certificate is for [`NAME`], at a time when that is valid.
async fn certified(service: &Service) -> crate::world::Node {
    service
        .world
        .clock
        .set_wall(UnixTime::from_secs(1_800_000_000));
    let credential = Credential::from(Identity::load(fixture("ed25519.pem")).unwrap())
        .with_certificates(load_certificates(fixture("chain.pem")).unwrap());
    let zone = service
        .dns
        .publisher(NAME)
        .unwrap()
        .with_env(service.world.env());
    let builder = service.world.server_for(credential.unwrap()).publish(zone);
    let node = service.world.start(builder).await;
    published(&node.server).await;
    node
}

#[tokio::test]
async fn a_certificate_binds_a_bare_name() {
    let service = Service::new().await;
    let node = certified(&service).await;
    let builder = service
        .builder()
        .roots(Roots::load(fixture("root.pem")).unwrap());
    let (client, target) = (builder.build().unwrap(), NAME.parse().unwrap());
    let response = client.request(&target, "hello").send().await.unwrap();
    assert_eq!(response.early, EarlyStatus::Accepted);
    let connection = client.connect(&target).await.unwrap();
    connection.established().await.unwrap();
    assert_eq!(connection.peer(), Some(node.server.id()));
}

#[tokio::test]
async fn a_record_given_by_hand_serves_the_name_in_its_certificate() {
    let service = Service::new().await;
    let node = certified(&service).await;
    node.server.withdraw().await.unwrap();
    service.dns.add_address(NAME, address(SERVER).ip());
    let builder = service
        .builder()
        .roots(Roots::load(fixture("root.pem")).unwrap());
    let client = builder.record(node.server.record().await).build().unwrap();
    let response = client.request(&NAME.parse().unwrap(), "hello").send().await;
    assert_eq!(response.unwrap().early, EarlyStatus::Accepted);
}

#[tokio::test]
async fn another_name_or_other_roots_get_no_request() {
    let service = Service::new().await;
    let _node = certified(&service).await;
    service.dns.add_address(NAME, address(SERVER).ip());
    service.dns.add_alias("other.example.test", NAME);
    for (name, roots) in [(NAME, "other-root.pem"), ("other.example.test", "root.pem")] {
        let builder = service
            .builder()
            .roots(Roots::load(fixture(roots)).unwrap());
        assert_fails!(
            builder.build().unwrap().call(&name.parse().unwrap(), "secret").await,
            Error::NotDelivered(Cause::Handshake(error))
                if matches!(error.kind(), ErrorKind::WrongServer | ErrorKind::BadCredential)
        );
    }
    assert_fails!(
        service.client().call(&NAME.parse().unwrap(), "secret").await,
        Error::NotDelivered(cause) if cause.to_string().contains("root")
    );
    assert!(service.world.delivered().is_empty());
}
