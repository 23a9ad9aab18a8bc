//! The container: its metadata, and where each tensor lies.

use std::collections::HashMap;
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};

use gguf_rs_lib::GGUFError;
use gguf_rs_lib::format::metadata::{Metadata, MetadataValue};
use gguf_rs_lib::format::types::GGUFTensorType;
use gguf_rs_lib::reader::file_reader::{GGUFFileReader, GGUFReaderConfig};
use gguf_rs_lib::tensor::TensorInfo;
use serde_json::{Map, Value};

use super::blocks::{BLOCK_TYPES, BlockType};
use crate::checkpoint::{TensorBytes, open_whole_file};
use crate::quantized::layout::FloatType;
use crate::{CheckpointError, Reading};

const MAGIC: &[u8; 4] = b"GGUF";
const EXTENSION: &str = "gguf";
/// Longer arrays are the tokenizer's, and are left out of [`Gguf::settings`].
const MAX_SETTING_LEN: usize = 4096;

/// How a tensor's numbers are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TensorType {
    Float(FloatType),
    Blocks(BlockType),
}

impl TensorType {
    fn of(id: GGUFTensorType) -> Option<Self> {
        match id {
            GGUFTensorType::F32 => Some(Self::Float(FloatType::F32)),
            GGUFTensorType::F16 => Some(Self::Float(FloatType::F16)),
            GGUFTensorType::BF16 => Some(Self::Float(FloatType::Bf16)),
            _ => {
                let row = BLOCK_TYPES.iter().find(|row| row.1 == id)?;
                Some(Self::Blocks(row.0))
            }
        }
    }

    /// The bytes of so many numbers, which are whole blocks.
    pub(crate) fn bytes(self, numbers: usize) -> usize {
        match self {
            Self::Float(float) => numbers * float.width(),
            Self::Blocks(blocks) => numbers / blocks.weights() * blocks.bytes(),
        }
    }
}

/// Where a tensor lies.
#[derive(Clone, Debug)]
pub(crate) struct GgufTensor {
    pub(crate) tensor_type: TensorType,
    /// The dimensions, outermost first.
    pub(crate) shape: Vec<usize>,
    file: PathBuf,
    offset: u64,
}

impl GgufTensor {
    /// Numbers in a row, which is the innermost dimension.
    pub(crate) fn row_len(&self) -> usize {
        *self.shape.last().expect("a tensor has a dimension")
    }

    pub(crate) fn numbers(&self) -> usize {
        self.shape.iter().product()
    }

    /// The bytes of `count` numbers from `first` on, which are whole rows.
    pub(crate) fn read(
        &self,
        reading: Reading,
        first: usize,
        count: usize,
    ) -> Result<TensorBytes, CheckpointError> {
        let offset = self.offset + self.tensor_type.bytes(first) as u64;
        reading
            .read(&self.file, offset, self.tensor_type.bytes(count))
            .map_err(|error| CheckpointError::in_file(&self.file, &error))
    }
}

/// The metadata of a GGUF model, and where its tensors lie.
pub struct Gguf {
    path: PathBuf,
    metadata: Metadata,
    pub(crate) tensors: HashMap<String, GgufTensor>,
}

impl Gguf {
    /// Whether `path` is a file that is named as GGUF files are, or begins as they do.
    pub fn is_at(path: &Path) -> bool {
        let extension = path.extension().unwrap_or_default();
        let has_magic = || {
            let mut start = [0; MAGIC.len()];
            let read = open_whole_file(path).and_then(|mut file| file.read_exact(&mut start));
            read.is_ok() && &start == MAGIC
        };
        path.is_file() && (extension.eq_ignore_ascii_case(EXTENSION) || has_magic())
    }

    /// Reads the header of a file, and of the others if it is one of a split model's. Each must be whole.
    pub fn open(path: &Path) -> Result<Self, CheckpointError> {
        let named = Self::open_one(path)?;
        let count = named.count("split.count").unwrap_or(1);
        if count <= 1 {
            return Ok(named);
        }
        let part = |index: u64| split_path(path, &named, index, count);
        let mut whole = Self::open_part(&part(0)?, 0, count)?;
        for index in 1..count {
            let more = Self::open_part(&part(index)?, index, count)?;
            whole.tensors.extend(more.tensors);
        }
        let found = whole.tensors.len() as u64;
        match whole.count("split.tensors.count") {
            Some(stated) if stated != found => Err(damaged(
                path,
                format!("its parts have {found} tensors, and should have {stated}"),
            )),
            _ => Ok(whole),
        }
    }

    fn open_part(path: &Path, index: u64, count: u64) -> Result<Self, CheckpointError> {
        let part = Self::open_one(path)?;
        if [part.count("split.no"), part.count("split.count")] != [Some(index), Some(count)] {
            let problem = format!("it is not part {} of {count}", index + 1);
            return Err(damaged(path, problem));
        }
        Ok(part)
    }

    fn open_one(path: &Path) -> Result<Self, CheckpointError> {
        let in_file = |error| CheckpointError::in_file(path, &error);
        let file = open_whole_file(path).map_err(in_file)?;
        let file_size = file.metadata().map_err(in_file)?.len();
        // The length is checked below, with a message that has the sizes.
        let config = GGUFReaderConfig {
            validate_integrity: false,
            ..GGUFReaderConfig::default()
        };
        let refused = |error| unreadable(path, &error, file_size);
        let mut reader =
            GGUFFileReader::with_config(BufReader::new(file), config).map_err(refused)?;
        let data_start = reader.tensor_data_offset();
        let ends = reader.tensor_infos().iter().map(|info| {
            let start = data_start.saturating_add(info.data_offset());
            start.saturating_add(info.expected_data_size())
        });
        if let Some(needed) = ends.max().filter(|&end| end > file_size) {
            let problem = format!("it is truncated: it has {file_size} bytes, and needs {needed}");
            return Err(damaged(path, problem));
        }
        reader.validate_integrity().map_err(refused)?;

        let mut tensors = HashMap::new();
        for info in reader.tensor_infos() {
            tensors.insert(info.name().into(), locate(path, info, data_start)?);
        }
        Ok(Self {
            path: path.into(),
            metadata: reader.metadata().clone(),
            tensors,
        })
    }

