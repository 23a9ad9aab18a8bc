//! Times each operation where it really runs: within whole steps, so that weights come from memory and not from a
//! cache that a repeated call has warmed.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use twinfer_model::Op;
use twinfer_model::backend::{Call, Segment};
use twinfer_scheduler::StateLayout;

use crate::runner::Input;
use crate::{Result, Runner};

/// A series of growing steps ends with the first that takes longer than this.
const LONGEST_STEP: Duration = Duration::from_millis(600);
const LONGEST_ATTENTION: Duration = Duration::from_millis(40);
const MOST_ROUNDS: usize = 9;

/// What [`Runner::calibrate`] measured.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Calibration {
    /// The median microseconds of one call of each operation.
    pub timings: Vec<(Op, f64)>,
    /// Writing a small step's inputs and reading its tokens.
    pub gap_micros: f64,
    /// Launching one call, on a backend that does not wait for it.
    pub launch_micros: f64,
}

/// `count` sequences with `tokens` new tokens after `start`.
#[derive(Clone, Copy)]
struct Shape {
    count: u32,
    start: u32,
    tokens: u32,
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    (samples[(samples.len() - 1) / 2] + samples[samples.len() / 2]) / 2.0
}

/// Series of steps, and whether only their attention is timed.
fn series() -> Vec<(Vec<Shape>, bool)> {
    let powers = |from: u32| (from..18).map(|power| 1 << power);
    let mut series = vec![
        (
            powers(0)
                .map(|count| Shape {
                    count,
                    start: 32,
                    tokens: 1,
                })
                .collect(),
            false,
        ),
        (
            powers(2)
                .map(|tokens| Shape {
                    count: 1,
                    start: 0,
                    tokens,
                })
                .collect(),
            false,
        ),
        (
            powers(3)
                .step_by(2)
                .map(|tokens| Shape {
                    count: 4,
                    start: 0,
                    tokens,
                })
                .collect(),
            false,
        ),
    ];
    for (count, tokens) in [
        (1, 1),
        (4, 1),
        (16, 1),
        (64, 1),
        (256, 1),
        (1, 32),
        (1, 128),
        (1, 512),
        (4, 128),
        (1, 2048),
    ] {
        series.push((
            [0].into_iter()
                .chain(powers(6))
                .map(|start| Shape {
                    count,
                    start,
                    tokens,
                })
                .collect(),
            true,
        ));
    }
    series
}

impl Runner {
    /// Runs steps of many shapes, over and over for about `budget`.
    pub fn calibrate(&mut self, budget: Duration) -> Result<Calibration> {
        let started = Instant::now();
        let mut samples = BTreeMap::<Op, Vec<f64>>::new();
        for _ in (0..MOST_ROUNDS).take_while(|&round| round == 0 || started.elapsed() < budget) {
            for (shapes, attention_only) in series() {
                for shape in shapes {
                    let Some(segments) = self.segments(shape) else {
                        break;
                    };
                    let mut calls = self.own_calls(&segments)?;
                    calls.retain(|call| !attention_only || matches!(call, Call::Attend(_)));
                    if self.time_by_op(calls, &mut samples)?
                        > if attention_only {
                            LONGEST_ATTENTION
                        } else {
                            LONGEST_STEP
                        }
                    {
                        break;
                    }
                }
            }
        }
        let timings = samples
            .into_iter()
            .map(|(op, samples)| (op, median(samples).max(0.01)))
            .collect();
        Ok(Calibration {
            timings,
            ..self.overheads()?
        })
    }

    /// There are no other ranks to sum with.
    fn own_calls(&mut self, segments: &[Segment]) -> Result<Vec<Call>> {
        let mut calls = self.prepare(Input::of_text(segments.iter().cloned()))?;
        calls.retain(|call| !matches!(call, Call::AllReduce(_)));
        Ok(calls)
    }

    /// Times the calls of each operation together, which gives its share, and then all in their true order.
    fn time_by_op(
        &mut self,
        calls: Vec<Call>,
        samples: &mut BTreeMap<Op, Vec<f64>>,
    ) -> Result<Duration> {
        let mut groups = Vec::<(Op, Vec<Call>)>::new();
        for &call in &calls {
            match groups.iter_mut().find(|(op, _)| *op == call.op()) {
                Some((_, group)) => group.push(call),
                None => groups.push((call.op(), vec![call])),
            }
        }
        let apart = groups
            .iter()
            .map(|(_, calls)| self.backend.time(calls))
            .collect::<std::result::Result<Vec<_>, _>>()?;
        let total = if groups.len() > 1 {
            self.backend.time(&calls)?
        } else {
            apart[0]
        };
        let scale = total.div_duration_f64(apart.iter().sum());
        for ((op, calls), time) in groups.iter().zip(apart) {
            samples
                .entry(*op)
                .or_default()
                .push(scale * time.as_secs_f64() * 1e6 / calls.len() as f64);
        }
        Ok(total)
    }

    fn overheads(&mut self) -> Result<Calibration> {
        let segments = self
            .segments(Shape {
                count: 1,
                start: 0,
                tokens: 1,
            })
            .expect("the pool holds one request");
        let (mut gaps, mut launches) = (Vec::new(), Vec::new());
        for _ in 0..MOST_ROUNDS {
            let start = Instant::now();
            let calls = self.own_calls(&segments)?;
            self.best(1)?;
            gaps.push(start.elapsed().as_secs_f64() * 1e6);
            if self.backend.info().gpu_memory.is_some() {
                let start = Instant::now();
                self.backend.run(&calls)?;
                launches.push(start.elapsed().as_secs_f64() * 1e6 / calls.len() as f64);
                self.best(1)?;
            }
        }
        let launch_micros = if launches.is_empty() {
            0.0
        } else {
            median(launches)
        };
        Ok(Calibration {
            timings: Vec::new(),
            gap_micros: median(gaps),
            launch_micros,
        })
    }

    /// `None` if the engine's limits do not allow the step.
    fn segments(
        &self,
        Shape {
            count,
            start,
            tokens,
        }: Shape,
    ) -> Option<Vec<Segment>> {
        let (config, groups) = (&self.config, self.config.state.groups());
        let (blocks, slots) = (
            (start + tokens).div_ceil(config.block_size),
            if let StateLayout::Separate { slots } = config.state {
                Some(slots)
            } else {
                None
            },
        );
        let each = blocks + if slots.is_some() { 0 } else { groups };
        let fits = count <= config.max_num_seqs
            && count * tokens <= config.max_num_batched_tokens
            && start + tokens < config.max_model_len
            && count * each < config.num_blocks
            && slots.is_none_or(|slots| count < slots);
        let segment = |index: u32| {
            let first = 1 + index * each;
            let state = if slots.is_some() {
                vec![1 + index]
            } else {
                (first + blocks..first + each).collect()
            };
            let tokens: Vec<u32> = (index * tokens..(index + 1) * tokens)
                .map(|row| row % self.shard.vocab as u32)
                .collect();
            let (read, saves) = (
                if start > 0 { state.clone() } else { Vec::new() },
                vec![(tokens.len() as u32, state)],
            );
            Segment {
                start,
                tokens,
                samples: 1,
                blocks: (first..first + blocks).collect(),
                read,
                saves,
            }
        };
        fits.then(|| (0..count).map(segment).collect())
    }
}
