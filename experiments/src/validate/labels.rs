//! The words in measured runs that name a model, a GPU or anything else which twinfer does not know.

use std::collections::HashMap;

use serde::de::DeserializeOwned;
use twinfer_model::{Dtype, Quantization};

use super::measurement::Measurement;
use crate::error::Result;
use crate::scenario::{Document, check_model, find_profile};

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
        _ => (
            word == "none" || mtp_drafts(word).is_some(),
            "none, mtp and the like of mtp2",
        ),
    };
    let what = if column == "spec_decode" {
        "speculation"
    } else {
        column
    };
    (!is_known).then(|| format!("the {what} `{word}` is not modelled; there are {known}"))
}

/// The drafts that `mtp2` or `mtp-2` stands for, or `mtp` alone.
pub(super) fn mtp_drafts(word: &str) -> Option<u32> {
    const UNSTATED_DRAFTS: u32 = 3;
    match word.strip_prefix("mtp")? {
        "" => Some(UNSTATED_DRAFTS),
        count => count.trim_start_matches(['-', '_', ' ']).parse().ok(),
    }
}

fn names_a<T: DeserializeOwned>(word: &str) -> bool {
    serde_json::from_value::<T>(word.into()).is_ok()
}

/// Each run's first unknown word. Each model and GPU is looked up once, since that may take a download.
pub(super) fn find(runs: &[Measurement]) -> Vec<Option<Label>> {
    let mut models = Lookup::new("model", |name, settings| {
        let revision = settings
            .get("model", "revision")
            .and_then(toml::Value::as_str);
        check_model(name, revision, &settings.inputs)
    });
    let mut gpus = Lookup::new("gpu", |gpu, settings| {
        find_profile(gpu, &settings.inputs).map(drop)
    });
    let mut labels = Vec::new();
    for run in runs {
        labels.push(match &run.settings {
            Ok(settings) => models
                .unknown(settings.get("model", "name"), settings)
                .or_else(|| gpus.unknown(settings.get("hardware", "gpu"), settings)),
            Err(_) => run.unknown_label.clone(),
        });
    }
    labels
}

/// Checks the words of one column, and remembers why each is not known, if it is not.
struct Lookup {
    column: &'static str,
    check: fn(&str, &Document) -> Result<()>,
    reasons: HashMap<String, Option<String>>,
}

impl Lookup {
    fn new(column: &'static str, check: fn(&str, &Document) -> Result<()>) -> Self {
        Self {
            column,
            check,
            reasons: HashMap::new(),
        }
    }

    fn unknown(&mut self, word: Option<&toml::Value>, settings: &Document) -> Option<Label> {
        let text = word?.as_str()?;
        let why_not = || {
            (self.check)(text, settings)
                .err()
                .map(|error| error.to_string())
        };
        let reason = self
            .reasons
            .entry(text.into())
            .or_insert_with(why_not)
            .clone()?;
        Some(Label {
            column: self.column,
            text: text.into(),
            reason,
        })
    }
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
