//! Hand-made faults, each with the message that must name it.

use twinfer_kernels_cpu::Cpu;
use twinfer_model::Dtype;
use twinfer_model::backend::*;

use crate::step::{ROWS, TinyStep, backends, segments};

/// Part of the expected cause, and what makes something valid wrong.
type PlantedFault<T> = (&'static str, fn(&mut T));

const NO_BUFFER: Buffer = Buffer(99);

#[track_caller]
fn assert_invalid<T: std::fmt::Debug>(
    result: Result<T>,
    expected_call: &str,
    expected_cause: &str,
) {
    match result {
        Err(BackendError::InvalidCall { call, cause })
            if call == expected_call && cause.contains(expected_cause) => {}
        other => {
            panic!("expected {expected_call} to fail with {expected_cause:?}, but got {other:?}")
        }
    }
}

#[track_caller]
fn assert_refused(kind: &str, call_of: fn(&TinyStep) -> Call, faults: &[PlantedFault<TinyStep>]) {
    for (cause, plant) in faults {
        for backend in backends() {
            let mut step = TinyStep::on(backend);
            plant(&mut step);
            let calls = [call_of(&step)];
            let name = format!("call 0 ({kind})");
            assert_invalid(step.backend.run(&calls), &name, cause);
            assert_invalid(step.backend.time(&calls), &name, cause);
        }
    }
}

fn rewrite(step: &mut TinyStep, change: impl FnOnce(&mut [Segment])) {
    let mut segments = segments();
    change(&mut segments);
    step.tables.write(&mut *step.backend, &segments).unwrap();
}

/// The tables of a [`TinyStep`] have one group.
fn set_row_word(step: &mut TinyStep, row: usize, word: usize, value: u32) {
    step.set_word(step.tables.rows, row * 5 + word, value)
        .unwrap();
}

fn set_sequence_word(step: &mut TinyStep, sequence: usize, word: usize, value: u32) {
    step.set_word(step.tables.sequences, sequence * 6 + word, value)
        .unwrap();
}

#[test]
fn the_step_is_valid_until_a_fault_is_planted() {
    for backend in backends() {
        let mut step = TinyStep::on(backend);
        step.backend.run(&step.calls()).unwrap();
        let summed = step.backend.run(&[Call::AllReduce(step.all_reduce)]);
        assert!(matches!(summed, Err(BackendError::Unsupported(_))));
    }
}

#[test]
fn a_call_may_leave_out_its_last_sequences() {
    for backend in backends() {
        let mut step = TinyStep::on(backend);
        for sequences in [2, 0] {
            let mut part = step.attend.part;
            part.batch.sequences = sequences;
            (step.attend.part, step.conv.part, step.delta.part) = (part, part, part);
            step.backend.run(&step.calls()).unwrap();
        }
    }
}

#[test]
fn rows_that_go_to_no_expert_become_zeros() {
    for backend in backends() {
        let mut step = TinyStep::on(backend);
        let out = step.experts.out;
        step.set_word(out.buffer, 0, 1f32.to_bits()).unwrap();
        step.experts.top_k = 0;
        step.backend.run(&[Call::Experts(step.experts)]).unwrap();
        let mut first_word = [1; 4];
        step.backend.read(out.buffer, 0, &mut first_word).unwrap();
        assert_eq!(first_word, [0; 4]);
    }
}

#[test]
fn a_step_with_no_sequences_does_nothing() {
    for backend in backends() {
        let mut step = TinyStep::on(backend);
        let part = step.tables.write(&mut *step.backend, &[]).unwrap().all;
        let calls = [
            Call::Attend(Attend {
                part,
                ..step.attend
            }),
            Call::Conv(Conv { part, ..step.conv }),
            Call::Gemm(Gemm {
                rows: 0,
                ..step.gemm
            }),
        ];
        step.backend.run(&calls).unwrap();
    }
}

#[test]
#[rustfmt::skip]
fn a_view_must_lie_in_its_buffer_with_its_rows_apart() {
    assert_refused("Gate", |s| Call::Gate(s.gate), &[
        ("`x` names buffer 99, which does not exist", |s| s.gate.x.buffer = NO_BUFFER),
        ("`x` needs 288 bytes", |s| s.gate.rows += 1),
        ("`out` needs 260 bytes", |s| s.gate.out.offset = 1),
        ("`gate` needs 284 bytes", |s| s.gate.gate.stride += 1),
        ("`out` needs", |s| s.gate.out.offset = usize::MAX),
        ("`out` needs", |s| s.gate.out.offset = 1 << 62),
        ("`out` needs", |s| s.gate.out.stride = usize::MAX / 7 + 2),
        ("`x` needs", |s| s.gate.rows = usize::MAX),
        ("`out` has rows that overlap", |s| s.gate.out.stride -= 1),
        ("`out` has rows that overlap", |s| s.gate.out.stride = 0),
        ("`x` has no columns", |s| s.gate.x.width = 0),
        ("`x` is bfloat16, but must be float32", |s| s.gate.x.dtype = Dtype::Bf16),
        ("`out` is 7 wide, but must be 8 wide", |s| s.gate.out.width -= 1),
        ("`gate` is 8 wide, but must be 1 wide", |s| s.gate.gating = Gating::AddScaled),
        ("with `gate`", |s| s.gate.out = s.gate.gate),
    ]);
}

#[test]
#[rustfmt::skip]
fn bad_pointwise_calls_are_refused() {
    assert_refused("Embed", |s| Call::Embed(s.embed), &[
        ("`table` names matrix 99", |s| s.embed.table.id = 99),
        ("was loaded with", |s| s.embed.table.shape.rows += 40),
        ("`table` is fp8_e4m3", |s| s.embed.table = s.gemm.weights),
        ("`tokens` needs", |s| s.embed.tokens.stride += 1),
        ("`out` is 4 wide", |s| s.embed.out.width = 4),
        ("with `tokens`", |s| s.embed.out.buffer = s.tables.rows),
    ]);
    assert_refused("Norm", |s| Call::Norm(s.norm), &[
        ("with `residual`", |s| s.norm.residual = s.norm.out),
        ("with `x`", |s| s.norm.residual = s.norm.x),
        ("`residual` is bfloat16", |s| s.norm.residual.dtype = Dtype::Bf16),
        ("`weight` needs 32 bytes", |s| s.norm.weight = s.delta.decay),
    ]);
    assert_refused("GatedNorm", |s| Call::GatedNorm(s.gated_norm), &[
        ("`dim` is 0", |s| s.gated_norm.dim = 0),
        ("`dim` is 3", |s| s.gated_norm.dim = 3),
        ("`gate` is 4 wide", |s| s.gated_norm.gate.width = 4),
        ("`weight` needs 32 bytes", |s| s.gated_norm.weight = s.delta.decay),
    ]);
    assert_refused("Select", |s| Call::Select(s.select), &[
        ("selects row 8, but the last row of `x` is 7", |s| set_row_word(s, 0, 3, ROWS as u32)),
        ("selects row 7, but the last row of `x` is 6", |s| s.select.x.offset = 1),
        ("`indices` needs", |s| s.select.indices.offset = usize::MAX),
        ("with `x`", |s| s.select.out = s.select.x),
    ]);
    assert_refused("Argmax", |s| Call::Argmax(s.argmax), &[
        ("`out` needs 32 bytes", |s| s.argmax.out = s.delta.decay),
        ("`logits` is bfloat16", |s| s.argmax.logits.dtype = Dtype::Bf16),
        ("with `logits`", |s| s.argmax.out = s.argmax.logits.buffer),
    ]);
    assert_refused("AllReduce", |s| Call::AllReduce(s.all_reduce), &[
        ("`x` needs", |s| s.all_reduce.rows += 1),
        ("`out` is bfloat16", |s| s.all_reduce.out.dtype = Dtype::Bf16),
        ("`x` has gaps", |s| s.all_reduce.x = s.rotary.x.columns(0, 8)),
    ]);
}

#[test]
#[rustfmt::skip]
fn bad_products_are_refused() {
    assert_refused("Gemm", |s| Call::Gemm(s.gemm), &[
        ("`weights` names matrix 99", |s| s.gemm.weights.id = 99),
        ("was loaded with", |s| s.gemm.weights.shape.block = None),
        ("`weights` is a stack of 2", |s| s.gemm.weights = s.experts.gate_up),
        ("`x` is 4 wide", |s| s.gemm.x.width = 4),
        ("`out` is 4 wide", |s| s.gemm.out = s.delta.out),
        ("`out` has rows that overlap", |s| s.gemm.out.stride = 4),
        ("with `x`", |s| s.gemm.out = s.gemm.x),
    ]);
    assert_refused("Experts", |s| Call::Experts(s.experts), &[
        ("`top_k` is 4", |s| s.experts.top_k = 4),
        ("`logits` has no columns", |s| s.experts.logits.width = 0),
        ("`first_expert` is 2", |s| s.experts.first_expert = 2),
        ("`first_expert` is", |s| s.experts.first_expert = usize::MAX),
        ("does not go with", |s| s.experts.gate_up = s.experts.down),
        ("was loaded with", |s| s.experts.down.shape.stack += 1),
        ("`logits` needs", |s| s.experts.logits.offset = 1),
    ]);
}

#[test]
#[rustfmt::skip]
fn bad_calls_on_the_kv_cache_are_refused() {
    assert_refused("Rotary", |s| Call::Rotary(s.rotary), &[
        ("`x` is 12 wide", |s| s.rotary.x.width = 12),
        ("`angles` is 3 wide", |s| s.rotary.angles.width = 3),
        ("`angles` is 8 wide", |s| s.rotary.angles = s.gate.x),
        ("`norms` needs 32 bytes", |s| s.rotary.norms = Some(s.delta.decay)),
        ("with `cache`", |s| s.rotary.cache.buffer = s.rotary.out.buffer),
        ("with `tables.rows`", |s| s.rotary.cache.buffer = s.tables.rows),
        ("block 6, but `cache` has 6 pages", |s| rewrite(s, |all| all[2].blocks[1] = 6)),
        ("rows 3..8 belong to no sequence", |s| s.rotary.part.batch.sequences -= 1),
        ("sequences 2 and 0 both write slot 1 of block 2", |s| rewrite(s, |all| all[2].blocks[0] = 2)),
        ("sequences 2 and 2 both write slot 0 of block 4", |s| rewrite(s, |all| all[2].blocks[1] = 4)),
    ]);
    assert_refused("Attend", |s| Call::Attend(s.attend), &[
        ("`cache.heads`", |s| s.attend.cache.heads.kv = 0),
        ("`cache.heads`", |s| s.attend.cache.heads.kv = 3),
        ("`cache.block_size` is zero", |s| s.attend.cache.block_size = 0),
        ("a page's content takes 128", |s| s.attend.cache.dtype = Dtype::F32),
        ("a page's content takes", |s| s.attend.cache.block_size = 1 << 62),
        ("no multiple of a number's 2 bytes", |s| s.attend.cache.page_bytes += 1),
        ("block 5, but `cache` has 5 pages", |s| s.attend.cache.page_bytes += 2),
        ("`queries` is 4 wide", |s| s.attend.queries.width = 4),
        ("block 4294967295", |s| rewrite(s, |all| all[0].blocks[0] = u32::MAX)),
        ("sequence 2 needs 3 blocks", |s| rewrite(s, |all| all[2].start = 4)),
    ]);
}

#[test]
#[rustfmt::skip]
fn bad_calls_on_gdn_states_are_refused() {
    assert_refused("Conv", |s| Call::Conv(s.conv), &[
        ("`states.gdn`", |s| s.conv.states.gdn.conv_kernel = 0),
        ("`states.group` is 1", |s| s.conv.states.group = 1),
        ("a page's content takes 96", |s| s.conv.states.page_bytes -= 4),
        ("`weight` needs 96 bytes", |s| s.conv.weight = s.norm.weight),
        ("block 5, but `states` has 5 pages", |s| rewrite(s, |all| all[1].read = vec![5])),
        ("block 4, which sequence 2 also uses", |s| rewrite(s, |all| all[0].saves[0].1 = vec![4])),
    ]);
    assert_refused("Delta", |s| Call::Delta(s.delta), &[
        ("`states.gdn`", |s| s.delta.states.gdn.key_heads = 3),
        ("a page's content takes", |s| s.delta.states.gdn.key_dim = 1 << 63),
        ("`gates` is 2 wide", |s| s.delta.gates.width = 2),
        ("`decay` names buffer 99", |s| s.delta.decay = NO_BUFFER),
        ("with `states`", |s| s.delta.out.buffer = s.delta.states.buffer),
        ("block 5, but `states` has 5 pages", |s| rewrite(s, |all| all[2].saves[0].1 = vec![5])),
        ("block 1, which sequence 1 also uses", |s| rewrite(s, |all| all[1].read = vec![1])),
    ]);
}

#[test]
#[rustfmt::skip]
fn tables_must_agree_with_the_call_and_with_each_other() {
    assert_refused("Attend", |s| Call::Attend(s.attend), &[
        ("`tables.rows` needs", |s| s.attend.part.batch.tokens += 1),
        ("`tables.rows` needs", |s| s.attend.part.first_row = usize::MAX),
        ("`tables.rows` needs", |s| s.attend.part.tables.groups = usize::MAX),
        ("`tables.sequences` needs", |s| s.attend.part.first_sequence = 1),
        ("`tables.blocks` names buffer 99", |s| s.attend.part.tables.blocks = NO_BUFFER),
        ("sequence 2 has rows 3..8", |s| s.attend.part.batch.tokens -= 1),
        ("sequence 1 has rows 0..2", |s| set_sequence_word(s, 1, 0, 0)),
        ("block table at 6", |s| set_sequence_word(s, 1, 3, 6)),
        ("row 3 names sequence 0", |s| set_row_word(s, 3, 1, 0)),
        ("row 3 has position 9", |s| set_row_word(s, 3, 2, 9)),
    ]);
}

#[test]
fn sequences_may_share_what_they_only_read() {
    for backend in backends() {
        let mut step = TinyStep::on(backend);
        rewrite(&mut step, |all| {
            all[0].blocks[0] = all[2].blocks[0];
            all[0].read = all[1].read.clone();
        });
        step.backend.run(&step.calls()).unwrap();
    }
}

#[test]
fn each_layers_pool_must_hold_the_blocks() {
    for backend in backends() {
        let mut step = TinyStep::on(backend);
        let mut smaller = step.attend;
        smaller.cache.buffer = step.backend.alloc(smaller.cache.page_bytes).unwrap();
        let calls = [Call::Attend(step.attend), Call::Attend(smaller)];
        assert_invalid(
            step.backend.run(&calls),
            "call 1 (Attend)",
            "`cache` has 1 pages",
        );
    }
}

#[test]
fn a_table_is_checked_again_after_a_call_writes_over_it() {
    for backend in backends() {
        let mut step = TinyStep::on(backend);
        let floats_over_blocks = Select {
            x: step.select.x.columns(0, 1),
            out: View::new(step.tables.blocks, Dtype::F32, 1),
            ..step.select
        };
        let attend = Call::Attend(step.attend);
        let calls = [attend, Call::Select(floats_over_blocks), attend];
        assert_invalid(
            step.backend.run(&calls),
            "call 2 (Attend)",
            "the tables name block",
        );
    }
}

#[test]
fn a_bad_shape_stops_the_calls_before_it_too() {
    for backend in backends() {
        let mut step = TinyStep::on(backend);
        let zeros = [0; 4];
        step.backend.write(step.gate.out.buffer, &zeros).unwrap();
        step.gemm.rows += 1;
        let calls = [Call::Gate(step.gate), Call::Gemm(step.gemm)];
        assert_invalid(step.backend.run(&calls), "call 1 (Gemm)", "`x` needs");
        let mut first = [1; 4];
        step.backend
            .read(step.gate.out.buffer, 0, &mut first)
            .unwrap();
        assert_eq!(first, zeros);
    }
}

#[test]
fn copies_must_stay_within_the_bytes_that_were_asked_for() {
    for mut backend in backends() {
        let buffer = backend.alloc(6).unwrap();
        backend.write_at(buffer, 4, &[1, 2]).unwrap();
        assert_invalid(
            backend.write_at(buffer, 4, &[0; 3]),
            "write_at",
            "needs 7 bytes",
        );
        assert_invalid(
            backend.write_at(buffer, 2, &[0]),
            "write_at",
            "no multiple of 4",
        );
        assert_invalid(
            backend.write_at(buffer, usize::MAX - 3, &[0; 4]),
            "write_at",
            "needs",
        );
        assert_invalid(backend.write(NO_BUFFER, &[]), "write_at", "does not exist");
        assert_invalid(
            backend.read(buffer, 5, &mut [0; 2]),
            "read",
            "needs 7 bytes",
        );
        assert_invalid(backend.read(buffer, usize::MAX, &mut [0]), "read", "needs");
        assert_invalid(
            backend.read(NO_BUFFER, 0, &mut []),
            "read",
            "does not exist",
        );
    }
}

#[test]
fn an_impossible_size_is_out_of_memory() {
    for mut backend in backends() {
        for bytes in [usize::MAX, usize::MAX - 3, 1 << 62] {
            assert!(matches!(
                backend.alloc(bytes),
                Err(BackendError::OutOfMemory { .. })
            ));
        }
        let tables = Tables::new(&mut *backend, 0, [1 << 60, 1, 1]);
        assert!(matches!(tables, Err(BackendError::OutOfMemory { .. })));
    }
}

const FP8_SHAPE: MatrixShape = MatrixShape {
    stack: 1,
    rows: 4,
    columns: 4,
    block: Some([2, 2]),
};

fn load(backend: &mut dyn Backend, shape: MatrixShape) -> Result<Matrix> {
    backend.load(&HostMatrix {
        shape,
        data: &[0; 16],
        scales: &[1.0; 4],
    })
}

#[test]
#[rustfmt::skip]
fn weights_must_fill_a_valid_shape() {
    let faults = [
        ("`shape` is empty", MatrixShape { columns: 0, ..FP8_SHAPE }),
        ("`data` has 16 bytes, but the shape needs 32", MatrixShape { block: None, ..FP8_SHAPE }),
        ("`data` has 16 bytes", MatrixShape { stack: 1 << 62, ..FP8_SHAPE }),
        ("`scales` has 4 numbers, but the shape needs 8", MatrixShape { block: Some([1, 2]), ..FP8_SHAPE }),
        ("a side of 0", MatrixShape { block: Some([0, 2]), ..FP8_SHAPE }),
        ("a side of 3", MatrixShape { block: Some([2, 3]), ..FP8_SHAPE }),
        ("a side of 256", MatrixShape { block: Some([2, 256]), ..FP8_SHAPE }),
    ];
    for mut backend in backends() {
        for (cause, shape) in faults {
            assert_invalid(load(&mut *backend, shape), "load", cause);
        }
        assert_eq!(load(&mut *backend, FP8_SHAPE).unwrap().id, 0);
    }
}

#[test]
fn the_tuned_backend_refuses_a_scale_for_each_column() {
    let shape = MatrixShape {
        block: Some([4, 1]),
        ..FP8_SHAPE
    };
    let loaded = load(&mut Cpu::new(Dtype::F32).unwrap(), shape);
    assert!(matches!(loaded, Err(BackendError::Unsupported(_))));
}

#[test]
fn a_segment_that_cannot_be_written_is_refused() {
    let faults: [PlantedFault<Segment>; 3] = [
        ("more samples than tokens", |segment| segment.samples = 2),
        ("do not fit in 32 bits", |segment| segment.start = u32::MAX),
        ("without a block for each group", |segment| {
            segment.saves[0].1.clear()
        }),
    ];
    let [mut backend, ..] = backends();
    let tables = Tables::new(&mut *backend, 1, [1, 1, 2]).unwrap();
    for (cause, plant) in faults {
        let mut segment = segments().remove(0);
        plant(&mut segment);
        assert_invalid(
            tables.write(&mut *backend, &[segment]),
            "Tables::write",
            cause,
        );
    }
}
