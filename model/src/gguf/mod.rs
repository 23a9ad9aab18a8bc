//! GGUF, the format of llama.cpp: a model's shape, its tokenizer and its weights, in one file or a numbered few.

mod blocks;
mod config;
mod file;
mod names;

pub(crate) use blocks::BlockType;
pub use file::Gguf;
pub(crate) use file::TensorType;
pub(crate) use names::{Change, Order, Renamer, TensorView};
