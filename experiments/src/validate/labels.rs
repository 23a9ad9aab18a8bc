//! The words in measured runs that name a model, a GPU or anything else which twinfer does not know.

use std::collections::HashMap;

use serde::de::DeserializeOwned;
use twinfer_model::{Dtype, Quantization};

use super::measurement::Measurement;
use crate::error::Result;
use crate::scenario::{check_model, load_profile};

/// The columns whose words [`why_unknown`] judges.
pub(super) const LABEL_COLUMNS: [&str; 4] =
    ["engine", "precision", "kv_cache_dtype", "spec_decode"];

/// A word that is not known, in one run.
#[derive(Clone, Debug)]
pub(super) struct Label {
    pub(super) column: &'static str,
    pub(super) text: String,
    pub(super) reason: String,
}

/// A word that is not known, and how many runs are skipped for it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct UnknownLabel {
    /// Its column, such as `model` or `gpu`.
    pub column: &'static str,
    /// The word, as the first of those runs has it.
    pub label: String,
    /// The runs. One with several unknown words counts for the first.
    pub rows: usize,
}

/// `None` if `word`, which is in lower case, is known in `column`.
pub(super) fn why_unknown(column: &str, word: &str) -> Option<String> {
    let (is_known, known) = match column {
        "engine" => (["vllm", "sglang"].contains(&word), "vllm and sglang"),
        _ if word.is_empty() => return None,
        "precision" => (
            names_a::<Quantization>(word),
            "bf16, fp8, fp4, mxfp4 and int4",
        ),
        "kv_cache_dtype" => (
            word == "auto" || names_a::<Dtype>(word),
            "auto, bf16 and fp8",
        ),
        _ => (word == "none" || word.starts_with("mtp"), "none and mtp"),
    };
    let what = if column == "spec_decode" {
        "speculation"
    } else {
        column
    };
    (!is_known).then(|| format!("the {what} `{word}` is not modelled; there are {known}"))
}

fn names_a<T: DeserializeOwned>(word: &str) -> bool {
    serde_json::from_value::<T>(word.into()).is_ok()
}

/// Each run's first unknown word. Each model and GPU is looked up once, since that may take a download.
pub(super) fn find(runs: &[Measurement]) -> Vec<Option<Label>> {
    type Check = fn(&str) -> Result<()>;
    let checks: [(&str, [&str; 2], Check); 2] = [
        ("model", ["model", "name"], check_model),
        ("gpu", ["hardware", "gpu"], |gpu| {
            load_profile(gpu).map(drop)
        }),
    ];
    let mut reasons = HashMap::new();
    let mut of_run = |run: &Measurement| {
        let Ok(settings) = &run.settings else {
            return run.unknown_label.clone();
        };
        checks.iter().find_map(|&(column, [section, key], check)| {
            let text = settings.get(section, key)?.as_str()?.to_owned();
            let reason = reasons
                .entry((column, text.clone()))
                .or_insert_with(|| check(&text).err().map(|error| error.to_string()))
                .clone()?;
            Some(Label {
                column,
                text,
                reason,
            })
        })
    };
    runs.iter().map(&mut of_run).collect()
}

/// The different words among `labels`, in the order in which they first come.
pub(super) fn count<'a>(labels: impl Iterator<Item = &'a Label>) -> Vec<UnknownLabel> {
    let mut counted: Vec<UnknownLabel> = Vec::new();
    for Label { column, text, .. } in labels {
        let is_same = |other: &&mut UnknownLabel| {
            other.column == *column && other.label.eq_ignore_ascii_case(text)
        };
        match counted.iter_mut().find(is_same) {
            Some(same) => same.rows += 1,
            None => counted.push(UnknownLabel {
                column,
                label: text.clone(),
                rows: 1,
            }),
        }
    }
    counted
}
