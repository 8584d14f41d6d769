//! `optls`: what it issues is what the library accepts.

use std::time::Duration;

use firstflight::Identity;
use optls::{CertifiedKey, Period, x509::Signer};

use crate::support::*;

fn home_with_key(flags: &str) -> Home {
    let home = Home::new();
    home.write(
        "dh.pub",
        home.run(&format!("optls keygen dh.key {flags}"))
            .exits(0)
            .stdout,
    );
    assert_eq!(
        home.run("optls public dh.key").exits(0).text(),
        home.read("dh.pub")
    );
    home
}

fn period(home: &Home) -> Period {
    let key = CertifiedKey::load(home.path("issued"), home.path("dh.key")).unwrap();
    key.credential().period().unwrap()
}

#[test]
fn a_delegation_is_issued_verified_and_renewed_by_its_issuer_alone() {
    let home = home_with_key("");
    let stranger = home.keygen("stranger");
    let issue = "optls issue dh.pub --key server.key --out issued --valid-for";
    home.run(&format!("{issue} 8d")).exits(2);
    home.run(&format!("{issue} 1h")).exits(0);
    let first = period(&home);
    assert_eq!(
        first.not_after().since(first.not_before()),
        Duration::from_secs(3600)
    );

    assert!(
        home.run("optls show issued")
            .exits(0)
            .text()
            .contains("verified  no")
    );
    let verify = format!("optls show issued --id {}", home.id);
    assert!(home.run(&verify).exits(0).text().contains("verified  yes"));
    home.run(&format!("{verify} --client")).exits(2);
    home.run(&format!("optls show issued --id {stranger}"))
        .exits(2);

    home.run("optls renew issued --key stranger")
        .exits(2)
        .says("this issuer");
    home.run("optls renew issued --key server.key --valid-for 7d")
        .exits(0);
    assert!(period(&home).not_after() > first.not_after());
    home.run(&verify).exits(0);
}

#[test]
fn a_certificate_is_issued_verified_and_renewed() {
    for curve in ["", "--p256"] {
        let home = home_with_key(curve);
        let year = Period::from_now(Duration::from_secs(365 * 86_400));
        let root = Signer::root(
            "Root",
            &Identity::load(home.path("server.key")).unwrap(),
            year,
        );
        root.unwrap()
            .save_certificates(home.path("ca.pem"))
            .unwrap();
        let authority = "--key server.key --certificate ca.pem";
        home.run(&format!(
            "optls issue dh.pub {authority} --name a.test --out issued"
        ))
        .exits(0);
        let first = period(&home);
        home.run("optls renew issued --key server.key")
            .exits(2)
            .says("--certificate");
        home.run(&format!("optls renew issued {authority} --valid-for 90d"))
            .exits(0);
        assert!(period(&home).not_after() > first.not_after());
        home.run("optls show issued --roots ca.pem --name a.test")
            .exits(0);
        home.run("optls show issued --roots ca.pem --name b.test")
            .exits(2);
    }
}

#[test]
fn nothing_but_a_credential_is_replaced() {
    let home = home_with_key("");
    home.run("optls issue dh.pub --key server.key --out issued")
        .exits(0);
    home.write("both", home.read("issued") + &home.read("dh.key"));
    for name in ["server.key", "dh.key", "dh.pub", "both"] {
        let before = home.read(name);
        home.run(&format!("optls issue dh.pub --key server.key --out {name}"))
            .exits(2);
        home.run(&format!("optls renew {name} --key server.key"))
            .exits(2);
        assert_eq!(home.read(name), before);
    }
    home.run("optls keygen dh.key").exits(2);
}