    /// The file that has the metadata.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The metadata as one JSON object, without the tokenizer's long lists.
    pub fn settings(&self) -> Value {
        let entries = self.metadata.iter();
        let entries = entries.filter_map(|(key, value)| Some((key.clone(), json_of(value)?)));
        Value::Object(Map::from_iter(entries))
    }

    /// A list of texts. `None` if the key is missing, or has something else.
    pub fn texts(&self, key: &str) -> Option<Vec<&str>> {
        self.list(key)?.iter().map(MetadataValue::as_str).collect()
    }

    /// A list of integers. `None` if the key is missing, or has something else.
    pub fn integers(&self, key: &str) -> Option<Vec<i64>> {
        let integers = self.list(key)?.iter();
        integers.map(|value| json_of(value)?.as_i64()).collect()
    }

    fn list(&self, key: &str) -> Option<&[MetadataValue]> {
        match self.metadata.get(key)? {
            MetadataValue::Array(array) => Some(&array.values),
            _ => None,
        }
    }

    fn count(&self, key: &str) -> Option<u64> {
        json_of(self.metadata.get(key)?)?.as_u64()
    }
}

fn damaged(path: &Path, problem: String) -> CheckpointError {
    CheckpointError::in_file(path, &io::Error::other(problem))
}

fn unreadable(path: &Path, error: &GGUFError, file_size: u64) -> CheckpointError {
    let is_cut = match error {
        GGUFError::Io(error) => error.kind() == io::ErrorKind::UnexpectedEof,
        other => matches!(other, GGUFError::UnexpectedEof),
    };
    let problem = match error {
        _ if is_cut => format!("it is truncated: its {file_size} bytes end within its header"),
        GGUFError::InvalidMagic { .. } => {
            "it is not a GGUF file (a Git LFS pointer or a web page, perhaps)".into()
        }
        GGUFError::UnsupportedVersion(version) => {
            let problem = format!("it has GGUF version {version}, and only version 3 is read");
            return CheckpointError::unsupported(path, problem);
        }
        other => format!("its header is damaged ({other})"),
    };
    damaged(path, problem)
}

fn locate(path: &Path, info: &TensorInfo, data_start: u64) -> Result<GgufTensor, CheckpointError> {
    let name = info.name();
    let Some(tensor_type) = TensorType::of(info.tensor_type()) else {
        let known = BLOCK_TYPES.map(|row| row.1.name()).join(", ");
        let problem = format!(
            "the tensor `{name}` is {}; choose a file that has only F32, F16, BF16, {known}",
            info.tensor_type().name()
        );
        return Err(CheckpointError::unsupported(path, problem));
    };
    let innermost_first = info.shape().dims().iter();
    let tensor = GgufTensor {
        tensor_type,
        shape: innermost_first.rev().map(|&size| size as usize).collect(),
        file: path.into(),
        offset: data_start + info.data_offset(),
    };
    if let TensorType::Blocks(blocks) = tensor_type
        && !tensor.row_len().is_multiple_of(blocks.weights())
    {
        let problem = format!("the rows of the tensor `{name}` are not whole blocks");
        return Err(damaged(path, problem));
    }
    Ok(tensor)
}

/// Part `index` of the split model that `named` belongs to. Parts are `NAME-00001-of-00003.gguf` and so on.
fn split_path(
    path: &Path,
    named: &Gguf,
    index: u64,
    count: u64,
) -> Result<PathBuf, CheckpointError> {
    let numbering = |index: u64| format!("-{:05}-of-{count:05}", index.saturating_add(1));
    let own = numbering(named.count("split.no").unwrap_or(0));
    // A link may have a name of its own, or be one of a set whose targets have none, as in the hub's cache.
    let path = &match path.to_string_lossy().contains(&own) {
        true => path.into(),
        false => path.canonicalize().unwrap_or(path.into()),
    };
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let Some((before, after)) = name.rsplit_once(&own) else {
        let problem = format!(
            "it is one of {count} parts, which are found by their names; give it back its `{own}`"
        );
        return Err(CheckpointError::unsupported(path, problem));
    };
    Ok(path.with_file_name(format!("{before}{}{after}", numbering(index))))
}

fn json_of(value: &MetadataValue) -> Option<Value> {
    Some(match value {
        MetadataValue::U8(number) => (*number).into(),
        MetadataValue::I8(number) => (*number).into(),
        MetadataValue::U16(number) => (*number).into(),
        MetadataValue::I16(number) => (*number).into(),
        MetadataValue::U32(number) => (*number).into(),
        MetadataValue::I32(number) => (*number).into(),
        MetadataValue::U64(number) => (*number).into(),
        MetadataValue::I64(number) => (*number).into(),
        MetadataValue::F32(number) => (*number).into(),
        MetadataValue::F64(number) => (*number).into(),
        MetadataValue::Bool(flag) => (*flag).into(),
        MetadataValue::String(text) => text.as_str().into(),
        MetadataValue::Array(array) if array.len() > MAX_SETTING_LEN => return None,
        MetadataValue::Array(array) => array.iter().map(json_of).collect::<Option<_>>()?,
    })
}
