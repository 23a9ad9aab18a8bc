//! Shows a backend the steps that it will meet, so that no request waits for a compiler or a connection.

use std::collections::BTreeMap;

use twinfer_model::MemoryPlan;
use twinfer_model::backend::{Call, Segment};

use crate::error::Result;
use crate::forward::Hidden;
use crate::runner::{Runner, StepLimits, decode_len};

/// The fewest tokens that make a prefill.
const SHORTEST_PREFILL: usize = 2;

/// Each power of two below `max`, the number halfway to the next, and `max`.
fn sizes_up_to(max: usize) -> Vec<usize> {
    let powers = std::iter::successors(Some(1usize), |size| size.checked_mul(2));
    let sizes = powers.flat_map(|power| [power, power + power / 2]);
    let mut sizes: Vec<_> = sizes.take_while(|&size| size < max).collect();
    sizes.push(max);
    sizes.dedup();
    sizes
}

/// Makes steps that have only a shape: their tokens are zeros, and they have no blocks.
struct StepMaker {
    limits: StepLimits,
    decode_len: usize,
    max_context: usize,
    /// The tokens that each sequence has cached, if it has room for that many.
    cached: usize,
}

impl StepMaker {
    fn segment(&self, tokens: usize, samples: usize) -> Segment {
        Segment {
            start: self.cached.min(self.max_context.saturating_sub(tokens)) as u32,
            tokens: vec![0; tokens],
            samples: samples as u32,
            ..Segment::default()
        }
    }

    fn decodes(&self, sequences: usize, tokens_each: usize) -> Vec<Segment> {
        vec![self.segment(tokens_each, tokens_each); sequences]
    }

    /// About `sequences` prefills that have `tokens` together.
    fn prefills(&self, sequences: usize, tokens: usize) -> Vec<Segment> {
        let sequences = sequences
            .min(tokens / SHORTEST_PREFILL)
            .max(tokens.div_ceil(self.max_context));
        let tokens_of = |sequence| (tokens + sequence) / sequences;
        (0..sequences)
            .map(|sequence| self.segment(tokens_of(sequence), 1))
            .collect()
    }

    /// Decodes in up to half of the rows, and a prefill in the rest.
    fn mixed(&self, tokens: usize) -> Vec<Segment> {
        let decodes = (tokens / 2 / self.decode_len).min(self.limits.sequences - 1);
        let mut step = self.decodes(decodes, self.decode_len);
        step.extend(self.prefills(1, tokens - decodes * self.decode_len));
        step
    }

    fn steps(&self, graph_sequences: &[usize]) -> Vec<Vec<Segment>> {
        let mut steps = Vec::new();
        for &sequences in sizes_up_to(self.limits.sequences)
            .iter()
            .chain(graph_sequences)
        {
            steps.push(self.decodes(sequences, self.decode_len));
            if self.decode_len > 1 {
                steps.push(self.decodes(sequences, 1));
            }
        }
        for tokens in sizes_up_to(self.limits.rows) {
            steps.push(self.prefills(1, tokens));
            steps.push(self.prefills(self.limits.sequences, tokens));
            steps.push(self.mixed(tokens));
        }
        let unfinished_prompt = self.segment(self.limits.rows.min(self.max_context), 0);
        steps.push(vec![unfinished_prompt]);
        steps.retain(|step| step.len() <= self.limits.sequences);
        steps
    }
}

impl Runner {
    /// All ranks do this together. It leaves the cache pool as it is.
    pub(crate) fn warm_up(&mut self, plan: &MemoryPlan) -> Result<()> {
        let passes = self.representative_passes(plan);
        self.backend.warm_up(&passes)?;
        // A backend with graphs is taken for a GPU, where NCCL connects the ranks anew for some sizes of message. It
        // cannot do that within a capture.
        if let Some(exchange) = &self.exchange
            && self.backend.info().captures
        {
            let mut all_reduces = all_reduce_of_each_size(&passes);
            for rows in sizes_up_to(StepLimits::new(plan).logit_rows) {
                all_reduces.extend([
                    exchange.gather_candidates(rows),
                    exchange.gather_logits(rows),
                ]);
            }
            self.backend.run(&all_reduces)?;
            // An extended call is compiled by its first run.
            exchange.best_tokens(&mut *self.backend, 1)?;
        }
        Ok(())
    }

    /// The calls of the trunk and the MTP head, at short and at long contexts, and those of the vision tower.
    fn representative_passes(&self, plan: &MemoryPlan) -> Vec<Vec<Call>> {
        let decode_len = decode_len(&self.config) as usize;
        let max_context = self.config.max_model_len as usize;
        let graph_rows = plan.graphs.full_sizes().iter();
        let graph_sequences: Vec<_> = graph_rows.map(|&rows| rows as usize / decode_len).collect();
        let mut passes = Vec::new();
        for (cached, graph_sequences) in [(0, &graph_sequences[..]), (max_context, &[])] {
            let maker = StepMaker {
                limits: StepLimits::new(plan),
                decode_len,
                max_context,
                cached,
            };
            for segments in maker.steps(graph_sequences) {
                passes.extend(self.passes_of(&segments));
            }
        }
        if let Some(tower) = &self.tower {
            for rows in sizes_up_to(tower.max_rows()) {
                passes.extend(tower.products(rows).map(|call| vec![call]));
            }
        }
        passes
    }

    fn passes_of(&self, segments: &[Segment]) -> Vec<Vec<Call>> {
        let step = self.tables.parts(segments);
        let pass = self.pass(&step);
        let mut passes = vec![pass.trunk()];
        if self.config.num_speculative_tokens > 0 {
            let drafting = segments
                .iter()
                .filter(|segment| segment.samples > 0)
                .count();
            passes.push(pass.drafter(Hidden::Trunk, drafting));
            if drafting == step.all.rows().len() {
                passes.push(pass.drafter(Hidden::Head, drafting));
            }
        }
        passes
    }
}

fn all_reduce_of_each_size(passes: &[Vec<Call>]) -> Vec<Call> {
    let mut by_size = BTreeMap::new();
    for &call in passes.iter().flatten() {
        if let Call::AllReduce(all_reduce) = call {
            by_size.insert(all_reduce.bytes(), call);
        }
    }
    by_size.into_values().collect()
}
