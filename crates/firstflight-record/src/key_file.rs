//! The formats of a private key file.
//!
//! PKCS#8 (PEM or DER, version 1 or 2) and unencrypted OpenSSH keys are read. PKCS#8 version 1 is
//! written, because OpenSSL 3.0 rejects version 2. Any other file gets an error that says what it is.

use ed25519_dalek::SigningKey;
use ed25519_dalek::pkcs8::{ALGORITHM_OID, KeypairBytes};
use pkcs8::{EncodePrivateKey, LineEnding, PrivateKeyInfoRef};
use zeroize::{Zeroize, Zeroizing};

use crate::Id;
use crate::armor::{self, Block};
use crate::file::{TextError, decode_text};

const PUBLIC_HALF: &str = "this is the public half; give the private key file";
const DAMAGED: &str = "the key is damaged";
const MISMATCH: &str = "the key is damaged: its public half does not match its private half";

pub(crate) fn encode(key: &SigningKey) -> Zeroizing<String> {
    let mut version_1 = KeypairBytes {
        secret_key: key.to_bytes(),
        public_key: None,
    };
    let pem = version_1.to_pkcs8_pem(LineEnding::LF);
    version_1.secret_key.zeroize();
    pem.expect("a key of fixed size always encodes")
}

pub(crate) fn decode(bytes: &[u8]) -> Result<SigningKey, TextError> {
    if PrivateKeyInfoRef::try_from(bytes).is_ok() {
        return from_pkcs8(bytes).map_err(TextError::new);
    }
    let text = decode_text(bytes);
    let (keys, others): (Vec<_>, Vec<_>) = armor::blocks(&text)?
        .into_iter()
        .partition(|block| block.label.ends_with("PRIVATE KEY"));
    match (&keys[..], others.first()) {
        ([key], _) => from_block(key),
        ([_, second, ..], _) => Err(second.error("this is a second private key; keep only one")),
        ([], Some(other)) if other.label.ends_with("PUBLIC KEY") => Err(other.error(PUBLIC_HALF)),
        ([], Some(other)) => Err(other.error(format!(
            "this is a {}, not a private key",
            other.label.to_lowercase()
        ))),
        ([], None) => Err(without_block(&text)),
    }
}

fn from_block(block: &Block<'_>) -> Result<SigningKey, TextError> {
    match block.label {
        "PRIVATE KEY" => from_pkcs8(&block.decode()?),
        "OPENSSH PRIVATE KEY" => from_openssh(&block.decode()?),
        "ENCRYPTED PRIVATE KEY" => Err(encrypted("openssl pkey -in FILE -out COPY")),
        "RSA PRIVATE KEY" => Err(wrong_kind("an RSA")),
        "EC PRIVATE KEY" => Err(wrong_kind("an ECDSA")),
        "DSA PRIVATE KEY" => Err(wrong_kind("a DSA")),
        _ => Err(wrong_kind("another kind of")),
    }
    .map_err(|cause| block.error(cause))
}

fn from_pkcs8(der: &[u8]) -> Result<SigningKey, String> {
    let info = PrivateKeyInfoRef::try_from(der).map_err(|_| DAMAGED)?;
    if info.algorithm.oid != ALGORITHM_OID {
        return Err(wrong_kind(match &*info.algorithm.oid.to_string() {
            "1.2.840.113549.1.1.1" | "1.2.840.113549.1.1.10" => "an RSA",
            "1.2.840.10045.2.1" => "an ECDSA",
            "1.2.840.10040.4.1" => "a DSA",
            "1.3.101.110" => "an X25519",
            "1.3.101.111" => "an X448",
            "1.3.101.113" => "an Ed448",
            _ => "another kind of",
        }));
    }
    let mut pair = KeypairBytes::try_from(info).map_err(|_| DAMAGED)?;
    let key = SigningKey::try_from(&pair);
    pair.secret_key.zeroize();
    key.map_err(|_| MISMATCH.to_owned())
}

fn from_openssh(bytes: &[u8]) -> Result<SigningKey, String> {
    // The name of the algorithm precedes the key. It is found here, since the parser is built
    // without support for other algorithms and would only call them unknown.
    let header = &bytes[..bytes.len().min(128)];
    for (name, kind) in [
        ("ssh-rsa", "an RSA"),
        ("ssh-dss", "a DSA"),
        ("ecdsa-sha2-", "an ECDSA"),
        ("sk-ssh-ed25519", "a handle to a hardware"),
    ] {
        if header.windows(name.len()).any(|at| at == name.as_bytes()) {
            return Err(wrong_kind(kind));
        }
    }
    let file = ssh_key::PrivateKey::from_bytes(bytes).map_err(|_| DAMAGED)?;
    if file.is_encrypted() {
        return Err(encrypted("cp FILE COPY && ssh-keygen -p -N '' -f COPY"));
    }
    let pair = file.key_data().ed25519();
    let pair = pair.ok_or_else(|| wrong_kind("another kind of"))?;
    SigningKey::from_keypair_bytes(&Zeroizing::new(pair.to_bytes())).map_err(|_| MISMATCH.into())
}

fn without_block(text: &str) -> TextError {
    for (index, line) in text.lines().enumerate() {
        let word = line.split_whitespace().next().unwrap_or_default();
        let cause = if word.starts_with("ssh-") || word.starts_with("ecdsa-sha2-") {
            PUBLIC_HALF
        } else if word.parse::<Id>().is_ok() {
            "this is an id, which is the public half; give the private key file"
        } else if word.starts_with("PuTTY-User-Key-File") {
            "this is a PuTTY key; export it from PuTTYgen as an OpenSSH key"
        } else {
            continue;
        };
        return TextError::at(index + 1, cause);
    }
    armor::missing(text, "PRIVATE KEY")
}

fn wrong_kind(kind: &str) -> String {
    format!("this is {kind} key; make an Ed25519 key with `firstflight keygen`")
}

fn encrypted(command: &str) -> String {
    format!("the key is encrypted; make a copy with no passphrase: `{command}`")
}
