//! Which files of a folder are its checkpoint, and what shows that a download was cut short.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, BufReader};
use std::path::{Path, PathBuf};

use serde::Deserialize;

/// A checkpoint in shards has this file, which names each tensor's shard.
const INDEX_FILE: &str = "model.safetensors.index.json";
/// A checkpoint in one piece has this one.
const SINGLE_FILE: &str = "model.safetensors";
/// Where `hf download --local-dir` keeps its locks and unfinished files.
const DOWNLOAD_FOLDER: &str = ".cache/huggingface/download";
/// Weights that only other programs read.
const OTHER_FORMATS: [&str; 5] = ["pytorch_model", ".pth", ".gguf", ".ckpt", ".msgpack"];

/// A file that is at fault, and why.
pub(super) type FileError = (PathBuf, io::Error);

/// Whether the folder has any weights, whole or not, and readable or not.
pub(super) fn has_weights(folder: &Path) -> bool {
    first_name_with(folder, &[".safetensors"]).is_some()
        || first_name_with(&folder.join(DOWNLOAD_FOLDER), &[".incomplete"]).is_some()
        || first_name_with(folder, &OTHER_FORMATS).is_some()
}

/// The name of a file with weights, if the folder has none in safetensors.
pub(super) fn weights_in_another_format(folder: &Path) -> Option<String> {
    if first_name_with(folder, &[".safetensors"]).is_some() {
        return None;
    }
    first_name_with(folder, &OTHER_FORMATS)
}

/// The safetensors files that make up the checkpoint.
pub(super) fn weight_files(folder: &Path) -> Result<BTreeSet<String>, FileError> {
    let index = folder.join(INDEX_FILE);
    if index.exists() {
        return files_in_index(&index).map_err(|error| (index, error));
    }
    if !folder.join(SINGLE_FILE).exists()
        && let Some(shard) = first_name_with(folder, &["-of-"])
    {
        let problem =
            format!("it is missing, and shards such as {shard} cannot be read without it");
        return Err((index, io::Error::other(problem)));
    }
    Ok(BTreeSet::from([SINGLE_FILE.into()]))
}

/// Opens a file of a checkpoint.
pub(crate) fn open_whole_file(path: &Path) -> io::Result<File> {
    // Opening a pipe would wait for a writer.
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    // aria2 gives a file its full length at once, and keeps this one beside it until all parts have come.
    if path.with_added_extension("aria2").exists() {
        return Err(io::Error::other("its download has not finished"));
    }
    File::open(path)
}

fn files_in_index(path: &Path) -> io::Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        /// Each tensor's file.
        weight_map: BTreeMap<String, String>,
    }
    let index: Index = serde_json::from_reader(BufReader::new(open_whole_file(path)?))?;
    if index.weight_map.is_empty() {
        return Err(io::Error::other("it names no tensors"));
    }
    Ok(index.weight_map.into_values().collect())
}

/// The first name in the folder, by the alphabet, that has one of `parts` in it. A link that leads nowhere counts.
fn first_name_with(folder: &Path, parts: &[&str]) -> Option<String> {
    let entries = folder.read_dir().ok()?.flatten();
    let names = entries.map(|entry| entry.file_name().to_string_lossy().into_owned());
    names
        .filter(|name| parts.iter().any(|part| name.contains(part)))
        .min()
}
