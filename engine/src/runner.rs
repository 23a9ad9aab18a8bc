//! One rank's model, pool and graphs.

use twinfer_model::backend::{Backend, Call, Graph, Segment, StepParts, Tables};
use twinfer_model::{Bytes, MemoryPlan, Shard};
use twinfer_scheduler::Config;

use crate::activations::Activations;
use crate::forward::{Hidden, Pass};
use crate::loader::{Loader, WeightSource};
use crate::pool::Pool;
use crate::rope::Rope;
use crate::vision::Tower;
use crate::weights::RankWeights;
use crate::{EngineError, Picture, Result};

/// What capturing the decode steps came to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct GraphReport {
    /// Graphs captured.
    pub count: usize,
    /// What the memory plan set aside for them.
    pub reserved: Bytes,
    /// The device memory that capture took, if the device can tell.
    pub used: Option<Bytes>,
    /// Steps that have replayed one.
    pub replays: u64,
}

/// What a pass takes from the host.
#[derive(Default)]
pub(crate) struct Input {
    /// Decodes come first.
    pub(crate) segments: Vec<Segment>,
    /// The time, row and column of each row.
    pub(crate) positions: Vec<[u32; 3]>,
    /// Runs of rows whose embeddings come from pictures: the first row, and the bytes.
    pub(crate) embeddings: Vec<(usize, Vec<u8>)>,
}

impl Input {
    pub(crate) fn of_text(segments: impl IntoIterator<Item = Segment>) -> Self {
        let mut input = Self::default();
        segments
            .into_iter()
            .for_each(|segment| input.push_text(segment));
        input
    }

    fn push_text(&mut self, segment: Segment) {
        self.positions.extend(
            (segment.start..)
                .take(segment.tokens.len())
                .map(|place| [place; 3]),
        );
        self.segments.push(segment);
    }
}

/// One rank's share of a model on a backend, with its pool.
pub struct Runner {
    pub(crate) backend: Box<dyn Backend>,
    pub(crate) shard: Shard,
    pub(crate) rank: usize,
    pub(crate) config: Config,
    pub(crate) pool: Pool,
    pub(crate) weights: RankWeights,
    pub(crate) tower: Option<Tower>,
    pub(crate) loaded: Bytes,
    pub(crate) buffers: Activations,
    pub(crate) report: GraphReport,
    tables: Tables,
    rope: Rope,
    /// Decode steps by their number of sequences, the smallest first.
    graphs: Vec<(usize, Graph)>,
}

impl Runner {
    /// The first rank by itself, with no graphs: to [calibrate](Runner::calibrate), or to run a model that is not split.
    pub fn new(
        backend: Box<dyn Backend>,
        shard: &Shard,
        plan: &MemoryPlan,
        source: WeightSource,
    ) -> Result<Self> {
        Self::load(backend, 0, shard, plan, source, &|_| ())
    }

    pub(crate) fn load(
        mut backend: Box<dyn Backend>,
        rank: usize,
        shard: &Shard,
        plan: &MemoryPlan,
        source: WeightSource,
        progress: &dyn Fn(Bytes),
    ) -> Result<Self> {
        let (config, rope) = (&plan.scheduler, Rope::new(&shard.attention.rotary)?);
        let (each, largest) = (
            1 + config.num_speculative_tokens,
            plan.graphs.full_sizes().last().copied().unwrap_or(0),
        );
        let sequences = config
            .max_num_seqs
            .min(config.max_num_batched_tokens)
            .max(largest / each) as usize;
        let blocks = (config.max_model_len + 2 * each)
            .div_ceil(config.block_size)
            .min(config.num_blocks + each) as usize;
        let samples = sequences * each as usize;
        let rows = (config.max_num_batched_tokens as usize)
            .min(sequences * config.max_model_len as usize)
            .max(samples);

        let mut loader = Loader {
            source,
            backend: &mut *backend,
            progress,
            loaded: Bytes(0),
            seed: 0,
        };
        let weights = RankWeights::load(&mut loader, shard, rank, each > 1)?;
        let tower = shard
            .model
            .vision
            .filter(|_| plan.budget.weights.vision > Bytes(0));
        let mut runner = Self {
            tower: tower
                .map(|tower| Tower::load(&mut loader, shard, rank, tower))
                .transpose()?,
            loaded: loader.loaded,
            pool: Pool::new(&mut *backend, shard, &weights, plan)?,
            buffers: Activations::new(&mut *backend, shard, &weights, rows, samples)?,
            tables: Tables::new(
                &mut *backend,
                config.state.groups() as usize,
                [rows, sequences, sequences * blocks],
            )?,
            report: GraphReport {
                reserved: plan.budget.graphs_reserved,
                ..GraphReport::default()
            },
            graphs: Vec::new(),
            shard: shard.clone(),
            config: config.clone(),
            weights,
            rank,
            backend,
            rope,
        };
        let is_cpu = runner.backend.info().gpu_memory.is_none();
        // A CPU's page faults then come now, and not in a timed step.
        for &(buffer, bytes) in runner.pool.buffers.iter().filter(|_| is_cpu) {
            runner.backend.write(buffer, &vec![0; bytes])?;
        }
        Ok(runner)
    }

