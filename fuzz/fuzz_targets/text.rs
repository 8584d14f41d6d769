//! What people type and paste: ids, targets, lists, keys, TSIG key files, and the parts in DNS.

#![no_main]

/// The DNS crate keeps its layout private, and the module needs nothing of it but [`Txt`].
#[allow(dead_code)]
#[path = "../../crates/firstflight-dns/src/layout.rs"]
mod layout;

use std::{fmt::Debug, str::FromStr};

use firstflight_dns::{TsigKey, Txt};
use firstflight_fuzz::{
    Input, fixture,
    samples::{RECORDS, edited_pem},
    tally::parsed,
    world::{SERVER, USER},
};
use firstflight_record::{AllowList, Id, Identity, Target, armor, file::decode_text};
use minimalt::directory::Names;

use self::layout::Entry;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let input = &mut Input(bytes);
    input.pick(&[id, target, lists, identity, noise_keys, tsig_key, dns_parts])(input);
});

fn text(sample: impl AsRef<[u8]>, input: &mut Input<'_>) -> String {
    decode_text(&input.edited(sample.as_ref())).to_string()
}

/// Whatever parses must print as something that parses to the same.
fn round_trip<T>(what: &str, text: &str)
where
    T: FromStr<Err: ToString> + ToString + PartialEq + Debug,
{
    if let Some(value) = parsed(what, text.parse::<T>()) {
        assert_eq!(value.to_string().parse().ok(), Some(value), "{text:?}");
    }
}

fn id(input: &mut Input<'_>) {
    round_trip::<Id>("id", &text(SERVER.id().to_string(), input));
    if let Ok(id) = Id::from_bytes(std::array::from_fn(|_| input.u8())) {
        assert_eq!(id.to_string().parse().ok(), Some(id));
    }
}

fn target(input: &mut Input<'_>) {
    let (one, two) = (SERVER.id(), USER.id());
    let samples = [
        format!("{one}@example.net:4433"),
        format!("{one},{two}@192.0.2.1:1"),
        format!("{one}@[fe80::1%2]:443"),
        format!("{one}@example.net"),
        "example.net".into(),
    ];
    round_trip::<Target>("target", &text(input.pick::<String>(&samples), input));
}

fn lists(input: &mut Input<'_>) {
    let (one, two) = (SERVER.id(), USER.id());
    let ssh = String::from_utf8_lossy(fixture!("firstflight-record", "openssh.pub"));
    let sample = input
        .pick(&[format!("# all\n{one} a\r\n{two}\n"), ssh.into()])
        .clone();
    if let Some(list) = parsed("allow list", AllowList::parse(&text(sample, input))) {
        let lines: String = list.iter().map(|id| format!("{id}\n")).collect();
        assert_eq!(AllowList::parse(&lines).unwrap().len(), list.len());
    }
    let sample = fixture!("minimalt", "names.txt");
    if let Some(names) = parsed("names", Names::parse(&text(sample, input))) {
        let lines: String = names
            .iter()
            .map(|(name, id)| format!("{name} {id}\n"))
            .collect();
        let again = Names::parse(&lines).unwrap();
        assert!(names.iter().all(|(name, id)| again.get(name) == Some(id)));
    }
}

fn identity(input: &mut Input<'_>) {
    let samples = [
        fixture!("firstflight-record", "ed25519.pem"),
        fixture!("firstflight-record", "encrypted.pem"),
        fixture!("firstflight-record", "openssh"),
        fixture!("firstflight-record", "openssh-encrypted"),
        fixture!("firstflight-record", "openssh.pub"),
        fixture!("firstflight-record", "p256.pem"),
        fixture!("firstflight-record", "public.pem"),
    ];
    let file = edited_pem(input.pick::<&[u8]>(&samples), input);
    if let Some(identity) = parsed("identity", Identity::parse(&file)) {
        assert_eq!(
            Identity::parse(identity.to_pem().as_bytes()).unwrap().id(),
            identity.id()
        );
    }
    for block in armor::blocks(&decode_text(&file)).unwrap_or_default() {
        if let Some(bytes) = parsed("block", block.decode()) {
            let pem = armor::encode(block.label, &bytes);
            assert_eq!(armor::blocks(&pem).unwrap()[0].decode().unwrap(), bytes);
        }
    }
}

fn noise_keys(input: &mut Input<'_>) {
    let sample = noise_quic::PrivateKey::from_bytes(&[9; 32])
        .unwrap()
        .to_base64();
    let text = text(&*sample, input);
    round_trip::<noise_quic::PublicKey>("noise public key", &text);
    if let Some(key) = parsed("noise private key", text.parse::<noise_quic::PrivateKey>()) {
        let again: noise_quic::PrivateKey = key.to_base64().parse().unwrap();
        assert_eq!(again.public_key(), key.public_key());
    }
}

fn tsig_key(input: &mut Input<'_>) {
    let samples = [
        fixture!("firstflight-dns", "keymgr.key"),
        fixture!("firstflight-dns", "tsig-keygen.key"),
        b"hmac-sha256:name.example:c2VjcmV0IHNlY3JldCBzZWNyZXQ=",
    ];
    if let Some(key) = parsed(
        "TSIG key",
        TsigKey::parse(&text(input.pick::<&[u8]>(&samples), input)),
    ) {
        assert!(!key.name().is_empty());
    }
}

fn dns_parts(input: &mut Input<'_>) {
    let record = &input.pick(&*RECORDS).0;
    let mut texts: Vec<_> = layout::split(record).iter().map(Entry::to_string).collect();
    texts.push("ff1 index 2 oAE".into());
    let at = input.below(texts.len());
    texts[at] = text(&texts[at], input);
    let parse = |text: &String| Vec::from_iter(Entry::parse(&Txt::new(text)));
    let entries: Vec<_> = texts.iter().map(parse).collect();
    for printed in entries[at].iter().map(Entry::to_string) {
        assert_eq!(parse(&printed)[0].to_string(), printed);
    }
    let head = entries[0].first().and_then(Entry::head);
    let joined = head.and_then(|head| layout::join(head, &entries[1..]));
    if let Some(bytes) = parsed("parts joined", joined.ok_or("incomplete")) {
        assert_eq!(firstflight_record::RecordId::of(&bytes), record.record_id());
    }
}
