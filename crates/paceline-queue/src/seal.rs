//! Encrypts stored credentials, and signs message ids, with keys derived from one secret.
//!
//! A queued message has to keep its caller's headers until it is sent. The headers are sealed with authenticated
//! encryption, with the account as associated data, so a copy of the store reveals no credential and a sealed value
//! opens for no other account.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use http::{HeaderMap, HeaderName, HeaderValue};
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use ring::hmac;
use ring::rand::{SystemRandom, generate};

use crate::message::Seq;

const SALT: usize = 16;
const NONCE: usize = 12;

/// The key to a store.
///
/// A sealed value is `salt | nonce | AES-256-GCM`. Each process derives a key of its own from a random salt, and uses a
/// counter for its nonces, so that no nonce repeats under one key however many messages there are.
pub struct Secret {
    root: hmac::Key,
    salt: [u8; SALT],
    key: LessSafeKey,
    nonces: AtomicU64,
}

impl Secret {
    /// The fewest characters in a secret.
    pub const MIN_LENGTH: usize = 32;

    /// Derives the keys from a secret's text. Returns `None` if the text is too short.
    pub fn new(text: &str) -> Option<Self> {
        if text.chars().count() < Self::MIN_LENGTH {
            return None;
        }
        let root = hmac::Key::new(hmac::HMAC_SHA256, text.as_bytes());
        let salt = random();
        Some(Self { key: cipher(&root, &salt), root, salt, nonces: 0.into() })
    }

    /// Returns the text of a new random secret.
    pub fn generate() -> String {
        hex::encode([random(), random()].concat())
    }

    /// Returns the key check value, which a store keeps in order to recognise its secret.
    pub fn check(&self) -> Vec<u8> {
        derive(&self.root, b"check", b"").as_ref().into()
    }

    /// Seals `plain` so that it opens only for the same account.
    fn seal(&self, account: &str, plain: &[u8]) -> Vec<u8> {
        let mut nonce = [0; NONCE];
        nonce[4..].copy_from_slice(&self.nonces.fetch_add(1, Relaxed).to_be_bytes());
        let mut sealed = [&self.salt[..], &nonce, plain].concat();
        let tag = self.key.seal_in_place_separate_tag(
            Nonce::assume_unique_for_key(nonce),
            Aad::from(account),
            &mut sealed[SALT + NONCE..],
        );
        sealed.extend_from_slice(tag.expect("it is far below the cipher's limit").as_ref());
        sealed
    }

    /// Opens a sealed value. Returns `None` if the value is damaged, or was sealed for another account or secret.
    fn open(&self, account: &str, sealed: &[u8]) -> Option<Vec<u8>> {
        let (salt, rest) = sealed.split_first_chunk::<SALT>()?;
        let (nonce, rest) = rest.split_first_chunk::<NONCE>()?;
        let other_process_key = (*salt != self.salt).then(|| cipher(&self.root, salt));
        let key = other_process_key.as_ref().unwrap_or(&self.key);
        let mut plain = rest.to_vec();
        let length =
            key.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(account), &mut plain).ok()?.len();
        plain.truncate(length);
        Some(plain)
    }

    /// Seals headers together with some other bytes: a request's query, or a response's status and body.
    pub fn seal_headers(&self, account: &str, other: Option<&[u8]>, headers: &HeaderMap) -> Vec<u8> {
        let headers: Vec<(&str, &[u8])> =
            headers.iter().map(|(name, value)| (name.as_str(), value.as_bytes())).collect();
        let plain = postcard::to_extend(&(other, headers), Vec::with_capacity(512)).expect("bytes always serialise");
        self.seal(account, &plain)
    }

    /// Returns what [`Secret::seal_headers`] was given, or `None` if the value does not open.
    pub fn open_headers(&self, account: &str, sealed: &[u8]) -> Option<(Option<Vec<u8>>, HeaderMap)> {
        type Plain<'p> = (Option<&'p [u8]>, Vec<(&'p str, &'p [u8])>);
        let plain = self.open(account, sealed)?;
        let (other, headers): Plain = postcard::from_bytes(&plain).ok()?;
        let header = |(name, value): (&str, &[u8])| {
            Some((HeaderName::try_from(name).ok()?, HeaderValue::from_bytes(value).ok()?))
        };
        Some((other.map(Into::into), headers.into_iter().map(header).collect::<Option<_>>()?))
    }

    /// Returns a message's public id: its number, followed by a MAC that makes the id unguessable.
    pub fn id(&self, seq: Seq) -> String {
        let number = seq.to_be_bytes();
        hex::encode([&number, &derive(&self.root, b"id", &number).as_ref()[..8]].concat())
    }

    /// Returns the message's number from an id, if the id's MAC is valid.
    pub fn seq(&self, id: &str) -> Option<Seq> {
        let seq = Seq::from_str_radix(id.get(..16)?, 16).ok()?;
        constant_time_eq::constant_time_eq(self.id(seq).as_bytes(), id.to_ascii_lowercase().as_bytes()).then_some(seq)
    }
}

fn random() -> [u8; SALT] {
    generate(&SystemRandom::new()).expect("the system has randomness").expose()
}

/// Computes an HMAC of `input`. Different purposes give independent results.
fn derive(root: &hmac::Key, purpose: &[u8], input: &[u8]) -> hmac::Tag {
    let mut context = hmac::Context::with_key(root);
    context.update(purpose);
    context.update(b"/");
    context.update(input);
    context.sign()
}

/// Derives the encryption key of the process that chose `salt`.
fn cipher(root: &hmac::Key, salt: &[u8; SALT]) -> LessSafeKey {
    LessSafeKey::new(UnboundKey::new(&AES_256_GCM, derive(root, b"seal", salt).as_ref()).expect("it has 32 bytes"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn secret(letter: &str) -> Secret {
        Secret::new(&letter.repeat(32)).unwrap()
    }

    #[test]
    fn a_seal_opens_in_a_later_process_for_the_same_account_and_secret_alone() {
        let sealed = secret("a").seal("acme", b"key");
        let later = secret("a");
        assert_eq!(later.open("acme", &sealed).unwrap(), b"key");
        assert_eq!(later.open("globex", &sealed), None);
        assert_eq!(secret("b").open("acme", &sealed), None);
        assert_eq!(later.open("acme", &sealed[1..]), None);
    }

    #[test]
    fn an_id_is_valid_in_a_later_process_with_the_same_secret_alone() {
        let id = secret("a").id(7);
        assert_eq!(secret("a").seq(&id), Some(7));
        assert_eq!(secret("b").seq(&id), None);
        assert_eq!(secret("a").seq("7"), None);
    }
}
