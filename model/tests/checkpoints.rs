//! Folders of weights that are unfinished or damaged. `PROPTEST_CASES` sets how many random ones are tried.

use std::fs;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use tempfile::TempDir;
use twinfer_model::{Checkpoint, Reading, StoredAs};

const INDEX_FILE: &str = "model.safetensors.index.json";
const SHARD_FILE: &str = "model-00001-of-00001.safetensors";
const INDEX: &str = r#"{"metadata":{"total_size":28},"weight_map":{"a":"model-00001-of-00001.safetensors","b":"model-00001-of-00001.safetensors"}}"#;
const HEADER: &str = r#"{"__metadata__":{"format":"pt"},"a":{"dtype":"BF16","shape":[2,3],"data_offsets":[0,12]},"b":{"dtype":"F32","shape":[4],"data_offsets":[12,28]}}"#;
const DATA: [u8; 28] = [0x3f; 28];
const SHAPES: [(&str, &[usize]); 2] = [("a", &[2, 3]), ("b", &[4])];

fn shard(header: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header, &DATA].concat()
}

/// The name and the content of each.
type Files<'a> = &'a [(&'a str, &'a [u8])];

fn folder_of(files: Files) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (name, content) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    folder
}

#[track_caller]
fn assert_refused(folder: &TempDir, words: &str) {
    assert!(Checkpoint::exists(folder.path()), "{words}");
    let error = Checkpoint::open(folder.path(), Reading::Mmap).err();
    let error = error.expect(words).to_string();
    assert!(error.contains(words), "{error}");
}

#[test]
fn a_whole_checkpoint_is_read_and_a_config_is_none() {
    let whole = shard(HEADER.as_bytes());
    let folder = folder_of(&[(INDEX_FILE, INDEX.as_bytes()), (SHARD_FILE, &whole)]);
    let checkpoint = Checkpoint::open(folder.path(), Reading::Mmap).unwrap();
    assert_eq!(checkpoint.get("b", &[4]).unwrap().bytes(), &DATA[12..]);
    let no_weights = folder_of(&[("config.json", b"{}"), ("training_args.bin", b"")]);
    assert!(!Checkpoint::exists(no_weights.path()));
}

#[test]
fn an_unfinished_download_is_an_error_that_names_the_file() {
    let whole = &shard(HEADER.as_bytes())[..];
    let cases: [(Files, &str); 8] = [
        (&[(SHARD_FILE, whole)], "index.json: it is missing"),
        (&[(INDEX_FILE, INDEX.as_bytes())], SHARD_FILE),
        (
            &[(INDEX_FILE, &INDEX.as_bytes()[..50]), (SHARD_FILE, whole)],
            "index.json: EOF",
        ),
        (&[(INDEX_FILE, br#"{"weight_map":{}}"#)], "names no tensors"),
        (&[("model.safetensors.part", whole)], "model.safetensors: "),
        (
            &[(".cache/huggingface/download/abc.incomplete", whole)],
            "model.safetensors: ",
        ),
        (
            &[
                ("model.safetensors", whole),
                ("model.safetensors.aria2", b""),
            ],
            "has not finished",
        ),
        (
            &[("pytorch_model.bin", b"")],
            "pytorch_model.bin: only safetensors",
        ),
    ];
    for (files, words) in cases {
        assert_refused(&folder_of(files), words);
    }
}

#[cfg(unix)]
#[test]
fn a_link_that_leads_nowhere_or_to_no_file_is_an_error() {
    for (target, words) in [
        ("missing", "model.safetensors: "),
        (".", "not a regular file"),
    ] {
        let folder = folder_of(&[]);
        std::os::unix::fs::symlink(target, folder.path().join("model.safetensors")).unwrap();
        assert_refused(&folder, words);
    }
}

/// Where it lands, how many bytes it removes, and what it puts there.
type Edit = (Index, usize, &'static str);

fn edits() -> impl Strategy<Value = Vec<Edit>> {
    let texts = [
        "",
        "0",
        "1",
        "-1",
        "2",
        "12",
        "28",
        "1e9",
        "4294967296",
        "9223372036854775808",
        "18446744073709551615",
        ",",
        ",0",
        ",1",
        "[",
        "]",
        "[]",
        "{}",
        "null",
        "\"",
        "F4",
        "F16",
        "F64",
        "F8_E4M3",
        "BOOL",
        "\\u0000",
        "é",
    ];
    prop::collection::vec((any::<Index>(), 0..5usize, select(texts.to_vec())), 0..3)
}

/// Edits land where a number or a name begins, which is most likely to leave JSON that parses.
fn edited(text: &str, edits: &[Edit]) -> Vec<u8> {
    let mut bytes = text.as_bytes().to_vec();
    for (place, removed, inserted) in edits {
        let begins_a_word = |&at: &usize| {
            bytes[at].is_ascii_alphanumeric() && !bytes[at - 1].is_ascii_alphanumeric()
        };
        let places: Vec<usize> = (1..bytes.len()).filter(begins_a_word).collect();
        let at = *place.get(&places);
        bytes.splice(at..bytes.len().min(at + removed), inserted.bytes());
    }
    bytes
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn a_damaged_file_is_refused_or_gives_tensors_of_the_right_size(
        header_edits in edits(),
        index_edits in prop::option::weighted(0.2, edits()),
        stated_length in prop::option::weighted(0.1, prop_oneof![0..200u64, any::<u64>()]),
        cut in prop::option::weighted(0.1, any::<Index>()),
        reading in select(vec![Reading::Mmap, Reading::Parallel]),
    ) {
        let mut file = shard(&edited(HEADER, &header_edits));
        if let Some(length) = stated_length {
            file[..8].copy_from_slice(&length.to_le_bytes());
        }
        if let Some(cut) = cut {
            file.truncate(cut.index(file.len()));
        }
        let index = edited(INDEX, &index_edits.unwrap_or_default());
        let folder = folder_of(&[(INDEX_FILE, &index), (SHARD_FILE, &file)]);
        let Ok(checkpoint) = Checkpoint::open(folder.path(), reading) else {
            return Ok(());
        };
        for (name, shape) in SHAPES {
            let Ok(tensor) = checkpoint.get(name, shape) else { continue };
            let width = match tensor.dtype {
                StoredAs::Native(dtype) => dtype.width(),
                StoredAs::F16 => 2,
            };
            let numbers: usize = shape.iter().product();
            prop_assert_eq!(tensor.bytes().len(), numbers * width);
            prop_assert_eq!(tensor.to_f32().len(), numbers);
        }
    }
}
