//! P-256, from graviola where it can be used and from RustCrypto elsewhere. Both refuse a scalar
//! that is out of range and a point that is not on the curve. ring cannot use a key twice.

use firstflight_session::Secret;

pub(super) fn public_key(key: &Secret) -> Option<[u8; 65]> {
    #[cfg(all(
        feature = "fast-x25519",
        any(target_arch = "x86_64", target_arch = "aarch64")
    ))]
    if graviola::util::is_cpu_supported() {
        let key = graviola::key_agreement::p256::StaticPrivateKey::from_bytes(key.expose());
        return Some(key.ok()?.public_key_uncompressed());
    }
    portable::public_key(key)
}

pub(super) fn agree(key: &Secret, peer: &[u8; 65]) -> Option<Secret> {
    #[cfg(all(
        feature = "fast-x25519",
        any(target_arch = "x86_64", target_arch = "aarch64")
    ))]
    if graviola::util::is_cpu_supported() {
        use graviola::key_agreement::p256::{PublicKey, StaticPrivateKey};
        let peer = PublicKey::from_x962_uncompressed(peer).ok()?;
        let shared = StaticPrivateKey::from_bytes(key.expose())
            .ok()?
            .diffie_hellman(&peer);
        return Some(Secret::new(shared.ok()?.0));
    }
    portable::agree(key, peer)
}

mod portable {
    use p256::elliptic_curve::sec1::ToSec1Point;
    use p256::{PublicKey, SecretKey, ecdh};

    use super::Secret;

    pub(super) fn public_key(key: &Secret) -> Option<[u8; 65]> {
        let key = SecretKey::from_slice(key.expose()).ok()?.public_key();
        key.to_sec1_point(false).as_bytes().try_into().ok()
    }

    pub(super) fn agree(key: &Secret, peer: &[u8; 65]) -> Option<Secret> {
        let key = SecretKey::from_slice(key.expose()).ok()?;
        let peer = PublicKey::from_sec1_bytes(peer).ok()?;
        let shared = ecdh::diffie_hellman(key.to_nonzero_scalar(), peer.as_affine());
        Some(Secret::filled_by(|bytes| {
            bytes.copy_from_slice(shared.raw_secret_bytes())
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_selected_code_matches_the_portable_code() {
        let peer = public_key(&Secret::new([9; 32])).unwrap();
        let mut off_curve = peer;
        off_curve[64] ^= 1;
        for byte in [0, 1, 0x7f, 0xfe, 0xff] {
            let key = Secret::new([byte; 32]);
            assert_eq!(public_key(&key).is_some(), byte != 0 && byte != 0xff);
            assert_eq!(public_key(&key), portable::public_key(&key));
            assert_eq!(agree(&key, &peer), portable::agree(&key, &peer));
            assert_eq!(
                (agree(&key, &off_curve), portable::agree(&key, &off_curve)),
                (None, None)
            );
        }
    }
}
