//! Files from Hugging Face, kept in its usual cache. `HF_HOME`, `HF_ENDPOINT` and `HF_TOKEN` apply.

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use hf_hub::Cache;
use twinfer_model::ModelSpec;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, RequestBuilder};

use crate::error::{Error, Locate, Result};
use crate::out_dir::OutDir;
use crate::progress;
use crate::supervision::cancellation_point;

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const BYTES_PER_CANCELLATION_POINT: u64 = 256 << 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const NOT_FOUND: u16 = 404;

/// The path of a model's `config.json`, which has any file that states the quantisation beside it.
pub(crate) fn config(id: &str) -> Result<PathBuf> {
    let path = fetch_required(id, "config.json")?;
    for file in ModelSpec::QUANTIZATION_FILES {
        if let Err(error) = fetch_beside(id, &path, file) {
            tracing::warn!("{error}; a quantisation that only that file states is not seen");
            break;
        }
    }
    Ok(path)
}

/// Fetches a file that most repositories lack. Its absence is noted as Hugging Face's own tools note it, so that it is
/// asked for only once.
fn fetch_beside(id: &str, config: &Path, file: &str) -> Result<()> {
    // The config is at `snapshots/<commit>/config.json`.
    let snapshot = config.with_file_name("");
    let commit = snapshot.file_name().unwrap_or_default();
    let absent = snapshot.join("../../.no_exist").join(commit);
    if !absent.join(file).exists() && fetch(id, file)?.is_none() {
        OutDir::create(absent)?.write_text(file, "")?;
    }
    Ok(())
}

/// The folder with the weights and the tokenizer. One that is complete needs no network.
#[cfg(feature = "engine")]
pub(crate) fn checkpoint(id: &str) -> Result<PathBuf> {
    /// The tokenizer is last, so a folder that has it has been offered the others.
    const TEXT_FILES: [&str; 5] = [
        "generation_config.json",
        "preprocessor_config.json",
        "chat_template.jinja",
        "tokenizer_config.json",
        "tokenizer.json",
    ];
    let folder = config(id)?.with_file_name("");
    if !folder.join("tokenizer.json").exists() {
        for file in TEXT_FILES {
            fetch(id, file)?;
        }
    }
    for file in weight_files(id, &folder)? {
        fetch_required(id, &file)?;
    }
    Ok(folder)
}

#[cfg(feature = "engine")]
fn weight_files(id: &str, folder: &Path) -> Result<Vec<String>> {
    use crate::input::files::{MAX_DATA_MIB, read_bytes};

    const SINGLE_FILE: &str = "model.safetensors";
    const INDEX_FILE: &str = "model.safetensors.index.json";

    #[derive(serde::Deserialize)]
    struct Index {
        weight_map: std::collections::BTreeMap<String, String>,
    }

    if !folder.join(SINGLE_FILE).exists()
        && let Some(path) = fetch(id, INDEX_FILE)?
    {
        let index = serde_json::from_slice(&read_bytes(&path, MAX_DATA_MIB)?);
        let index: Index = index.map_err(Error::malformed).at(INDEX_FILE)?;
        let mut files: Vec<String> = index.weight_map.into_values().collect();
        files.sort();
        files.dedup();
        return Ok(files);
    }
    Ok(vec![SINGLE_FILE.into()])
}

fn fetch_required(id: &str, file: &str) -> Result<PathBuf> {
    fetch(id, file)?.ok_or_else(|| {
        let message = format!(
            "model.name: `{id}` is no folder here, and has no {file} on Hugging Face; check the name"
        );
        Error::setting("model.name", message)
    })
}

/// `None` if the repository has no such file.
fn fetch(id: &str, file: &str) -> Result<Option<PathBuf>> {
    let cache = Cache::from_env();
    if let Some(path) = cache.model(id.into()).get(file) {
        return Ok(Some(path));
    }
    Download::new(cache, id, file).run().at(format_args!(
        "model.name: `{id}` is no folder here, and Hugging Face did not give its {file}"
    ))
}

/// One file on its way into the cache. The client in hf-hub 0.5 is not used, since it wants a file's headers on a
/// ranged GET, where mirrors send them only for HEAD.
struct Download<'a> {
    cache: Cache,
    agent: Agent,
    id: &'a str,
    file: &'a str,
}

impl<'a> Download<'a> {
    fn new(cache: Cache, id: &'a str, file: &'a str) -> Self {
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .timeout_connect(Some(CONNECT_TIMEOUT));
        Self {
            cache,
            agent: config.build().new_agent(),
            id,
            file,
        }
    }

    fn run(&self) -> Result<Option<PathBuf>> {
        let Some(commit) = self.commit_of_main()? else {
            return Ok(None);
        };
        let is_hash = commit.chars().all(|c| c.is_ascii_hexdigit());
        if !is_hash || self.file.contains(['/', '\\']) {
            return Err(Error::external("it names a path outside the cache"));
        }
        tracing::info!("downloading {} of {}", self.file, self.id);
        let request = self.with_token(self.agent.get(self.url(&commit)));
        let mut body = request.call().map_err(Error::external)?.into_body();
        let bar = progress::bar(body.content_length().unwrap_or(0), "bytes downloaded");

        let repo = self.cache.model(self.id.into());
        let folder = OutDir::create(repo.pointer_path(&commit))?;
        let path = folder.write(self.file, |file| {
            let mut reader = bar.wrap_read(body.as_reader());
            while io::copy(
                &mut reader.by_ref().take(BYTES_PER_CANCELLATION_POINT),
                file,
            )? > 0
            {
                cancellation_point();
            }
            Ok(())
        })?;
        repo.create_ref(&commit)
            .map_err(|cause| Error::io("write to", self.cache.path(), cause))?;
        Ok(Some(path))
    }

    /// `None` if the branch has no such file.
    fn commit_of_main(&self) -> Result<Option<String>> {
        let request = self.with_token(self.agent.head(self.url("main")));
        let response = match request.config().max_redirects(0).build().call() {
            Ok(response) => response,
            Err(ureq::Error::StatusCode(NOT_FOUND)) => return Ok(None),
            Err(error) => return Err(Error::external(error)),
        };
        let Some(commit) = response.headers().get("x-repo-commit") else {
            let problem = "it names no commit; the model may have been renamed";
            return Err(Error::external(problem));
        };
        Ok(Some(commit.to_str().map_err(Error::external)?.into()))
    }

    fn url(&self, revision: &str) -> String {
        let endpoint = std::env::var("HF_ENDPOINT").unwrap_or(DEFAULT_ENDPOINT.into());
        let endpoint = endpoint.trim_end_matches('/');
        format!("{endpoint}/{}/resolve/{revision}/{}", self.id, self.file)
    }

    fn with_token(&self, request: RequestBuilder<WithoutBody>) -> RequestBuilder<WithoutBody> {
        match std::env::var("HF_TOKEN")
            .ok()
            .or_else(|| self.cache.token())
        {
            Some(token) => request.header("authorization", format!("Bearer {token}")),
            None => request,
        }
    }
}
