//! The secret by which workers know each other.
//!
//! `kv_transfer_params` pass through proxies and may come from a client, and they name an address to connect to. So a
//! prefill worker signs its address, and a decode worker connects to no other.

use ring::hmac;
use ring::rand::{SystemRandom, generate};
use subtle::ConstantTimeEq;

const SIGNATURE_BYTES: usize = 16;
const RANDOM_BYTES: usize = 16;

pub(super) struct TransferKey(hmac::Key);

impl TransferKey {
    pub(super) fn new(secret: &str) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()))
    }

    /// A name for one life of the worker at this address. It ends with the signature, since vLLM's proxies pass
    /// `remote_engine_id` on, and may drop a field that they do not know.
    pub(super) fn new_engine_id(&self, host: &str, port: u16) -> String {
        self.engine_id(&random_id(), host, port)
    }

    pub(super) fn has_signed(&self, engine_id: &str, host: &str, port: u16) -> bool {
        let (life, _) = engine_id.split_once('-').unwrap_or_default();
        let expected = self.engine_id(life, host, port);
        expected.as_bytes().ct_eq(engine_id.as_bytes()).into()
    }

    /// What a decode worker shows a prefill worker in place of the secret. It is good for that one alone.
    pub(super) fn token_for(&self, engine_id: &str) -> String {
        self.sign(&["token", engine_id])
    }

    fn engine_id(&self, life: &str, host: &str, port: u16) -> String {
        let signature = self.sign(&["address", life, host, &port.to_string()]);
        format!("{life}-{signature}")
    }

    fn sign(&self, words: &[&str]) -> String {
        let message = serde_json::to_vec(words).expect("strings can be written");
        hex(&hmac::sign(&self.0, &message).as_ref()[..SIGNATURE_BYTES])
    }
}

/// A name that nobody can guess.
pub fn random_id() -> String {
    let bytes = generate::<[u8; RANDOM_BYTES]>(&SystemRandom::new());
    hex(&bytes.expect("the system has random numbers").expose())
}

pub(super) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_engine_id_is_good_only_for_its_own_address_and_key() {
        let key = TransferKey::new("secret");
        let id = key.new_engine_id("node1", 8000);
        assert!(key.has_signed(&id, "node1", 8000));
        assert!(!key.has_signed(&id, "node2", 8000));
        assert!(!key.has_signed(&id, "node1", 8001));
        assert!(!key.has_signed(&id, "node18", 0));
        assert!(!key.has_signed(&format!("0{id}"), "node1", 8000));
        assert!(!key.has_signed("", "node1", 8000));
        assert!(!TransferKey::new("other").has_signed(&id, "node1", 8000));
    }
}
