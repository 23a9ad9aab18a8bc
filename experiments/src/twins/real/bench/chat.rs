//! A workload's request as the messages of a chat: a word for each token of text, a file for each image, and the
//! server's own answers to earlier turns.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Serialize, Serializer};
use twinfer_engine::Submission;
use twinfer_model::Vision;
use twinfer_scheduler::{Arrival, BlockHash, Image};

use super::images::MadeUpMedia;

/// After a space, each is one token to the usual tokenizers, and four bytes, which a simulated server counts as one.
const WORDS: [&str; 64] = [
    "the", "and", "for", "are", "but", "not", "you", "all", "any", "can", "had", "her", "was",
    "one", "our", "out", "day", "get", "has", "him", "his", "how", "man", "new", "now", "old",
    "see", "two", "way", "who", "boy", "did", "its", "let", "put", "say", "she", "too", "use",
    "air", "art", "bad", "big", "box", "car", "cut", "dog", "end", "far", "few", "job", "key",
    "law", "low", "map", "own", "red", "run", "sea", "set", "sun", "top", "war", "why",
];
/// Made-up token ids are only the seeds of words, so there may be any number of them.
const SEEDS: usize = u32::MAX as usize;
/// The marker before an image, or after it.
const MARKER_TOKENS: u32 = 1;

#[derive(Serialize)]
#[serde(tag = "role", rename_all = "lowercase")]
pub(super) enum Message {
    User {
        #[serde(serialize_with = "serialize_content")]
        content: Vec<Part>,
    },
    Assistant {
        content: String,
    },
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(super) enum Part {
    Text { text: String },
    ImageUrl { image_url: MadeUpMedia },
    VideoUrl { video_url: MadeUpMedia },
}

/// Text alone is a string, which every server and every template takes.
fn serialize_content<S: Serializer>(parts: &[Part], serializer: S) -> Result<S::Ok, S::Error> {
    match parts {
        [Part::Text { text }] => text.serialize(serializer),
        _ => parts.serialize(serializer),
    }
}

/// What the server answered to a turn.
struct Answer {
    text: String,
    /// The tokens that it takes up in the workload's later prompts.
    len: u32,
}

pub(super) struct Chats {
    tower: Option<Vision>,
    salt: BlockHash,
    /// By the piece of a shared prefix, and the position at which each begins.
    answers: BTreeMap<(u64, u32), Answer>,
}

impl Chats {
    pub(super) fn new(tower: Option<Vision>, salt: BlockHash) -> Self {
        Self {
            tower,
            salt,
            answers: BTreeMap::new(),
        }
    }

    pub(super) fn add_answer(&mut self, arrival: &Arrival, text: String, len: u32) {
        let start = arrival.request.prompt_len;
        let prefix = arrival.prefix.as_ref();
        if let Some(piece) = prefix.and_then(|prefix| prefix.piece_at(start))
            && len > 0
        {
            self.answers.insert((piece, start), Answer { text, len });
        }
    }

    /// The first and the last are the user's.
    pub(super) fn messages(&self, arrival: &Arrival) -> Vec<Message> {
        let prompt_len = arrival.request.prompt_len;
        let seeds = Submission::made_up(arrival, SEEDS, None).prompt;
        let images = arrival.request.images.as_deref().map_or(&[][..], |all| all);
        let user_message = |span| Message::User {
            content: self.content(span, &seeds, images),
        };

        let mut messages = Vec::new();
        let mut position = 0;
        for (start, answer) in self.answers_within(arrival) {
            let end = start.saturating_add(answer.len);
            // A trace's turn may go on from the middle of an answer, which is then text like any other.
            if start <= position || end >= prompt_len {
                continue;
            }
            messages.push(user_message(position..start));
            let content = answer.text.clone();
            messages.push(Message::Assistant { content });
            position = end;
        }
        messages.push(user_message(position..prompt_len));
        messages
    }

    /// Those that begin in the request's prompt, in order, each with its position.
    fn answers_within(&self, arrival: &Arrival) -> Vec<(u32, &Answer)> {
        let Some(prefix) = &arrival.prefix else {
            return Vec::new();
        };
        let mut found = Vec::new();
        let mut start = 0;
        for (piece, tokens) in prefix.first(arrival.request.prompt_len).pieces() {
            let answers = self.answers.range((piece, start)..(piece, start + tokens));
            found.extend(answers.map(|(&(_, position), answer)| (position, answer)));
            start += tokens;
        }
        found
    }

    /// What stands for a `span` of a prompt that has these `seeds` and `images`.
    fn content(&self, span: Range<u32>, seeds: &[u32], images: &[Image]) -> Vec<Part> {
        let text = |from: u32, to: u32| self.text(seeds.get(from as usize..to as usize)?);
        let mut parts = Vec::new();
        let mut position = span.start;
        for pieces in images.chunk_by(are_of_one_video) {
            let first = &pieces[0];
            if !span.contains(&first.start) {
                continue;
            }
            parts.extend(text(position, first.start.saturating_sub(MARKER_TOKENS)));
            let media = MadeUpMedia::new(pieces, self.tower, self.salt);
            parts.push(match first.frames {
                0 => Part::ImageUrl { image_url: media },
                _ => Part::VideoUrl { video_url: media },
            });
            position = end_of(&pieces[pieces.len() - 1]);
        }
        parts.extend(text(position, span.end));
        parts
    }

    /// `None` if there are no words.
    fn text(&self, seeds: &[u32]) -> Option<Part> {
        let mut text = String::new();
        for &seed in seeds {
            let draw = self.salt.then(seed.into()).0;
            text.push(' ');
            text.push_str(WORDS[draw as usize % WORDS.len()]);
        }
        (!text.is_empty()).then_some(Part::Text { text })
    }
}

/// The position after its closing marker.
fn end_of(image: &Image) -> u32 {
    let end_of_tokens = image.start.saturating_add(image.tokens);
    end_of_tokens.saturating_add(MARKER_TOKENS)
}

fn are_of_one_video(piece: &Image, next: &Image) -> bool {
    let are_frames = piece.frames > 0 && next.frames > 0;
    let are_adjacent = next.start.saturating_sub(MARKER_TOKENS) <= end_of(piece);
    are_frames && are_adjacent && piece.tokens == next.tokens
}