    /// Captures a decode step at each of the plan's sizes, if the backend has graphs.
    pub(crate) fn captured(mut self, plan: &MemoryPlan) -> Result<Self> {
        let sizes = if self.backend.info().captures {
            plan.graphs.full_sizes()
        } else {
            &[]
        };
        let free = self.backend.free_memory();
        // The largest goes first, so that the others fit in the scratch memory that it makes the backend take.
        for &size in sizes.iter().rev() {
            let sequences = (size / (1 + self.config.num_speculative_tokens)) as usize;
            let calls = self.prepare(Input::of_text(vec![self.padding(); sequences]))?;
            // NCCL connects its ranks on first use, which it cannot do within a capture.
            let sums = calls
                .iter()
                .filter(|call| matches!(call, Call::AllReduce(_)));
            sums.rev()
                .take(2)
                .try_for_each(|&sum| self.backend.run(&[sum]))?;
            self.graphs
                .insert(0, (sequences, self.backend.capture(&calls)?));
        }
        self.report.count = sizes.len();
        self.report.used = free
            .zip(self.backend.free_memory())
            .map(|(before, after)| before - after);
        Ok(self)
    }

    /// Fills a captured step. Block 0 belongs to nobody, and it has no state.
    fn padding(&self) -> Segment {
        let samples = 1 + self.config.num_speculative_tokens;
        let blocks = vec![0; samples.div_ceil(self.config.block_size) as usize];
        Segment {
            tokens: vec![0; samples as usize],
            samples,
            blocks,
            ..Segment::default()
        }
    }

    /// Tokens are counted from this rank's first word, so those of earlier ranks wrap around and lie past its last.
    fn write(
        &mut self,
        Input {
            mut segments,
            positions,
            ..
        }: Input,
    ) -> Result<StepParts> {
        let first = self.shard.vocabulary_of(self.rank).start as u32;
        segments
            .iter_mut()
            .flat_map(|segment| &mut segment.tokens)
            .for_each(|token| *token = token.wrapping_sub(first));
        self.backend.write(
            self.buffers.angles.buffer,
            bytemuck::cast_slice(&self.rope.angles(&positions)),
        )?;
        Ok(self.tables.write(&mut *self.backend, &segments)?)
    }

    fn pass<'a>(&'a self, step: &'a StepParts) -> Pass<'a> {
        Pass {
            shard: &self.shard,
            weights: &self.weights,
            pool: &self.pool,
            buffers: &self.buffers,
            step,
        }
    }

    /// Writes a step's inputs, and returns its calls.
    pub(crate) fn prepare(&mut self, input: Input) -> Result<Vec<Call>> {
        let step = self.write(input)?;
        Ok(self.pass(&step).trunk())
    }

