//! Both sides of the semi-static plug-in, with every kind of credential and scheme.
//!
//! A side that finishes must have met a credential that it trusts, under a scheme that it allows.

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use firstflight_fuzz::{
    Input,
    handshake::{End, check_peer},
    samples::{AUTHORITY, PERIOD, TRUST, dh_key},
    tally,
    world::{self, SERVER, USER},
};
use firstflight_testkit::{Setup, TestClock};
use optls::{
    CertifiedKey, Curve, Issuer, Role,
    tls::{Authentication, Client, Scheme, Server},
    x509::Signer,
};
use quinn_proto::Side;
use rustls::{
    RootCertStore, client::WebPkiServerVerifier, pki_types::UnixTime, time_provider::TimeProvider,
};

/// The first so many kinds of credential are good.
const GOOD: usize = 4;

static SIGNER: LazyLock<Signer> = LazyLock::new(|| signer(Role::Server));

/// By role, curve and kind.
static KEYS: LazyLock<[[[CertifiedKey; 8]; 2]; 2]> = LazyLock::new(|| {
    let roles = [(Role::Server, Role::Client), (Role::Client, Role::Server)];
    roles.map(|(role, other)| {
        [Curve::X25519, Curve::P256].map(|curve| {
            let key = dh_key(curve);
            let delegate = |issuer: Issuer, role| issuer.delegate(key.public_key(), role, *PERIOD);
            let certify = |authority: &Signer, role| {
                authority.certify(key.public_key(), &[Setup::SERVER_NAME], role, *PERIOD)
            };
            [
                certify(&AUTHORITY, role),
                delegate((&*SERVER).into(), role),
                delegate(world::credential(true).into(), role),
                delegate(signer(role).into(), role),
                certify(&AUTHORITY, other),
                certify(&Signer::root("root", &USER, *PERIOD).unwrap(), role),
                delegate((&*SERVER).into(), other),
                delegate((&*USER).into(), role),
            ]
            .map(|credential| CertifiedKey::new(credential.unwrap(), key.clone()).unwrap())
        })
    })
});

fn signer(role: Role) -> Signer {
    let signer = AUTHORITY.certify_signer(&USER, &[Setup::SERVER_NAME], role, *PERIOD);
    signer.unwrap()
}

#[derive(Debug)]
struct Start;

impl TimeProvider for Start {
    fn current_time(&self) -> Option<UnixTime> {
        let time = Duration::from_secs(TestClock::START.as_secs());
        Some(UnixTime::since_unix_epoch(time))
    }
}

pub(crate) fn run(input: &mut Input<'_>) {
    let [asks, has_key, signs, takes_signed, ..] = input.flags();
    let [(our_curve, ours), (their_curve, theirs)] =
        [(); 2].map(|()| (input.below(2), input.below(8)));
    let [offered, accepted] = [(); 2].map(|()| {
        let schemes = Scheme::ALL.into_iter().zip(input.flags());
        Vec::from_iter(schemes.filter_map(|(scheme, is_off)| (!is_off).then_some(scheme)))
    });
    let mut client = Client::builder(TRUST.clone()).with_schemes(offered.clone());
    let mut server =
        Server::builder(KEYS[0][their_curve][theirs].clone()).with_schemes(accepted.clone());
    if asks {
        server = server.with_client_auth(TRUST.clone(), None);
    }
    if has_key {
        client = client.with_key(KEYS[1][our_curve][ours].clone());
    }
    if signs {
        server = server.with_signed(SIGNER.resolver());
    }
    if takes_signed {
        let mut roots = RootCertStore::empty();
        roots.add(AUTHORITY.certificates()[0].clone()).unwrap();
        let stock = WebPkiServerVerifier::builder_with_provider(roots.into(), crate::provider());
        client = client.with_signed(stock.build().unwrap());
    }
    let (mut client, mut server) = (client.build(), server.build());
    client.rustls_mut().time_provider = Arc::new(Start);
    server.rustls_mut().time_provider = Arc::new(Start);
    let ([client, server], wire) = crate::connect(client.quic(), server.quic(), input);

    let is_common = |scheme: &Scheme| {
        let curve = [Curve::X25519, Curve::P256][their_curve];
        offered.contains(scheme) && accepted.contains(scheme) && scheme.curve() == curve
    };
    if wire.sent == wire.received && theirs < GOOD && !asks && offered.iter().any(is_common) {
        assert!(client.exporter().is_some() && server.exporter().is_some());
    }
    match review(&client) {
        Some(Some(how)) => assert!(theirs < GOOD && is_common(&how.server.unwrap())),
        Some(None) => assert!(signs && takes_signed),
        None => {}
    }
    if let Some(how) = review(&server) {
        assert_eq!(how.is_some(), asks);
        assert!(!asks || (has_key && ours < GOOD));
    }
}

/// If `end` has finished, what a peer that used a MAC proved.
fn review(end: &End) -> Option<Option<Authentication>> {
    if let Some(failure) = &end.failure {
        tally::count(&format!("plug-in {:?}", failure.code));
    }
    end.exporter()?;
    let how = end.session.peer_identity();
    let how = how.and_then(|how| Some(*how.downcast::<Authentication>().ok()?));
    if let Some(how) = &how {
        // One authority vouches for both sides here.
        check_peer(Side::Client, how.peer.as_ref().unwrap());
    }
    let scheme = how.as_ref().and_then(|how| how.server);
    tally::count(&format!("plug-in {:?} finished {scheme:?}", end.side));
    Some(how)
}
