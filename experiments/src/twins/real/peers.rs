//! How a prefill or a decode worker is known to the others: by a key, and by an address.

use std::io::{ErrorKind, Write};
use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use tempfile::NamedTempFile;
use twinfer_server::random_id;

use crate::error::{Error, Result};

const KEY_ADVICE: &str = "set TWINFER_TRANSFER_KEY, to the same secret for all workers";
/// The first is twinfer's own, and the second vLLM's.
const HOST_VARIABLES: [&str; 2] = ["TWINFER_TRANSFER_HOST", "VLLM_NIXL_SIDE_CHANNEL_HOST"];

/// The `given` key, or else the user's own, which their workers on one host or with one home folder all find.
pub(super) fn transfer_key(given: Option<&str>) -> Result<String> {
    let key = match (given, dirs::config_dir()) {
        (Some(key), _) => key.into(),
        (None, Some(folder)) => {
            let folder = folder.join("twinfer");
            let file = folder.join("transfer-key");
            let key = read_or_create(&folder, &file);
            key.map_err(|cause| {
                Error::io("keep a key in", &file, cause).with_advice(KEY_ADVICE.into())
            })?
        }
        (None, None) => String::new(),
    };
    match key.trim() {
        "" => Err(Error::setting(
            "transfer-key",
            format!("the transfer key is empty; {KEY_ADVICE}"),
        )),
        key => Ok(key.into()),
    }
}

/// Of workers that start at once, one makes the file, and all read it whole. Only its owner may read it.
fn read_or_create(folder: &Path, file: &Path) -> std::io::Result<String> {
    if !file.exists() {
        std::fs::create_dir_all(folder)?;
        let mut draft = NamedTempFile::new_in(folder)?;
        writeln!(draft, "{}", random_id())?;
        if let Err(failure) = draft.persist_noclobber(file)
            && failure.error.kind() != ErrorKind::AlreadyExists
        {
            return Err(failure.error);
        }
    }
    std::fs::read_to_string(file)
}

/// The name by which others reach a worker that listens at `address`.
pub(super) fn advertised_host(given: Option<&str>, address: SocketAddr) -> Result<String> {
    let mut variables = HOST_VARIABLES
        .iter()
        .filter_map(|name| std::env::var(name).ok());
    if let Some(host) = given.map(String::from).or_else(|| variables.next()) {
        let host = host.trim().trim_matches(['[', ']']);
        if !is_host(host) {
            let message = format!(
                "the transfer host `{host}` is neither a host's name nor an IP address; write it as in node1, with no port"
            );
            return Err(Error::setting("transfer-host", message));
        }
        return Ok(host.into());
    }
    if !address.ip().is_unspecified() {
        return Ok(address.ip().to_string());
    }
    sysinfo::System::host_name().ok_or_else(|| {
        let message = "this host has no name; set TWINFER_TRANSFER_HOST to its address";
        Error::setting("transfer-host", message)
    })
}

fn is_host(text: &str) -> bool {
    let is_in_name = |letter: char| letter.is_ascii_alphanumeric() || "-._".contains(letter);
    text.parse::<IpAddr>().is_ok() || (!text.is_empty() && text.chars().all(is_in_name))
}
