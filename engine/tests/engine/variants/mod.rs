//! The committed checkpoints with other configs, or with their tensors stored in other ways.

mod fp8;
mod yarn;

use std::collections::BTreeMap;
use std::fs;

use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::{committed, cpu, start};

/// The bytes before a safetensors file's header, which give its length.
const LENGTH_BYTES: usize = 8;

#[derive(Clone)]
struct Tensor {
    dtype: String,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

/// A checkpoint in memory.
struct Variant {
    config: Value,
    expected: Value,
    tensors: BTreeMap<String, Tensor>,
}

fn read_json(path: &str) -> Value {
    serde_json::from_slice(&fs::read(committed(path)).unwrap()).unwrap()
}

impl Variant {
    fn of(name: &str) -> Self {
        let mut tensors = BTreeMap::new();
        for entry in committed(name).read_dir().unwrap() {
            let path = entry.unwrap().path();
            if path
                .extension()
                .is_some_and(|ending| ending == "safetensors")
            {
                tensors.extend(tensors_in(&fs::read(path).unwrap()));
            }
        }
        Self {
            config: read_json(&format!("{name}/config.json")),
            expected: read_json(&format!("{name}/expected.json")),
            tensors,
        }
    }

    fn save(&self) -> TempDir {
        let mut header = Map::new();
        let mut data: Vec<u8> = Vec::new();
        for (name, tensor) in &self.tensors {
            let offsets = [data.len(), data.len() + tensor.bytes.len()];
            let entry =
                json!({"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": offsets});
            header.insert(name.clone(), entry);
            data.extend(&tensor.bytes);
        }
        let header = serde_json::to_vec(&header).unwrap();
        let length = (header.len() as u64).to_le_bytes();

        let folder = TempDir::new().unwrap();
        for (name, bytes) in [
            ("model.safetensors", [&length[..], &header, &data].concat()),
            ("config.json", self.config.to_string().into()),
            ("expected.json", self.expected.to_string().into()),
        ] {
            fs::write(folder.path().join(name), bytes).unwrap();
        }
        folder
    }

    #[track_caller]
    fn assert_refused(&self, words: &str) {
        let Err(error) = start(self.save().path(), &cpu, &|_| ()) else {
            panic!("it has loaded, where `{words}` was expected");
        };
        assert!(error.to_string().contains(words), "{error}");
    }
}

fn tensors_in(file: &[u8]) -> Vec<(String, Tensor)> {
    let (length, rest) = file.split_first_chunk::<LENGTH_BYTES>().unwrap();
    let (header, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
    let mut header: Map<String, Value> = serde_json::from_slice(header).unwrap();
    header.remove("__metadata__");
    let numbers = |list: &Value| serde_json::from_value::<Vec<usize>>(list.clone()).unwrap();
    let tensor = |entry: Value| {
        let offsets = numbers(&entry["data_offsets"]);
        Tensor {
            dtype: entry["dtype"].as_str().unwrap().into(),
            shape: numbers(&entry["shape"]),
            bytes: data[offsets[0]..offsets[1]].into(),
        }
    };
    let entries = header.into_iter();
    entries.map(|(name, entry)| (name, tensor(entry))).collect()
}
