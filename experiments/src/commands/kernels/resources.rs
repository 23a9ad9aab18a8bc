use anyhow::Result;
use serde_json::json;
use twinfer_kernels_cpu::conformance::{Case, benchmarks};
use twinfer_kernels_cuda::{Cuda, Emulator, Resources};
use twinfer_model::{Dtype, Op, Pointwise};

use crate::report::{Report, table};
use crate::scenario::load_profile;

/// The passes over rows that are too brief to be worth timing, at the 397B's sizes.
const SMALL: [(Pointwise, u32, usize); 7] = [
    (Pointwise::Embed, 8192, 4096),
    (Pointwise::OutputGate, 8192, 1024),
    (Pointwise::GatedNorm, 8192, 1024),
    (Pointwise::Swiglu, 8192, 128),
    (Pointwise::SharedAdd, 8192, 4096),
    (Pointwise::Select, 64, 4096),
    (Pointwise::Argmax, 64, 248_320),
];

pub(super) fn run(selected: &str) -> Result<Report> {
    let small = SMALL.map(|(kind, rows, width)| {
        (
            format!("{kind:?}, {rows} rows"),
            Op::Pointwise { kind, rows, width },
        )
    });
    let (device, mut cases, mut rows) = (load_profile("h100")?.device, Vec::new(), Vec::new());
    for (label, op) in benchmarks(true).into_iter().chain(small) {
        let Some(case) = Case::of(op, Dtype::Bf16).filter(|case| case.op().contains(selected))
        else {
            continue;
        };
        let (mut cuda, [bytes, flops], micros) = (
            Cuda::emulated(case.mode, Emulator::default())?,
            device.demands(&op),
            device.roofline_micros(&op),
        );
        let (call, mut launches) = (case.prepare(&mut cuda)?, Vec::new());
        let mut work = [
            label.clone(),
            format!("{:.2}", bytes / 1e6),
            format!("{:.2}", flops / 1e9),
            format!("{micros:.1}"),
        ];
        for each @ &Resources {
            kernel,
            blocks,
            threads,
            registers,
            shared_bytes,
            ..
        } in &cuda.resources(call)?
        {
            let counts = [blocks, threads, registers, shared_bytes.div_ceil(1024)]
                .map(|count| count.to_string());
            rows.push(
                [
                    &std::mem::take(&mut work)[..],
                    &[kernel.into()],
                    &counts,
                    &[format!("{:.0}%", 100.0 * each.occupancy())],
                ]
                .concat(),
            );
            launches.push(json!({
                "kernel": kernel, "blocks": blocks, "threads": threads, "registers": registers,
                "shared_bytes": shared_bytes, "occupancy": each.occupancy(),
            }));
        }
        cases.push(json!({"op": case.op(), "label": label, "bytes": bytes, "flops": flops, "roofline_micros": micros, "launches": launches}));
    }
    let header = [
        "Operation",
        "MB",
        "GFLOP",
        "roofline, µs",
        "kernel",
        "blocks",
        "threads",
        "registers",
        "shared KiB",
        "occupancy",
    ];
    Ok(Report::new(
        json!({"cases": cases}),
        table(&header, 1, rows),
    ))
}
