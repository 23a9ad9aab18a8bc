//! Times each operation where it really runs: within whole steps, so that weights come from memory and not from a
//! cache that a repeated call has warmed.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use twinfer_model::backend::{Call, Segment, StepParts};
use twinfer_model::{Op, Operation};
use twinfer_scheduler::{BlockKind, StateLayout};

use crate::error::Result;
use crate::host_experts::is_on_host;
use crate::runner::{ModelInput, Runner};

/// A series of growing steps ends with the first whose timed calls take longer than this.
const MAX_STEP_TIME: Duration = Duration::from_millis(600);
const MAX_ATTENTION_TIME: Duration = Duration::from_millis(40);
/// Otherwise it ends at this size, or at the engine's limits.
const MAX_SERIES_SIZE: u32 = 1 << 17;
/// The most times that each step is measured.
const MAX_ROUNDS: usize = 9;
/// A decode is so short that one timing would catch the machine at a single moment, and a run pays its mean. So each
/// measurement repeats it until it has taken this long, or so many times.
const MIN_DECODING_TIME: Duration = Duration::from_millis(250);
const MAX_DECODE_REPEATS: u32 = 64;
/// A sample of over this many times the median has met something that happens once, such as a page's first use.
const STALL_FACTOR: f64 = 2.0;
/// No call is taken to be faster than this, even if the clock says that it took no time.
const MIN_CALL_MICROS: f64 = 0.01;
/// The most blocks whose copies are timed.
const MAX_COPIED_BLOCKS: u32 = 32;
/// The cached tokens of the decodes in whole steps. They are few, so that attention takes little of the time.
const SHORT_CONTEXT: u32 = 32;
/// The sequences, and the new tokens of each, for which attention is timed over growing contexts.
const ATTENTION_BATCHES: [(u32, u32); 10] = [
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
];

/// What [`Runner::calibrate`] measured.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Calibration {
    /// The mean microseconds of one call of each operation.
    pub timings: Vec<(Op, f64)>,
    /// The same for the experts that the host computes, with their copies.
    pub host_timings: Vec<(Op, f64)>,
    /// Writing a small step's inputs and reading its tokens.
    pub gap_micros: f64,
    /// Launching one call, on a backend that does not wait for it.
    pub launch_micros: f64,
    /// The rate at which blocks of the pool go to the host and back, if the clock can tell.
    pub copy_gb_per_s: Option<f64>,
    /// The fast kernels that failed a trial, so that slower ones were timed in their place.
    pub failed_trials: Vec<String>,
}

/// The microseconds of one call of each operation, for each time that it was measured.
type OpSamples = BTreeMap<Operation, Vec<f64>>;

/// A step whose sequences are all alike.
#[derive(Clone, Copy, Debug)]
struct UniformStep {
    sequences: u32,
    cached_tokens: u32,
    new_tokens: u32,
}

/// Steps that grow in one way.
struct StepSeries {
    steps: Vec<UniformStep>,
    only_attention: bool,
}

impl StepSeries {
    fn all() -> Vec<Self> {
        let decodes = |sequences| UniformStep {
            sequences,
            cached_tokens: SHORT_CONTEXT,
            new_tokens: 1,
        };
        let prefills = |sequences, new_tokens| UniformStep {
            sequences,
            cached_tokens: 0,
            new_tokens,
        };
        let mut series = vec![
            Self::of_whole_steps(doubling_from(1).map(decodes)),
            Self::of_whole_steps(doubling_from(4).map(|tokens| prefills(1, tokens))),
            Self::of_whole_steps(
                doubling_from(8)
                    .step_by(2)
                    .map(|tokens| prefills(4, tokens)),
            ),
        ];
        for (sequences, new_tokens) in ATTENTION_BATCHES {
            let contexts = std::iter::once(0).chain(doubling_from(64));
            let steps = contexts.map(|cached_tokens| UniformStep {
                sequences,
                cached_tokens,
                new_tokens,
            });
            series.push(Self {
                steps: steps.collect(),
                only_attention: true,
            });
        }
        series
    }

    /// Those of a step's calls that the series times.
    fn timed(&self, mut calls: Vec<Call>) -> Vec<Call> {
        if self.only_attention {
            calls.retain(|call| matches!(call, Call::Attend(_)));
        }
        calls
    }

    fn of_whole_steps(steps: impl Iterator<Item = UniformStep>) -> Self {
        Self {
            steps: steps.collect(),
            only_attention: false,
        }
    }
}

fn doubling_from(first: u32) -> impl Iterator<Item = u32> {
    std::iter::successors(Some(first), |size| Some(2 * size))
        .take_while(|&size| size <= MAX_SERIES_SIZE)
}

impl Runner {
    /// Runs steps of many shapes, over and over for about `budget`.
    pub fn calibrate(&mut self, budget: Duration) -> Result<Calibration> {
        self.calibrate_with_cancellation_point(budget, || {})
    }

