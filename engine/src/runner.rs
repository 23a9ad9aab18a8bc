use twinfer_model::backend::{Backend, BackendInfo, Call, Graph, Segment, StepParts, Tables};
use twinfer_model::{Bytes, MemoryPlan, Shard};
use twinfer_scheduler::Config;

use crate::forward::{Activations, forward};
use crate::loader::{Loader, Source};
use crate::pool::Pool;
use crate::rope::Rope;
use crate::weights::Weights;
use crate::{EngineError, Result};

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

/// A model on a backend, with its pool.
pub struct Runner {
    pub(crate) backend: Box<dyn Backend>,
    pub(crate) shard: Shard,
    pub(crate) config: Config,
    pool: Pool,
    weights: Weights,
    buffers: Activations,
    tables: Tables,
    rope: Rope,
    /// Decode steps by their number of sequences, the smallest first.
    graphs: Vec<(usize, Graph)>,
    report: GraphReport,
}

/// Fills a captured step. Block 0 belongs to nobody, and it has no state.
fn padding() -> Segment {
    Segment { tokens: vec![0], samples: 1, blocks: vec![0], ..Segment::default() }
}

impl Runner {
    /// Loads the weights, telling `progress` the size of each matrix, and allocates what `plan` lays out. If the
    /// backend has graphs, it captures a decode step at each of the plan's sizes.
    pub fn new(
        mut backend: Box<dyn Backend>,
        shard: &Shard,
        plan: &MemoryPlan,
        source: Source,
        progress: &mut dyn FnMut(Bytes),
    ) -> Result<Self> {
        let (config, rope) = (&plan.scheduler, Rope::new(&shard.attention.rotary)?);
        let sizes = if backend.info().captures { plan.graphs.full_sizes() } else { &[] };
        let sequences =
            config.max_num_seqs.min(config.max_num_batched_tokens).max(sizes.last().copied().unwrap_or(0)) as usize;
        let blocks = config.max_model_len.div_ceil(config.block_size).min(config.num_blocks) as usize;
        let rows =
            (config.max_num_batched_tokens as usize).min(sequences * config.max_model_len as usize).max(sequences);
        let mut runner = Self {
            weights: Weights::load(Loader { source, backend: &mut *backend, progress, seed: 0 }, shard, 0)?,
            pool: Pool::new(&mut *backend, shard, plan)?,
            buffers: Activations::new(&mut *backend, shard, rows, sequences)?,
            tables: Tables::new(&mut *backend, config.state.groups() as usize, [rows, sequences, sequences * blocks])?,
            report: GraphReport { count: sizes.len(), reserved: plan.budget.graphs_reserved, ..GraphReport::default() },
            graphs: Vec::new(),
            shard: shard.clone(),
            config: config.clone(),
            backend,
            rope,
        };
        runner.capture(sizes)?;
        Ok(runner)
    }

    fn capture(&mut self, sizes: &[u32]) -> Result<()> {
        let free = self.backend.free_memory();
        // The largest goes first, so that the others fit in the scratch memory that it makes the backend take.
        for &size in sizes.iter().rev() {
            let calls = self.prepare(&vec![padding(); size as usize])?;
            self.graphs.insert(0, (size as usize, self.backend.capture(&calls)?));
        }
        self.report.used = free.zip(self.backend.free_memory()).map(|(before, after)| before - after);
        Ok(())
    }

    /// Overwrites the pool, so that a CPU's page faults come now and not in a timed step. No request may be running.
    pub(crate) fn commit_pool(&mut self) -> Result<()> {
        let fresh = if self.backend.info().gpu_memory.is_none() { &self.pool.buffers[..] } else { &[] };
        Ok(fresh.iter().try_for_each(|&(buffer, bytes)| self.backend.write(buffer, &vec![0; bytes]))?)
    }

    /// What it runs on.
    pub fn backend(&self) -> BackendInfo {
        self.backend.info()
    }

    /// Its graphs.
    pub fn graphs(&self) -> GraphReport {
        self.report
    }

    fn write(&mut self, segments: &[Segment]) -> Result<StepParts> {
        let positions = segments.iter().flat_map(|segment| segment.start..segment.start + segment.tokens.len() as u32);
        self.backend.write(self.buffers.angles.buffer, bytemuck::cast_slice(&self.rope.angles(positions)))?;
        Ok(self.tables.write(&mut *self.backend, segments)?)
    }

    /// Writes a step's inputs, and returns its calls.
    pub(crate) fn prepare(&mut self, segments: &[Segment]) -> Result<Vec<Call>> {
        let step = self.write(segments)?;
        Ok(forward(&self.shard, &self.weights, &self.pool, &self.buffers, &step))
    }

    /// Starts a step, whose decodes come first.
    pub(crate) fn launch(&mut self, mut segments: Vec<Segment>) -> Result<()> {
        let fitting = self.graphs.iter().find(|&&(size, _)| size >= segments.len());
        if let Some(&(size, graph)) =
            fitting.filter(|_| segments.iter().all(|segment| segment.tokens.len() == 1 && segment.samples == 1))
        {
            segments.resize(size, padding());
            self.write(&segments)?;
            self.report.replays += 1;
            return Ok(self.backend.replay(graph)?);
        }
        let calls = self.prepare(&segments)?;
        Ok(self.backend.run(&calls)?)
    }

    /// The best token after each position of `tokens`, from one prefill that overwrites the pool's first blocks. It
    /// tests a fast backend without letting one near tie change all that follows.
    pub fn best_next_tokens(&mut self, tokens: &[u32]) -> Result<Vec<u32>> {
        let (config, count) = (&self.config, tokens.len() as u32);
        let fits =
            (1..=config.max_num_seqs.min(config.max_num_batched_tokens).min(config.max_model_len)).contains(&count);
        let blocks: Vec<u32> = (1..=count.div_ceil(config.block_size)).collect();
        if !fits
            || blocks.len() >= config.num_blocks as usize
            || tokens.iter().any(|&token| token as usize >= self.shard.vocab)
        {
            return Err(EngineError::Unsupported("these tokens in one step with logits for each".into()));
        }
        let mut step =
            self.write(&[Segment { tokens: tokens.into(), samples: count, blocks, ..Segment::default() }])?;
        // With logits for every row it has the form of a decode with drafts.
        std::mem::swap(&mut step.decodes, &mut step.prefills);
        self.backend.run(&forward(&self.shard, &self.weights, &self.pool, &self.buffers, &step))?;
        self.best(tokens.len())
    }

    /// Waits for the step, and returns the best token of each of its `samples` rows of logits.
    pub(crate) fn best(&mut self, samples: usize) -> Result<Vec<u32>> {
        let mut tokens = vec![0; samples];
        self.backend.read(self.buffers.best, 0, bytemuck::cast_slice_mut(&mut tokens))?;
        Ok(tokens)
    }

    pub(crate) fn logits(&mut self, sample: usize) -> Result<Vec<f32>> {
        let (view, mut logits) = (self.buffers.logits, vec![0.0; self.shard.vocab]);
        self.backend.read(view.buffer, 4 * view.row(sample).start, bytemuck::cast_slice_mut(&mut logits))?;
        Ok(logits)
    }
}
