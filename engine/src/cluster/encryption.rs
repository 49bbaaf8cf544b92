//! What keeps a connection to those who have the key, in the way of Noise's NNpsk0.
//!
//! Each end sends a new X25519 key, signed with the cluster's. Each direction then has an AES-GCM key from both, and
//! counts its messages, so that none can be read later with the cluster's key, changed, repeated or left out.

use std::num::NonZeroU32;

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use aws_lc_rs::agreement::{EphemeralPrivateKey, UnparsedPublicKey, X25519, agree_ephemeral};
use aws_lc_rs::{hkdf, hmac, pbkdf2, rand};

/// The key may be words that a person chose.
const ROUNDS: NonZeroU32 = NonZeroU32::new(100_000).expect("it is not 0");

/// A public key, and its signature.
pub type Hello = [[u8; 32]; 2];

pub struct Secret([u8; 32]);

/// One end's, until it has the other's hello.
pub struct Handshake<'a> {
    secret: &'a Secret,
    private: EphemeralPrivateKey,
    is_leader: bool,
    pub hello: Hello,
}

/// For one direction.
pub struct Cipher {
    key: LessSafeKey,
    count: u64,
}

impl Secret {
    pub fn of(key: &str) -> Self {
        let mut secret = [0; 32];
        pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, ROUNDS, b"moonwell cluster 1", key.as_bytes(), &mut secret);
        Self(secret)
    }

    fn signer(&self) -> hmac::Key {
        hmac::Key::new(hmac::HMAC_SHA256, &self.0)
    }

    /// A worker's hello answers a leader's, and signs that too.
    pub fn handshake(&self, answering: Option<&Hello>) -> Option<Handshake<'_>> {
        let private = EphemeralPrivateKey::generate(&X25519, &rand::SystemRandom::new()).ok()?;
        let public = private.compute_public_key().ok()?.as_ref().try_into().ok()?;
        let signature = hmac::sign(&self.signer(), &signed(&public, answering)).as_ref().try_into().ok()?;
        Some(Handshake { secret: self, private, is_leader: answering.is_none(), hello: [public, signature] })
    }
}

fn signed(public: &[u8; 32], answering: Option<&Hello>) -> Vec<u8> {
    [&public[..], answering.map_or(&[], |hello| &hello[0])].concat()
}

impl Handshake<'_> {
    /// For sending, and for receiving. `None` if the other end has another key.
    pub fn finish(self, [public, signature]: &Hello) -> Option<[Cipher; 2]> {
        let answering = self.is_leader.then_some(&self.hello);
        hmac::verify(&self.secret.signer(), &signed(public, answering), signature).ok()?;
        let salt = hkdf::Salt::new(hkdf::HKDF_SHA256, &self.secret.0);
        let theirs = UnparsedPublicKey::new(&X25519, public);
        let shared = agree_ephemeral(self.private, theirs, (), |shared| Ok(salt.extract(shared))).ok()?;
        let cipher = |from: &[u8], to: &[u8]| {
            Some(Cipher {
                key: LessSafeKey::new(UnboundKey::from(shared.expand(&[from, to], &AES_256_GCM).ok()?)),
                count: 0,
            })
        };
        Some([cipher(&self.hello[0], public)?, cipher(public, &self.hello[0])?])
    }
}

impl Cipher {
    fn nonce(&self) -> Nonce {
        Nonce::assume_unique_for_key(bytemuck::cast([0, self.count as u32, (self.count >> 32) as u32]))
    }

    pub fn seal(&mut self, mut message: Vec<u8>) -> Vec<u8> {
        self.key.seal_in_place_append_tag(self.nonce(), Aad::empty(), &mut message).expect("no message is that long");
        self.count += 1;
        message
    }

    /// `None` unless it is the other end's next.
    pub fn open(&mut self, mut sealed: Vec<u8>) -> Option<Vec<u8>> {
        let len = self.key.open_in_place(self.nonce(), Aad::empty(), &mut sealed).ok()?.len();
        self.count += 1;
        sealed.truncate(len);
        Some(sealed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn meet(leaders: &Secret, workers: &Secret) -> [Option<[Cipher; 2]>; 2] {
        let leader = leaders.handshake(None).unwrap();
        let worker = workers.handshake(Some(&leader.hello)).unwrap();
        let hellos = [leader.hello, worker.hello];
        [leader.finish(&hellos[1]), worker.finish(&hellos[0])]
    }

    #[test]
    fn only_the_other_ends_next_message_opens() {
        let (secret, other) = (Secret::of("one"), Secret::of("two"));
        assert!(meet(&secret, &other).iter().all(Option::is_none));
        let [[mut down, mut own], [_, mut receiver]] = meet(&secret, &secret).map(Option::unwrap);
        let [_, [_, mut later]] = meet(&secret, &secret).map(Option::unwrap);
        let [first, second] = [b"first", b"other"].map(|message| down.seal(message.into()));
        assert!(
            !first.starts_with(b"first") && own.open(first.clone()).is_none() && later.open(first.clone()).is_none()
        );
        let changed = [&[first[0] ^ 1], &first[1..]].concat();
        let opened = [&second, &changed, &first, &first, &second].map(|sealed| receiver.open(sealed.clone()));
        assert_eq!(opened, [None, None, Some(b"first".into()), None, Some(b"other".into())]);
    }
}