    /// The same, with a call of `cancellation_point` before each step, which may unwind to end it.
    #[doc(hidden)]
    pub fn calibrate_with_cancellation_point(
        &mut self,
        budget: Duration,
        cancellation_point: fn(),
    ) -> Result<Calibration> {
        self.warm_up_for_calibration()?;
        let started = Instant::now();
        let mut samples = OpSamples::new();
        for round in 0..MAX_ROUNDS {
            for series in StepSeries::all() {
                self.time_series(&series, &mut samples, cancellation_point)?;
            }
            tracing::debug!(round, operations = samples.len(), "calibration round ended");
            if started.elapsed() >= budget {
                break;
            }
        }
        let mut calibration = self.time_overheads()?;
        calibration.copy_gb_per_s = self.time_block_copies()?;
        for (operation, samples) in samples {
            let micros = mean_without_stalls(samples).max(MIN_CALL_MICROS);
            match operation {
                Operation::OnHost(op) => calibration.host_timings.push((op, micros)),
                _ => calibration.timings.push((operation.nearest_op(), micros)),
            }
        }
        Ok(calibration)
    }

    /// In GB/s, which is bytes per nanosecond. All blocks are on the host at once, as in a host tier.
    fn time_block_copies(&mut self) -> Result<Option<f64>> {
        let blocks = 0..self.config.num_blocks.min(MAX_COPIED_BLOCKS);
        self.wait_for_device()?;
        let started = Instant::now();
        let mut on_host = Vec::new();
        for block in blocks.clone() {
            on_host.push(self.read_block(BlockKind::Attention, block)?);
        }
        for (block, bytes) in blocks.zip(&on_host) {
            self.write_block(BlockKind::Attention, block, bytes)?;
        }
        self.wait_for_device()?;
        let nanos = started.elapsed().as_nanos();
        let bytes_both_ways = 2 * on_host.iter().map(Vec::len).sum::<usize>();
        Ok((nanos > 0).then(|| bytes_both_ways as f64 / nanos as f64))
    }

    /// Shows the backend every list of calls that may be timed.
    fn warm_up_for_calibration(&mut self) -> Result<()> {
        let mut lists = Vec::new();
        for series in StepSeries::all() {
            for segments in series.steps.iter().map_while(|&step| self.segments(step)) {
                let calls = series.timed(self.local_calls(&self.tables.parts(&segments)));
                lists.extend(self.group_by_op(&calls).into_iter().map(|(_, group)| group));
                lists.push(calls);
            }
        }
        Ok(self.backend.warm_up(&lists)?)
    }

    fn time_series(
        &mut self,
        series: &StepSeries,
        samples: &mut OpSamples,
        cancellation_point: fn(),
    ) -> Result<()> {
        for &step in &series.steps {
            cancellation_point();
            let Some(segments) = self.segments(step) else {
                break;
            };
            let calls = series.timed(self.prepare_local_calls(&segments)?);
            let max_time = if series.only_attention {
                MAX_ATTENTION_TIME
            } else {
                MAX_STEP_TIME
            };
            let time = self.time_by_op(&calls, step, samples)?;
            tracing::debug!(?step, series.only_attention, ?time, "timed a step");
            if time > max_time {
                break;
            }
        }
        Ok(())
    }

    /// Writes a step's input to the device, and returns its local calls.
    fn prepare_local_calls(&mut self, segments: &[Segment]) -> Result<Vec<Call>> {
        let step = self.write_input(ModelInput::of_text(segments.iter().cloned()))?;
        Ok(self.local_calls(&step))
    }

    /// The calls of a step as the simulator prices it, without the collectives, since there are no other ranks.
    fn local_calls(&self, step: &StepParts) -> Vec<Call> {
        let mut calls = self.pass(step).trunk();
        calls.retain(|call| !matches!(call, Call::AllReduce(_)));
        if let Some(exchange) = &self.exchange {
            calls.push(exchange.argmax_of_gathered(step.samples));
        }
        calls
    }

    /// Times the calls of each operation together, which gives its share, and then all calls in their true order,
    /// which gives the total. Returns the total.
    fn time_by_op(
        &mut self,
        calls: &[Call],
        step: UniformStep,
        samples: &mut OpSamples,
    ) -> Result<Duration> {
        let groups = self.group_by_op(calls);
        let mut group_times = Vec::new();
        for (_, group) in &groups {
            group_times.push(self.backend.time(group)?);
        }
        let total = match group_times[..] {
            [only] => only,
            _ if step.new_tokens == 1 => self.mean_time_of_decode(calls)?,
            _ => self.backend.time(calls)?,
        };
        let scale = total.div_duration_f64(group_times.iter().sum());
        for ((op, group), time) in groups.iter().zip(group_times) {
            let micros_per_call = scale * micros(time) / group.len() as f64;
            samples.entry(*op).or_default().push(micros_per_call);
        }
        Ok(total)
    }

    fn mean_time_of_decode(&mut self, calls: &[Call]) -> Result<Duration> {
        let mut total = Duration::ZERO;
        let mut repeats = 0;
        while total < MIN_DECODING_TIME && repeats < MAX_DECODE_REPEATS {
            total += self.backend.time(calls)?;
            repeats += 1;
        }
        Ok(total / repeats)
    }