    /// Starts a step, and says whether a graph runs it.
    pub(crate) fn launch(&mut self, mut input: Input) -> Result<bool> {
        let (padding, embeddings) = (self.padding(), std::mem::take(&mut input.embeddings));
        let is_like = |segment: &Segment| {
            (segment.tokens.len(), segment.samples) == (padding.tokens.len(), padding.samples)
        };
        let fitting = self
            .graphs
            .iter()
            .find(|&&(size, _)| size >= input.segments.len());
        if let Some(&(size, graph)) =
            fitting.filter(|_| embeddings.is_empty() && input.segments.iter().all(is_like))
        {
            (input.segments.len()..size).for_each(|_| input.push_text(padding.clone()));
            self.write(input)?;
            self.backend.replay(graph)?;
            return Ok(true);
        }
        let (calls, change) = (self.prepare(input)?, self.buffers.update);
        let first_norm = calls
            .iter()
            .position(|call| matches!(call, Call::Norm(_)))
            .filter(|_| !embeddings.is_empty());
        let (embedding, rest) = calls.split_at(first_norm.unwrap_or(0));
        if !embedding.is_empty() {
            self.backend.run(embedding)?;
        }
        for (row, bytes) in embeddings {
            self.backend.write_at(
                change.buffer,
                change.row(row).start * change.dtype.width(),
                &bytes,
            )?;
        }
        self.backend.run(rest)?;
        Ok(false)
    }

    /// Runs a pass of the MTP head, and returns the best token of each `selected` row.
    pub(crate) fn draft(
        &mut self,
        input: Input,
        hidden: Hidden,
        selected: &[u32],
    ) -> Result<Vec<u32>> {
        let step = self.write(input)?;
        self.backend
            .write(self.buffers.drafted.buffer, bytemuck::cast_slice(selected))?;
        let calls = self.pass(&step).drafter(hidden, selected.len());
        self.backend.run(&calls)?;
        self.best(selected.len())
    }

    /// A picture's embeddings, in the format of activations.
    pub(crate) fn encode(&mut self, picture: &Picture) -> Result<Vec<u8>> {
        let rows = self
            .tower
            .as_ref()
            .expect("pictures are refused without a tower")
            .encode(&mut *self.backend, picture)?;
        Ok(self.buffers.update.dtype.encode(&Vec::from_iter(rows)))
    }

    /// The best token after each position of `tokens`, from one prefill that overwrites the pool's first blocks. It
    /// tests a fast backend without letting one near tie change all that follows.
    pub fn best_next_tokens(&mut self, tokens: &[u32]) -> Result<Vec<u32>> {
        let (config, count) = (&self.config, tokens.len() as u32);
        let fits = (1..=config
            .max_num_seqs
            .min(config.max_num_batched_tokens)
            .min(config.max_model_len))
            .contains(&count);
        let blocks: Vec<u32> = (1..=count.div_ceil(config.block_size)).collect();
        if !fits
            || blocks.len() >= config.num_blocks as usize
            || tokens
                .iter()
                .any(|&token| token as usize >= self.shard.vocab)
        {
            return Err(EngineError::Unsupported(
                "these tokens in one step with logits for each".into(),
            ));
        }
        let mut step = self.write(Input::of_text([Segment {
            tokens: tokens.into(),
            samples: count,
            blocks,
            ..Segment::default()
        }]))?;
        // With logits for every row it has the form of a decode with drafts.
        std::mem::swap(&mut step.decodes, &mut step.prefills);
        let calls = self.pass(&step).trunk();
        self.backend.run(&calls)?;
        self.best(tokens.len())
    }

    /// Waits for the step, and returns the best token of each of its `samples` rows of logits.
    pub(crate) fn best(&mut self, samples: usize) -> Result<Vec<u32>> {
        let mut tokens = vec![0; samples];
        self.backend
            .read(self.buffers.best, 0, bytemuck::cast_slice_mut(&mut tokens))?;
        Ok(tokens)
    }

    pub(crate) fn logits(&mut self, sample: usize) -> Result<Vec<f32>> {
        let (view, mut logits) = (self.buffers.logits, vec![0.0; self.shard.model.vocab]);
        self.backend.read(
            view.buffer,
            4 * view.row(sample).start,
            bytemuck::cast_slice_mut(&mut logits),
        )?;
        Ok(logits)
    }
}
