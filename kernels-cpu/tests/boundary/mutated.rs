//! Random changes to valid calls and tables.

use std::cell::Cell;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};
use twinfer_model::Dtype;
use twinfer_model::backend::*;

use crate::step::{TinyStep, backends};

const CASES: u32 = 1500;

/// The words of each table of a [`TinyStep`].
const ROWS_WORDS: usize = 40;
const SEQUENCES_WORDS: usize = 18;
const BLOCKS_WORDS: usize = 5;

/// Every field of a call that a kernel computes an address from.
#[derive(Default)]
struct Fields<'a> {
    sizes: Vec<&'a mut usize>,
    counts: Vec<&'a mut u32>,
    dtypes: Vec<&'a mut Dtype>,
}

impl<'a> Fields<'a> {
    fn sizes<const N: usize>(mut self, sizes: [&'a mut usize; N]) -> Self {
        self.sizes.extend(sizes);
        self
    }

    fn views<const N: usize>(mut self, views: [&'a mut View; N]) -> Self {
        for View {
            buffer,
            dtype,
            offset,
            stride,
            width,
        } in views
        {
            self.sizes.extend([&mut buffer.0, offset, stride, width]);
            self.dtypes.push(dtype);
        }
        self
    }

    fn column(self, column: &'a mut Column) -> Self {
        self.sizes([&mut column.buffer.0, &mut column.offset, &mut column.stride])
    }

    fn matrix(mut self, Matrix { id, shape }: &'a mut Matrix) -> Self {
        self.sizes.extend(shape.block.iter_mut().flatten());
        self.sizes([id, &mut shape.stack, &mut shape.rows, &mut shape.columns])
    }

    fn part(mut self, part: &'a mut SequenceRange) -> Self {
        let Tables {
            rows,
            sequences,
            blocks,
            groups,
        } = &mut part.tables;
        let batch = &mut part.batch;
        self.counts.extend([
            &mut batch.sequences,
            &mut batch.tokens,
            &mut batch.longest_chunk,
        ]);
        self.sizes([&mut rows.0, &mut sequences.0, &mut blocks.0, groups])
            .sizes([&mut part.first_sequence, &mut part.first_row])
    }

    fn cache(mut self, cache: &'a mut KvCache) -> Self {
        self.dtypes.push(&mut cache.dtype);
        let heads = &mut cache.heads;
        self.sizes([
            &mut cache.buffer.0,
            &mut cache.page_bytes,
            &mut cache.block_size,
        ])
        .sizes([&mut heads.query, &mut heads.kv, &mut heads.dim])
    }

    fn states(mut self, states: &'a mut States) -> Self {
        self.dtypes
            .extend([&mut states.dtype, &mut states.window_dtype]);
        let gdn = &mut states.gdn;
        self.sizes([
            &mut states.buffer.0,
            &mut states.page_bytes,
            &mut states.group,
        ])
        .sizes([
            &mut gdn.key_heads,
            &mut gdn.value_heads,
            &mut gdn.conv_kernel,
        ])
        .sizes([&mut gdn.key_dim, &mut gdn.value_dim])
    }

    #[rustfmt::skip]
    fn of(call: &'a mut Call) -> Self {
        let new = Self::default();
        match call {
            Call::Embed(c) => new.views([&mut c.out]).matrix(&mut c.table).column(&mut c.tokens).sizes([&mut c.rows]),
            Call::Norm(c) => new.views([&mut c.x, &mut c.residual, &mut c.out]).sizes([&mut c.weight.0, &mut c.rows]),
            Call::Gemm(c) => new.views([&mut c.x, &mut c.out]).matrix(&mut c.weights).sizes([&mut c.rows]),
            Call::Rotary(c) => new.views([&mut c.x, &mut c.angles, &mut c.out]).cache(&mut c.cache).part(&mut c.part)
                .sizes([&mut c.norms.as_mut().unwrap().0]),
            Call::Attend(c) => new.views([&mut c.queries, &mut c.out]).cache(&mut c.cache).part(&mut c.part),
            Call::Conv(c) => new.views([&mut c.x, &mut c.out]).states(&mut c.states).part(&mut c.part)
                .sizes([&mut c.weight.0]),
            Call::Delta(c) => new.views([&mut c.x, &mut c.gates, &mut c.out]).states(&mut c.states).part(&mut c.part)
                .sizes([&mut c.decay.0]),
            Call::GatedNorm(c) => new.views([&mut c.x, &mut c.gate, &mut c.out])
                .sizes([&mut c.weight.0, &mut c.dim, &mut c.rows]),
            Call::Gate(c) => new.views([&mut c.x, &mut c.gate, &mut c.out]).sizes([&mut c.rows]),
            Call::Experts(c) => new.views([&mut c.x, &mut c.logits, &mut c.out]).matrix(&mut c.gate_up)
                .matrix(&mut c.down).sizes([&mut c.top_k, &mut c.first_expert, &mut c.rows]),
            Call::Select(c) => new.views([&mut c.x, &mut c.out]).column(&mut c.indices).sizes([&mut c.rows]),
            Call::Argmax(c) => new.views([&mut c.logits]).sizes([&mut c.out.0, &mut c.rows]),
            Call::AllReduce(c) => new.views([&mut c.x, &mut c.out]).sizes([&mut c.rows, &mut c.ranks]),
        }
    }
}

#[derive(Clone, Copy, Debug)]
enum Change {
    Add(isize),
    Set(usize),
}

impl Change {
    fn applied_to(self, value: usize) -> usize {
        match self {
            Self::Add(amount) => value.wrapping_add_signed(amount),
            Self::Set(value) => value,
        }
    }
}

/// Near misses, small numbers that may name another buffer, and numbers that wrap around when they are multiplied.
fn change() -> impl Strategy<Value = Change> {
    let huge = vec![
        u32::MAX as usize,
        1 << 32,
        1 << 61,
        1 << 62,
        1 << 63,
        usize::MAX,
    ];
    prop_oneof![
        (-2..=2isize).prop_map(Change::Add),
        (0..3usize).prop_map(Change::Set),
        (0..20usize).prop_map(Change::Set),
        select(huge).prop_map(Change::Set),
    ]
}

#[derive(Clone, Debug)]
struct Mutation {
    field: Index,
    change: Change,
}

fn mutations(max_count: usize) -> impl Strategy<Value = Vec<Mutation>> {
    let one = (any::<Index>(), change()).prop_map(|(field, change)| Mutation { field, change });
    prop::collection::vec(one, 0..=max_count)
}

fn mutate_call(call: &mut Call, Mutation { field, change }: &Mutation) {
    let Fields {
        mut sizes,
        mut counts,
        mut dtypes,
    } = Fields::of(call);
    let index = field.index(sizes.len() + counts.len() + dtypes.len());
    if let Some(size) = sizes.get_mut(index) {
        **size = change.applied_to(**size);
    } else if let Some(count) = counts.get_mut(index - sizes.len()) {
        **count = change.applied_to(**count as usize) as u32;
    } else {
        let all = [Dtype::F32, Dtype::Bf16, Dtype::E4m3, Dtype::E5m2];
        *dtypes[index - sizes.len() - counts.len()] = all[change.applied_to(0) % all.len()];
    }
}

fn mutate_tables(step: &mut TinyStep, Mutation { field, change }: &Mutation) {
    let tables = [
        (step.tables.rows, ROWS_WORDS),
        (step.tables.sequences, SEQUENCES_WORDS),
        (step.tables.blocks, BLOCKS_WORDS),
    ];
    let words_of = |(buffer, count)| (0..count).map(move |word| (buffer, word));
    let words: Vec<(Buffer, usize)> = tables.into_iter().flat_map(words_of).collect();
    let &(buffer, word) = field.get(&words);
    let mut bytes = [0; size_of::<u32>()];
    step.backend
        .read(buffer, word * bytes.len(), &mut bytes)
        .unwrap();
    let value = change.applied_to(u32::from_le_bytes(bytes) as usize);
    step.set_word(buffer, word, value as u32).unwrap();
}

#[test]
fn a_mutated_step_is_run_or_refused_and_never_panics() {
    let mut runner = TestRunner::new(Config {
        cases: CASES,
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        ..Config::default()
    });
    let call_count = TinyStep::on(backends().into_iter().next().unwrap())
        .calls()
        .len();
    let strategy = (
        prop::collection::vec(mutations(2), call_count),
        mutations(2),
    );
    let changed_and_run = Cell::new(0);
    let refused = Cell::new(0);
    let result = runner.run(&strategy, |(of_calls, of_tables)| {
        for backend in backends() {
            let mut step = TinyStep::on(backend);
            for mutation in &of_tables {
                mutate_tables(&mut step, mutation);
            }
            let mut accepted = Vec::new();
            for (valid, mutations) in step.calls().into_iter().zip(&of_calls) {
                let mut call = valid;
                for mutation in mutations {
                    mutate_call(&mut call, mutation);
                }
                if step.backend.run(&[call]).is_err() {
                    refused.update(|count| count + 1);
                    continue;
                }
                accepted.push(call);
                if call != valid {
                    changed_and_run.update(|count| count + 1);
                }
            }
            // A mutated call may write over the tables, so the list can fail where each call passed.
            accepted.reverse();
            let _ = step.backend.time(&accepted);
        }
        Ok(())
    });
    result.unwrap();
    assert!(
        refused.get() > CASES && changed_and_run.get() > CASES,
        "{refused:?} {changed_and_run:?}"
    );
}
