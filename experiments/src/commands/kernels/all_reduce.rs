//! Holds a backend's collective to sums of small whole numbers, which every format has exactly.

use std::thread;

use anyhow::Result;
use twinfer_kernels_cuda::Cuda;
use twinfer_model::Dtype;
use twinfer_model::backend::{self, AllReduce, Backend, Call, View};

use super::check::Row;
use crate::real::open_ranks;

pub(super) const OP: &str = "all_reduce";
const SHAPE: [usize; 2] = [33, 4096];

/// One rank's largest error in each round: a plain call, and then two replays of a graph if the backend has them.
fn errors(
    backend: &mut dyn Backend,
    dtype: Dtype,
    rank: usize,
    ranks: usize,
) -> backend::Result<f32> {
    let ([rows, width], mut worst, mut graph) = (SHAPE, 0.0f32, None);
    let mut bytes = vec![0; rows * width * dtype.width()];
    let [x, out] = [backend.alloc(bytes.len())?, backend.alloc(bytes.len())?]
        .map(|buffer| View::new(buffer, dtype, width));
    let calls = [Call::AllReduce(AllReduce {
        x,
        out,
        rows,
        ranks,
    })];
    for round in 0..3 {
        let term = |rank: usize, at: usize| ((at + round) * (rank + 1) % 7) as f32 - 3.0;
        backend.write(
            x.buffer,
            &dtype.encode(&Vec::from_iter((0..rows * width).map(|at| term(rank, at)))),
        )?;
        if round == 1 && backend.info().captures {
            graph = Some(backend.capture(&calls)?);
        }
        match graph {
            Some(graph) => backend.replay(graph)?,
            None => backend.run(&calls)?,
        }
        backend.read(out.buffer, 0, &mut bytes)?;
        let error = |(at, sum): (usize, f32)| {
            (sum - (0..ranks).map(|rank| term(rank, at)).sum::<f32>())
                .abs()
                .min(f32::MAX)
        };
        worst = dtype
            .decode(&bytes)
            .into_iter()
            .enumerate()
            .map(error)
            .fold(worst, f32::max);
    }
    Ok(worst)
}

/// `cuda` goes through NCCL, on every GPU that there is. Other backends have two ranks on threads.
pub(super) fn check(name: &str) -> Result<Vec<Row>> {
    let row = |dtype: Dtype| {
        let (ranks, backends) = if name == "cuda" {
            let gpus = Cuda::ranks(dtype, 0..Cuda::count()?)?;
            (
                gpus.len(),
                gpus.into_iter()
                    .map(|gpu| Box::new(gpu) as Box<dyn Backend>)
                    .collect(),
            )
        } else {
            (2, open_ranks(name, dtype, 0..2, 2)?)
        };
        let run = |rank, mut backend: Box<dyn Backend>| {
            errors(&mut *backend, dtype, rank, ranks)
                .inspect_err(|_| backend.breaker().iter().for_each(|breaker| breaker()))
        };
        let errors: backend::Result<Vec<f32>> = thread::scope(|scope| {
            let connected = twinfer_engine::connect(backends).into_iter().enumerate();
            let threads = Vec::from_iter(
                connected.map(|(rank, backend)| scope.spawn(move || run(rank, backend))),
            );
            threads
                .into_iter()
                .map(|thread| thread.join().expect("a rank does not panic"))
                .collect()
        });
        let error = errors.as_ref().map_or(f32::MAX, |errors| {
            errors.iter().copied().fold(0.0, f32::max)
        });
        Ok(Row {
            op: OP,
            shape: format!("{ranks} ranks, {SHAPE:?} of {dtype}"),
            backend: name.into(),
            against: "reference".into(),
            error,
            tolerance: 0.0,
            passed: error == 0.0,
            reason: "the sums are small whole numbers",
            worst: errors.map_or_else(
                |fault| fault.to_string(),
                |errors| format!("errors by rank: {errors:?}"),
            ),
        })
    };
    [Dtype::F32, Dtype::Bf16].into_iter().map(row).collect()
}
