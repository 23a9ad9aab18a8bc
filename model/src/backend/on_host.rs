//! The [tower's operations](super::tower) as their definitions state them, on the host, for a backend that has no kernels
//! for them. The reference backend is one.

use rayon::prelude::*;

use super::error::Result;
use super::interface::Backend;
use super::rows::{read_rows, write_rows};
use super::tensor::{Buffer, View};
use super::tower::{AddBias, AfterBias, FullAttention, LayerNorm, Rotate, gelu};
use crate::Dtype;

fn read_vector(
    backend: &mut (impl Backend + ?Sized),
    buffer: Buffer,
    len: usize,
) -> Result<Vec<f32>> {
    read_rows(backend, View::new(buffer, Dtype::F32, len), 1)
}

pub(super) fn add_bias(backend: &mut (impl Backend + ?Sized), call: &AddBias) -> Result<()> {
    let x = read_rows(backend, call.x, call.rows)?;
    let bias = read_vector(backend, call.bias, call.x.width)?;
    let mut out = read_rows(backend, call.out, call.rows)?;
    for ((out, x), bias) in out.iter_mut().zip(x).zip(bias.iter().cycle()) {
        let sum = x + bias;
        *out = match call.then {
            AfterBias::Store => sum,
            AfterBias::Accumulate => *out + sum,
            AfterBias::Gelu => gelu(sum),
            AfterBias::GeluTanh => {
                let inner = sum * (AfterBias::GELU_LINEAR + AfterBias::GELU_CUBIC * sum * sum);
                sum / (1.0 + (-inner).exp())
            }
        };
    }
    write_rows(backend, call.out, &out)
}

pub(super) fn layer_norm(backend: &mut (impl Backend + ?Sized), call: &LayerNorm) -> Result<()> {
    let width = call.x.width;
    let mut x = read_rows(backend, call.x, call.rows)?;
    let weight_and_bias = read_vector(backend, call.weight_and_bias, 2 * width)?;
    let (weight, bias) = weight_and_bias.split_at(width);
    for row in x.chunks_mut(width) {
        let mean = row.iter().sum::<f32>() / width as f32;
        let variance = row.iter().map(|x| (x - mean).powi(2)).sum::<f32>() / width as f32;
        let deviation = (variance + call.eps).sqrt();
        for ((x, weight), bias) in row.iter_mut().zip(weight).zip(bias) {
            *x = (*x - mean) / deviation * weight + bias;
        }
    }
    write_rows(backend, call.out, &x)
}

pub(super) fn rotate(backend: &mut (impl Backend + ?Sized), call: &Rotate) -> Result<()> {
    let dim = call.angles.width;
    let mut x = read_rows(backend, call.x, call.rows)?;
    let angles = read_rows(backend, call.angles, call.rows)?;
    for (row, angles) in x.chunks_mut(call.x.width).zip(angles.chunks(dim)) {
        let (cosines, sines) = angles.split_at(dim / 2);
        for head in row.chunks_mut(dim) {
            for (pair, (cos, sin)) in cosines.iter().zip(sines).enumerate() {
                let [first, second] = [head[pair], head[pair + dim / 2]];
                head[pair] = first * cos - second * sin;
                head[pair + dim / 2] = second * cos + first * sin;
            }
        }
    }
    write_rows(backend, call.x, &x)
}

pub(super) fn full_attention(
    backend: &mut (impl Backend + ?Sized),
    call: &FullAttention,
) -> Result<()> {
    let FullAttention { dim, rows, .. } = *call;
    let heads = call.heads();
    let qkv = read_rows(backend, call.qkv, rows)?;
    let vector = |row: usize, part: usize, head: usize| {
        &qkv[((3 * row + part) * heads + head) * dim..][..dim]
    };
    let mut out = vec![0.0; rows * heads * dim];
    out.par_chunks_mut(dim)
        .enumerate()
        .for_each(|(index, out)| {
            let head = index % heads;
            let query = vector(index / heads, 0, head);
            let score = |row| dot(query, vector(row, 1, head)) / (dim as f32).sqrt();
            let weights = softmax((0..rows).map(score).collect());
            for (row, weight) in weights.into_iter().enumerate() {
                for (out, value) in out.iter_mut().zip(vector(row, 2, head)) {
                    *out += weight * value;
                }
            }
        });
    write_rows(backend, call.out, &out)
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn softmax(scores: Vec<f32>) -> Vec<f32> {
    let largest = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let weights = Vec::from_iter(scores.iter().map(|score| (score - largest).exp()));
    let total: f32 = weights.iter().sum();
    weights.iter().map(|weight| weight / total).collect()
}