    /// The calls of each operation, in the order in which the operations first appear.
    fn group_by_op(&self, calls: &[Call]) -> Vec<(Operation, Vec<Call>)> {
        let mut groups = Vec::<(Operation, Vec<Call>)>::new();
        for &call in calls {
            let own = self.op_of(&call);
            match groups.iter_mut().find(|(op, _)| *op == own) {
                Some((_, group)) => group.push(call),
                None => groups.push((own, vec![call])),
            }
        }
        groups
    }

    /// [`Call::op`], which cannot tell quantised weights from bfloat16, with the weights' true format.
    fn op_of(&self, call: &Call) -> Operation {
        let mut op = call.op();
        match (call, &mut op) {
            (Call::Gemm(gemm), Op::Gemm { weights, .. }) => {
                *weights = self.formats[&gemm.weights.id]
            }
            (Call::Experts(experts), Op::Experts { weights, .. }) => {
                *weights = self.formats[&experts.gate_up.id];
            }
            _ => {}
        }
        if is_on_host(call) {
            Operation::OnHost(op)
        } else {
            op.into()
        }
    }

    /// The host's times around the smallest step. The result has no timings of operations.
    fn time_overheads(&mut self) -> Result<Calibration> {
        let one_token = UniformStep {
            sequences: 1,
            cached_tokens: 0,
            new_tokens: 1,
        };
        let segments = self
            .segments(one_token)
            .expect("the pool holds one request");
        let is_gpu = self.backend.info().gpu_memory.is_some();
        let mut gaps = Vec::new();
        let mut launches = Vec::new();
        for _ in 0..MAX_ROUNDS {
            let start = Instant::now();
            let calls = self.prepare_local_calls(&segments)?;
            self.read_best_tokens(1)?;
            gaps.push(micros(start.elapsed()));
            if is_gpu {
                let start = Instant::now();
                self.backend.run(&calls)?;
                launches.push(micros(start.elapsed()) / calls.len() as f64);
                self.read_best_tokens(1)?;
            }
        }
        Ok(Calibration {
            copy_gb_per_s: None,
            timings: Vec::new(),
            host_timings: Vec::new(),
            gap_micros: median(gaps),
            launch_micros: if is_gpu { median(launches) } else { 0.0 },
            failed_trials: self.backend.info().failed_trials,
        })
    }

    /// The step's sequences, each with blocks of its own. `None` if the engine's limits do not allow the step.
    fn segments(&self, step: UniformStep) -> Option<Vec<Segment>> {
        let config = &self.config;
        let context = step.cached_tokens + step.new_tokens;
        let kv_blocks = context.div_ceil(config.block_size);
        let (state_blocks, has_state_slots) = match config.state {
            StateLayout::Separate { slots } => (0, step.sequences < slots),
            _ => (config.state.groups(), true),
        };
        let blocks_each = kv_blocks + state_blocks;
        let fits = step.sequences <= config.max_num_seqs
            && step.sequences * step.new_tokens <= config.max_num_batched_tokens
            && context < config.max_model_len
            && step.sequences * blocks_each < config.num_blocks
            && has_state_slots;
        if !fits {
            return None;
        }
        let segment = |index: u32| {
            // Block 0 and slot 0 stand for none.
            let first_block = 1 + index * blocks_each;
            let state = match config.state {
                StateLayout::Separate { .. } => vec![1 + index],
                _ => (first_block + kv_blocks..first_block + blocks_each).collect(),
            };
            let rows = index * step.new_tokens..(index + 1) * step.new_tokens;
            Segment {
                start: step.cached_tokens,
                tokens: rows.map(|row| row % self.shard.vocab as u32).collect(),
                samples: 1,
                blocks: (first_block..first_block + kv_blocks).collect(),
                read: if step.cached_tokens > 0 {
                    state.clone()
                } else {
                    Vec::new()
                },
                saves: vec![(step.new_tokens, state)],
            }
        };
        Some((0..step.sequences).map(segment).collect())
    }
}

fn micros(time: Duration) -> f64 {
    time.as_secs_f64() * 1e6
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    (samples[(samples.len() - 1) / 2] + samples[samples.len() / 2]) / 2.0
}

/// A machine that others share has slow spells. A run pays for those, and the median would leave them out.
fn mean_without_stalls(mut samples: Vec<f64>) -> f64 {
    let limit = STALL_FACTOR * median(samples.clone());
    samples.retain(|&sample| sample <= limit);
    if samples.is_empty() {
        return 0.0;
    }
    samples.iter().sum::<f64>() / samples.len() as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_spell_counts_and_a_stall_does_not() {
        assert_eq!(mean_without_stalls(vec![10.0, 16.0, 10.0]), 12.0);
        assert_eq!(mean_without_stalls(vec![90.0, 10.0, 16.0, 10.0]), 12.0);
        // A clock that has seen no time pass gives shares of NaN.
        assert_eq!(mean_without_stalls(vec![f64::NAN]), 0.0);
    }
}
