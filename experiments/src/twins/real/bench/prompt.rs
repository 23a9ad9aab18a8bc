//! Made-up prompts for a workload's requests, which have only lengths.

use serde::Serialize;
use twinfer_engine::{Submission, Transcript};
use twinfer_model::ModelSpec;
use twinfer_scheduler::{Arrival, BlockHash};

use super::answer::Output;
use super::chat::{Chats, Message};

/// The field of a request's body that has its prompt. As a `Value`, each token id would take 72 bytes.
#[derive(Serialize)]
pub(super) enum Prompt {
    #[serde(rename = "prompt")]
    TokenIds(Vec<u32>),
    #[serde(rename = "messages")]
    Chat(Vec<Message>),
}

impl Prompt {
    /// Below `/v1`.
    pub(super) fn route(&self) -> &'static str {
        match self {
            Self::TokenIds(_) => "completions",
            Self::Chat(_) => "chat/completions",
        }
    }
}

/// Makes the prompts of one run, which agree where the workload's do and quote the answers so far.
pub(super) enum Prompts {
    TokenIds {
        vocab: usize,
        salt: BlockHash,
        transcript: Transcript,
    },
    Chats(Chats),
}

impl Prompts {
    pub(super) fn new(model: &ModelSpec, salt: BlockHash, is_chat: bool) -> Self {
        if is_chat {
            return Self::Chats(Chats::new(model.vision, salt));
        }
        Self::TokenIds {
            vocab: model.vocab,
            salt,
            transcript: Transcript::default(),
        }
    }

    pub(super) fn begin(&mut self, arrival: &Arrival) -> Prompt {
        match self {
            Self::Chats(chats) => Prompt::Chat(chats.messages(arrival)),
            Self::TokenIds {
                vocab,
                salt,
                transcript,
            } => {
                let mut ids = made_up_ids(arrival, *vocab, *salt);
                transcript.begin(arrival, &mut ids);
                Prompt::TokenIds(ids)
            }
        }
    }

    /// `output` stands for `output_len` tokens of the workload. Both are empty after a failure.
    pub(super) fn finish(&mut self, arrival: &Arrival, output: Output, output_len: u32) {
        match self {
            Self::Chats(chats) => chats.add_answer(arrival, output.text, output_len),
            Self::TokenIds { transcript, .. } => {
                transcript.add_answer(arrival.request.id, &output.token_ids);
                transcript.finish(arrival.request.id);
            }
        }
    }

    /// Whether later turns need the token ids of this request's answer. SGLang refuses to stream those of a chat.
    pub(super) fn needs_token_ids(&self, arrival: &Arrival) -> bool {
        matches!(self, Self::TokenIds { .. }) && arrival.request.turn.is_some()
    }
}

fn made_up_ids(arrival: &Arrival, vocab: usize, salt: BlockHash) -> Vec<u32> {
    // Prompts stay below the vocabulary's last tenth, where the special tokens are.
    let ordinary_tokens = (vocab - vocab / 10) as u64;
    let shift = salt.0 % ordinary_tokens;
    let shifted = |id: u32| ((u64::from(id) + shift) % ordinary_tokens) as u32;
    let prompt = Submission::made_up(arrival, vocab, None).prompt;
    prompt.into_iter().map(shifted).collect()
}
