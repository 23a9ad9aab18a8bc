//! Checkpoints from Hugging Face, kept in its usual cache. `HF_HOME`, `HF_ENDPOINT` and `HF_TOKEN` apply.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hf_hub::Cache;
use serde::Deserialize;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, RequestBuilder};

use crate::report::{OutDir, progress_bar};

/// Whether `name` has the form `publisher/model`.
pub(crate) fn is_id(name: &str) -> bool {
    let word = |part: &str| {
        part.starts_with(char::is_alphanumeric)
            && part
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    name.split_once('/').is_some_and(|(publisher, model)| {
        word(publisher) && word(model) && !model.ends_with(".json")
    })
}

/// `None` if the repository has no such file.
fn fetch(id: &str, file: &str) -> Result<Option<PathBuf>> {
    let failed = || {
        format!("model.name: `{id}` is no folder here, and Hugging Face did not give its {file}")
    };
    Cache::from_env().model(id.into()).get(file).map_or_else(
        || download(id, file).with_context(failed),
        |path| Ok(Some(path)),
    )
}

/// The client in hf-hub 0.5 wants a file's headers on a ranged GET, where mirrors send them only for HEAD.
fn download(id: &str, file: &str) -> Result<Option<PathBuf>> {
    let endpoint = std::env::var("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
    let (cache, url) = (Cache::from_env(), |revision: &str| {
        format!(
            "{}/{id}/resolve/{revision}/{file}",
            endpoint.trim_end_matches('/')
        )
    });
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .build();
    let agent = Agent::config_builder()
        .tls_config(tls)
        .timeout_connect(Some(Duration::from_secs(30)))
        .build()
        .new_agent();
    let token = std::env::var("HF_TOKEN").ok().or_else(|| cache.token());
    let signed = |request: RequestBuilder<WithoutBody>| {
        token.iter().fold(request, |request, token| {
            request.header("authorization", format!("Bearer {token}"))
        })
    };
    let head = match signed(agent.head(url("main")))
        .config()
        .max_redirects(0)
        .build()
        .call()
    {
        Err(ureq::Error::StatusCode(404)) => return Ok(None),
        head => head?,
    };
    let repo = cache.model(id.into());
    let commit = head
        .headers()
        .get("x-repo-commit")
        .context("it names no commit; the model may have been renamed")?
        .to_str()?;
    ensure!(
        commit.chars().all(|c| c.is_ascii_hexdigit()) && !file.contains(['/', '\\']),
        "it names a path outside the cache"
    );
    let mut body = signed(agent.get(url(commit))).call()?.into_body();
    let bar = progress_bar(body.content_length().unwrap_or(0), "bytes downloaded");
    let path = OutDir::create(&repo.pointer_path(commit))?.write(file, |out| {
        Ok(io::copy(&mut bar.wrap_read(body.as_reader()), out).map(drop)?)
    })?;
    repo.create_ref(commit)?;
    Ok(Some(path))
}

fn need(id: &str, file: &str) -> Result<PathBuf> {
    fetch(id, file)?.with_context(|| {
        format!("model.name: `{id}` is no folder here, and has no {file} on Hugging Face; check the name")
    })
}

pub(crate) fn config(id: &str) -> Result<PathBuf> {
    need(id, "config.json")
}

/// The folder with the weights and the tokenizer. One that is complete needs no network.
pub(crate) fn checkpoint(id: &str) -> Result<PathBuf> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let folder = config(id)?.with_file_name("");
    let index = "model.safetensors.index.json";
    if !folder.join("tokenizer.json").exists() {
        for file in [
            "generation_config.json",
            "preprocessor_config.json",
            "chat_template.jinja",
            "tokenizer_config.json",
            "tokenizer.json",
        ] {
            fetch(id, file)?;
        }
    }
    let shards = match if folder.join("model.safetensors").exists() {
        None
    } else {
        fetch(id, index)?
    } {
        Some(path) => serde_json::from_slice::<Index>(&std::fs::read(path)?)
            .context(index)?
            .weight_map
            .into_values()
            .collect(),
        None => BTreeSet::from(["model.safetensors".to_owned()]),
    };
    shards
        .iter()
        .try_for_each(|shard| need(id, shard).map(drop))?;
    Ok(folder)
}
