//! Holds a trace to the limits on lengths and counts that a drawn workload has.

use std::collections::HashMap;

use super::rows::{FileRows, Place};
use crate::error::{Error, Locate, Result};
use crate::scenario::{ALLOWED_IMAGES, ALLOWED_TOKENS, ALLOWED_TURNS};
use crate::workload::request::UnsentRequest;

const MAX_TOKENS: u32 = ALLOWED_TOKENS[1];
/// Still images, and as many frames of video.
const MAX_IMAGES: u32 = 2 * ALLOWED_IMAGES[1];
const MAX_TURNS: u32 = ALLOWED_TURNS[1];

/// One row, as its file has it.
pub(super) fn check_row(request: &UnsentRequest) -> Result<()> {
    check_count(request.input_len, "prompt tokens", MAX_TOKENS)?;
    check_count(request.output_len, "output tokens", MAX_TOKENS)?;
    if let Some(prefix) = &request.prefix {
        // A prefix may go on to name the output.
        let max_prefix = MAX_TOKENS.max(request.input_len + request.output_len);
        check_count(prefix.num_tokens(), "tokens of prefix", max_prefix)?;
    }
    let Some(details) = &request.details else {
        return Ok(());
    };
    let max_tokens = details.max_tokens.unwrap_or(0);
    check_count(max_tokens, "as its max_tokens", MAX_TOKENS)?;
    let predicted = details.predicted_output_len.unwrap_or(0);
    check_count(predicted, "as its predicted_output_len", MAX_TOKENS)?;
    let images = details.images.as_ref().map_or(0, |images| images.len());
    check_count(images as u32, "images", MAX_IMAGES)
}

/// `parents` has each later turn with the row that it follows, in order.
pub(super) fn check_turns(rows: &FileRows, parents: &[(usize, usize)]) -> Result<()> {
    let mut turns_up_to: HashMap<usize, u32> = HashMap::new();
    for &(row, parent) in parents {
        let turns = turns_up_to.get(&parent).unwrap_or(&1) + 1;
        if let Err(error) = check_count(turns, "turns in its conversation", MAX_TURNS) {
            return Err(error.at(place_of(rows, row)));
        }
        turns_up_to.insert(row, turns);
    }
    Ok(())
}

/// The prompts of later turns, once they have their histories.
pub(super) fn check_histories(rows: &FileRows) -> Result<()> {
    for (row, link) in &rows.links {
        let tokens = rows.requests[*row].input_len;
        check_count(tokens, "prompt tokens with the turns before it", MAX_TOKENS).at(link.place)?;
    }
    Ok(())
}

fn place_of(rows: &FileRows, turn: usize) -> Place {
    let index = rows.links.partition_point(|&(row, _)| row < turn);
    rows.links[index].1.place
}

fn check_count(count: u32, what: &str, max: u32) -> Result<()> {
    if count <= max {
        return Ok(());
    }
    Err(Error::malformed(format!(
        "it has {count} {what}, and the limit is {max}; correct or remove it"
    )))
}
