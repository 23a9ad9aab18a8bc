//! The operations of `twinfer kernels bench` under criterion, on every backend that opens.

use criterion::Criterion;
use twinfer_kernels_cpu::Cpu;
use twinfer_kernels_cuda::{Cuda, Emulator};
use twinfer_kernels_reference::conformance::{Case, benchmarks};
use twinfer_model::Dtype::Bf16;
use twinfer_model::backend::{Backend, Result};

type Open = fn() -> Result<Box<dyn Backend>>;

const BACKENDS: &[(&str, Open)] = &[
    ("cpu", || Ok(Box::new(Cpu::new(Bf16)?))),
    ("cuda", || Ok(Box::new(Cuda::gpu(Bf16, 0)?))),
    ("cuda-emulated", || {
        Ok(Box::new(Cuda::emulated(Bf16, Emulator::default())?))
    }),
    #[cfg(feature = "cubecl")]
    ("cubecl", || twinfer_kernels_cubecl::open(Bf16)),
];

fn main() {
    let mut criterion = Criterion::default().sample_size(10).configure_from_args();
    for &(name, open) in BACKENDS {
        let Ok(is_gpu) = open().map(|backend| backend.info().gpu_memory.is_some()) else {
            continue;
        };
        let mut group = criterion.benchmark_group(if is_gpu {
            name.into()
        } else {
            format!("{name} (not a GPU time)")
        });
        for (label, op) in benchmarks(is_gpu) {
            let mut prepared = None;
            group.bench_function(label, |bencher| {
                let (backend, call) = prepared.get_or_insert_with(|| {
                    let mut backend = open().unwrap();
                    let call = Case::of(op, Bf16).unwrap().prepare(&mut *backend).unwrap();
                    (backend, call)
                });
                bencher.iter_custom(|count| backend.time(&vec![*call; count as usize]).unwrap());
            });
        }
    }
    criterion.final_summary();
}
