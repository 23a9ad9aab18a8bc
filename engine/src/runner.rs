//! One rank's model, cache pool and graphs, and the passes that it runs on them.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use twinfer_model::backend::{Backend, Call, Graph, Segment, StepParts, Tables};
use twinfer_model::{Bytes, MemoryPlan, Shard, WeightFormat};
use twinfer_scheduler::Config;

use crate::activations::Activations;
use crate::error::{EngineError, Result};
use crate::forward::{Hidden, Pass};
use crate::host_experts::HostExperts;
use crate::loader::{Loader, WeightSource};
use crate::logit_exchange::{BestToken, LogitExchange};
use crate::piecewise::Piecewise;
use crate::pool::Pool;
use crate::request::Picture;
use crate::rope::Rope;
use crate::vision::Tower;
use crate::weights::RankWeights;

/// The most bytes of a pool that one copy fills.
const MAX_ZEROED_BYTES: usize = 64 << 20;
/// What `Argmax` gives for a row that has only NaN.
const TOKEN_OF_A_ROW_WITHOUT_WINNER: u32 = 0;

/// What capturing the decode steps came to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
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
pub(crate) struct ModelInput {
    /// Decodes come first.
    pub(crate) segments: Vec<Segment>,
    /// The M-RoPE time, row and column of each row.
    pub(crate) positions: Vec<[u32; 3]>,
    pub(crate) embeddings: Vec<PictureRows>,
}

/// Consecutive rows of a pass whose embeddings come from a picture, and not from their tokens.
pub(crate) struct PictureRows {
    pub(crate) first_row: usize,
    /// In the format of activations.
    pub(crate) bytes: Vec<u8>,
}

impl ModelInput {
    pub(crate) fn of_text(segments: impl IntoIterator<Item = Segment>) -> Self {
        let mut input = Self::default();
        for segment in segments {
            input.push_text(segment);
        }
        input
    }

    fn push_text(&mut self, segment: Segment) {
        let indices = (segment.start..).take(segment.tokens.len());
        self.positions.extend(indices.map(|index| [index; 3]));
        self.segments.push(segment);
    }
}

/// The largest step that a scheduler or a graph can ask for, which sizes the buffers.
pub(crate) struct StepLimits {
    pub(crate) sequences: usize,
    blocks_per_sequence: usize,
    pub(crate) rows: usize,
    pub(crate) logit_rows: usize,
}

impl StepLimits {
    pub(crate) fn new(plan: &MemoryPlan) -> Self {
        let config = &plan.scheduler;
        let decode_len = decode_len(config);
        let largest_graph = plan.graphs.full_sizes().last().copied().unwrap_or(0);
        let scheduled = config.max_num_seqs.min(config.max_num_batched_tokens);
        let sequences = scheduled.max(largest_graph / decode_len) as usize;
        let logit_rows = sequences * decode_len as usize;
        let context_tokens = sequences * config.max_model_len as usize;
        // Both bounds leave room for drafts.
        let context_blocks = (config.max_model_len + 2 * decode_len).div_ceil(config.block_size);
        let pool_blocks = config.num_blocks + decode_len;
        Self {
            sequences,
            blocks_per_sequence: context_blocks.min(pool_blocks) as usize,
            rows: context_tokens
                .min(config.max_num_batched_tokens as usize)
                .max(logit_rows),
            logit_rows,
        }
    }
}

/// The rows of one request in a decode step: its newest token, and the drafts after it.
pub(crate) fn decode_len(config: &Config) -> u32 {
    1 + config.num_speculative_tokens
}

/// A captured decode step.
#[derive(Clone, Copy)]
struct DecodeGraph {
    sequences: usize,
    graph: Graph,
}

/// One rank's share of a model on a backend, with its cache pool.
pub struct Runner {
    pub(crate) backend: Box<dyn Backend>,
    pub(crate) shard: Shard,
    pub(crate) rank: usize,
    pub(crate) config: Config,
    pub(crate) pool: Pool,
    pub(crate) tower: Option<Tower>,
    pub(crate) loaded: Bytes,
    /// The format that the simulator prices each matrix in, by its id.
    pub(crate) formats: HashMap<usize, WeightFormat>,
    pub(crate) report: GraphReport,
    pub(crate) tables: Tables,
    /// `None` where one rank has all logits.
    pub(crate) exchange: Option<LogitExchange>,
    /// The most rows that have logits at once.
    pub(crate) max_logit_rows: usize,
    /// The latest pass's rows of logits, while each rank has only its part of them.
    ungathered_rows: Option<usize>,
    /// The step whose input was written last.
    latest_step: Option<StepParts>,
    /// Whether the backend's memory is the host's, so that a read costs next to nothing.
    is_on_host: bool,
    weights: RankWeights,
    buffers: Activations,
    rope: Rope,
    /// The smallest comes first.
    graphs: Vec<DecodeGraph>,
}

impl Runner {
    /// The first rank by itself, with no graphs: to [calibrate](Runner::calibrate), or to run a model that is not split.
    pub fn new(
        backend: Box<dyn Backend>,
        shard: &Shard,
        plan: &MemoryPlan,
        source: WeightSource,
    ) -> Result<Self> {
        Self::load(backend, None, 0, shard, plan, source, &|_| ())
    }

    /// The same with a second backend, for [the experts that stay on the host](Shard::host_expert_layers).
    #[doc(hidden)]
    pub fn with_host(
        backend: Box<dyn Backend>,
        host: Option<Box<dyn Backend>>,
        shard: &Shard,
        plan: &MemoryPlan,
        source: WeightSource,
    ) -> Result<Self> {
        Self::load(backend, host, 0, shard, plan, source, &|_| ())
    }

    pub(crate) fn load(
        mut backend: Box<dyn Backend>,
        mut host: Option<Box<dyn Backend>>,
        rank: usize,
        shard: &Shard,
        plan: &MemoryPlan,
        source: WeightSource,
        progress: &dyn Fn(Bytes),
    ) -> Result<Self> {
        let config = &plan.scheduler;
        let rope = Rope::new(&shard.attention.rotary)?;
        let mut loader = Loader {
            source,
            shard,
            formats: HashMap::new(),
            backend: &mut *backend,
            host: host.as_mut().map(|host| &mut **host as _),
            progress,
            loaded: Bytes(0),
            seed: 0,
            has_found_damage: false,
        };
        let has_drafts = config.num_speculative_tokens > 0;
        let weights = RankWeights::load(&mut loader, shard, rank, has_drafts)?;
        let tower = match shard.model.vision {
            Some(vision) if plan.budget.weights.vision > Bytes(0) => Some(Tower::load(
                &mut loader,
                shard,
                rank,
                vision,
                plan.max_pixels,
            )?),
            _ => None,
        };
        let Loader {
            loaded, formats, ..
        } = loader;

        let limits = StepLimits::new(plan);
        let pool = Pool::new(&mut *backend, shard, &weights, plan)?;
        let buffers = Activations::new(
            &mut *backend,
            shard,
            &weights,
            limits.rows,
            limits.logit_rows,
        )?;
        let blocks = limits.sequences * limits.blocks_per_sequence;
        let groups = config.state.groups() as usize;
        let tables = Tables::new(
            &mut *backend,
            groups,
            [limits.rows, limits.sequences, blocks],
        )?;
        let exchange = buffers.partial_logits().map(|partial| {
            let views = [partial, buffers.logits];
            LogitExchange::new(&mut *backend, shard, rank, views, limits.logit_rows)
        });
        let exchange = exchange.transpose()?;
        touch_host_pages(&mut *backend, &pool)?;
        if let Some(host) = host {
            let experts = HostExperts::new(host, shard, limits.rows)?;
            backend = Box::new(Piecewise::new(backend, experts));
        }
        Ok(Self {
            is_on_host: backend.info().gpu_memory.is_none(),
            backend,
            shard: shard.clone(),
            rank,
            config: config.clone(),
            pool,
            tower,
            loaded,
            formats,
            report: GraphReport {
                reserved: plan.budget.graphs_reserved,
                ..GraphReport::default()
            },
            tables,
            exchange,
            max_logit_rows: limits.logit_rows,
            ungathered_rows: None,
            latest_step: None,
            weights,
            buffers,
            rope,
            graphs: Vec::new(),
        })
    }

    /// Captures a decode step at each of the plan's sizes, if the backend has graphs. The warm-up comes first.
    pub(crate) fn with_graphs(mut self, plan: &MemoryPlan) -> Result<Self> {
        let free_before = self.backend.free_memory();
        if self.backend.info().captures {
            // The largest goes first, so that the others fit in the scratch memory that it makes the backend take.
            for &tokens in plan.graphs.full_sizes().iter().rev() {
                let graph = self.capture((tokens / decode_len(&self.config)) as usize)?;
                self.graphs.insert(0, graph);
            }
            tracing::info!(
                rank = self.rank,
                count = self.graphs.len(),
                "graphs captured"
            );
        }
        self.report.count = self.graphs.len();
        if let (Some(before), Some(after)) = (free_before, self.backend.free_memory()) {
            self.report.used = Some(before - after);
        }
        Ok(self)
    }

    fn capture(&mut self, sequences: usize) -> Result<DecodeGraph> {
        let calls = self.prepare(ModelInput::of_text(vec![self.padding(); sequences]))?;
        let graph = self.backend.capture(&calls)?;
        Ok(DecodeGraph { sequences, graph })
    }

    /// A sequence that fills a decode step up to the size of a graph. It has no GDN state, and its KV is in block 0.
    ///
    /// All padding thus writes the same slots at once. That is harmless on a GPU: no request holds block 0, so only
    /// padding reads those slots, and its output is never used. The CPU backends refuse such a step, and never get
    /// one, because they have no graphs.
    fn padding(&self) -> Segment {
        let len = decode_len(&self.config);
        Segment {
            tokens: vec![0; len as usize],
            samples: len,
            blocks: vec![0; len.div_ceil(self.config.block_size) as usize],
            ..Segment::default()
        }
    }

    /// Starts a step, and says whether a graph runs it.
    pub(crate) fn launch(&mut self, mut input: ModelInput) -> Result<bool> {
        let Some(DecodeGraph { sequences, graph }) = self.graph_for(&input) else {
            self.launch_eagerly(input)?;
            return Ok(false);
        };
        while input.segments.len() < sequences {
            input.push_text(self.padding());
        }
        self.write_input(input)?;
        self.backend.replay(graph)?;
        Ok(true)
    }

    /// The smallest graph that can run the step, if it has only decodes with all of their drafts.
    fn graph_for(&self, input: &ModelInput) -> Option<DecodeGraph> {
        let mut graphs = self.graphs.iter();
        let smallest = graphs.find(|graph| graph.sequences >= input.segments.len())?;
        let len = decode_len(&self.config);
        let is_full_decode =
            |segment: &Segment| segment.tokens.len() == len as usize && segment.samples == len;
        let is_uniform = input.embeddings.is_empty() && input.segments.iter().all(is_full_decode);
        is_uniform.then_some(*smallest)
    }

    fn launch_eagerly(&mut self, mut input: ModelInput) -> Result<()> {
        let embeddings = std::mem::take(&mut input.embeddings);
        let calls = self.prepare(input)?;
        if embeddings.is_empty() {
            return Ok(self.backend.run(&calls)?);
        }
        // The pictures' rows replace those of their placeholders, between the embedding and the first layer's norm.
        let first_norm = calls.iter().position(|call| matches!(call, Call::Norm(_)));
        let (embedding, layers) = calls.split_at(first_norm.expect("a pass has a norm"));
        self.backend.run(embedding)?;
        let view = self.buffers.update;
        for PictureRows { first_row, bytes } in embeddings {
            let offset = view.row(first_row).start * view.dtype.width();
            self.backend.write_at(view.buffer, offset, &bytes)?;
        }
        Ok(self.backend.run(layers)?)
    }

    /// Writes a step's input to the device, and returns its calls.
    fn prepare(&mut self, input: ModelInput) -> Result<Vec<Call>> {
        let step = self.write_input(input)?;
        Ok(self.pass(&step).trunk())
    }

    pub(crate) fn write_input(&mut self, mut input: ModelInput) -> Result<StepParts> {
        // A rank embeds only its share of the vocabulary. The ids of earlier ranks wrap around, and so lie past the
        // end of that share as those of later ranks do.
        let first_id = self.shard.vocabulary_of(self.rank).start as u32;
        for token in input
            .segments
            .iter_mut()
            .flat_map(|segment| &mut segment.tokens)
        {
            *token = token.wrapping_sub(first_id);
        }
        let angles = self.rope.angles(&input.positions);
        self.backend
            .write(self.buffers.angles.buffer, bytemuck::cast_slice(&angles))?;
        let step = self.tables.write(&mut *self.backend, &input.segments)?;
        self.latest_step = Some(step);
        Ok(step)
    }

    pub(crate) fn pass<'a>(&'a self, step: &'a StepParts) -> Pass<'a> {
        Pass {
            shard: &self.shard,
            weights: &self.weights,
            pool: &self.pool,
            buffers: &self.buffers,
            step,
        }
    }

    /// Runs a pass of the MTP head, and returns [the best token](Self::best_tokens) of each `selected` row.
    pub(crate) fn draft(
        &mut self,
        input: ModelInput,
        hidden: Hidden,
        selected: &[u32],
    ) -> Result<Vec<Option<u32>>> {
        let step = self.write_input(input)?;
        self.backend.write(
            self.buffers.selected_rows.buffer,
            bytemuck::cast_slice(selected),
        )?;
        let calls = self.pass(&step).drafter(hidden, selected.len());
        self.backend.run(&calls)?;
        self.best_tokens(selected.len())
    }

    /// Replaces the trunk's [logits](Self::logits) with those of other `rows` of the same step.
    pub(crate) fn run_output_head(&mut self, rows: &[u32]) -> Result<()> {
        self.backend.write(
            self.buffers.selected_rows.buffer,
            bytemuck::cast_slice(rows),
        )?;
        let step = self.latest_step.expect("the trunk has run");
        let calls = self.pass(&step).output_head(rows.len());
        self.backend.run(&calls)?;
        self.ungathered_rows = Some(rows.len());
        Ok(())
    }

    /// A picture's embeddings, in the format of activations.
    pub(crate) fn encode(&mut self, picture: &Picture) -> Result<Vec<u8>> {
        let tower = self
            .tower
            .as_mut()
            .expect("pictures are refused without a tower");
        let rows = tower.encode(&mut *self.backend, picture)?;
        Ok(self.buffers.update.dtype.encode(&rows))
    }

    /// The best token after each position of `tokens`, from one prefill that overwrites the pool's first blocks. This
    /// tests a fast backend without letting one near tie change all that follows.
    pub fn best_next_tokens(&mut self, tokens: &[u32]) -> Result<Vec<u32>> {
        let config = &self.config;
        let len = tokens.len() as u32;
        let max_len = config
            .max_num_seqs
            .min(config.max_num_batched_tokens)
            .min(config.max_model_len);
        let num_blocks = len.div_ceil(config.block_size);
        let fits = (1..=max_len).contains(&len) && num_blocks < config.num_blocks;
        let are_known = tokens
            .iter()
            .all(|&token| (token as usize) < self.shard.vocab);
        if !fits || !are_known {
            let step = "these tokens in one step with logits for each";
            return Err(EngineError::Unsupported(step.into()));
        }
        let mut step = self.write_input(ModelInput::of_text([Segment {
            tokens: tokens.into(),
            samples: len,
            blocks: (1..=num_blocks).collect(),
            ..Segment::default()
        }]))?;
        // With logits for every row the segment looks like a decode with drafts, but it must run as a prefill.
        std::mem::swap(&mut step.decodes, &mut step.prefills);
        let calls = self.pass(&step).trunk();
        self.backend.run(&calls)?;
        let best: Option<Vec<u32>> = self.best_tokens(tokens.len())?.into_iter().collect();
        best.ok_or_else(|| EngineError::Unsupported("a model whose logits are not finite".into()))
    }

    /// Runs one greedy decode step of `sequences` requests that have `context` tokens each, as a worker's rank would:
    /// from a graph if `plan` has one for it, to its best tokens, and then through the MTP head if it drafts. It
    /// launches nothing else, so a backend that keeps a log shows what such a step costs. All requests use block 0,
    /// which only a GPU or a stand-in for one allows.
    pub fn run_decode_step(
        &mut self,
        plan: &MemoryPlan,
        sequences: usize,
        context: u32,
    ) -> Result<()> {
        let limits = StepLimits::new(plan);
        let len = decode_len(&self.config);
        let tokens_with_drafts = context.saturating_add(2 * len);
        let blocks = tokens_with_drafts.div_ceil(self.config.block_size) as usize;
        if !(1..=limits.sequences).contains(&sequences) || blocks > limits.blocks_per_sequence {
            return Err(EngineError::Unsupported(format!(
                "a decode step of {sequences} requests with {context} tokens each; see max_num_seqs and max_model_len"
            )));
        }
        let graph_sizes = plan.graphs.full_sizes().iter();
        let mut graph_sequences = graph_sizes.map(|&rows| (rows / len) as usize);
        if self.backend.info().captures
            && let Some(padded) = graph_sequences.find(|&padded| padded >= sequences)
        {
            self.graphs = vec![self.capture(padded)?];
        }
        let decodes = |start: u32, len: u32| {
            let segment = Segment {
                start,
                tokens: vec![0; len as usize],
                samples: len,
                blocks: vec![0; blocks],
                ..Segment::default()
            };
            ModelInput::of_text(vec![segment; sequences])
        };
        self.launch(decodes(context, len))?;
        self.best_tokens(sequences * len as usize)?;

        let rows: Vec<u32> = (0..sequences as u32).collect();
        for pass in 0..self.config.num_speculative_tokens {
            match pass {
                0 => self.draft(decodes(context, len), Hidden::Trunk, &rows)?,
                _ => self.draft(decodes(context + pass, 1), Hidden::Head, &rows)?,
            };
        }
        Ok(())
    }

    /// Waits for the latest pass, and returns the best token of each of its rows of logits: `None` where the best
    /// logit is not finite. All ranks ask together.
    pub(crate) fn best_tokens(&mut self, num_rows: usize) -> Result<Vec<Option<u32>>> {
        if let Some(exchange) = &self.exchange
            && num_rows > 0
        {
            self.ungathered_rows = Some(num_rows);
            let best = exchange.best_tokens(&mut *self.backend, num_rows)?;
            let if_finite = |token: BestToken| token.logit.is_finite().then_some(token.id);
            return Ok(best.into_iter().map(if_finite).collect());
        }
        let mut best = Vec::with_capacity(num_rows);
        for (row, token) in self.read_best_tokens(num_rows)?.into_iter().enumerate() {
            best.push(self.is_best_logit_finite(row, token)?.then_some(token));
        }
        Ok(best)
    }

    /// A read from a GPU for each row would slow every step, so there only a row that may have no winner is read.
    fn is_best_logit_finite(&mut self, row: usize, token: u32) -> Result<bool> {
        if token as usize >= self.shard.model.vocab {
            return Ok(false);
        }
        if !self.is_on_host && token != TOKEN_OF_A_ROW_WITHOUT_WINNER {
            return Ok(true);
        }
        let view = self.buffers.logits;
        let offset = (view.row(row).start + token as usize) * size_of::<f32>();
        let mut logit = [0; size_of::<f32>()];
        self.backend.read(view.buffer, offset, &mut logit)?;
        Ok(f32::from_le_bytes(logit).is_finite())
    }

    /// Waits for the latest pass, and returns what it found to be the best tokens, with no word to other ranks.
    pub(crate) fn read_best_tokens(&mut self, num_rows: usize) -> Result<Vec<u32>> {
        let mut tokens = vec![0; num_rows];
        self.backend
            .read(self.buffers.best, 0, bytemuck::cast_slice_mut(&mut tokens))?;
        Ok(tokens)
    }

    /// One of the rows of logits whose best tokens were last asked for. All ranks ask together.
    pub(crate) fn logits(&mut self, row: usize) -> Result<Vec<f32>> {
        if let (Some(exchange), Some(rows)) = (&self.exchange, self.ungathered_rows.take()) {
            self.backend.run(&[exchange.gather_logits(rows)])?;
        }
        let view = self.buffers.logits;
        let offset = view.row(row).start * size_of::<f32>();
        let mut logits = vec![0.0; self.shard.model.vocab];
        self.backend
            .read(view.buffer, offset, bytemuck::cast_slice_mut(&mut logits))?;
        Ok(logits)
    }
}

/// Makes the page faults of a pool in host memory come at start-up, and not in a timed step.
fn touch_host_pages(backend: &mut dyn Backend, pool: &Pool) -> Result<()> {
    if backend.info().gpu_memory.is_some() {
        return Ok(());
    }
    // The pool of a dry run may be larger than the host's memory.
    let zeros = vec![0; MAX_ZEROED_BYTES];
    for &(buffer, bytes) in &pool.buffers {
        for offset in (0..bytes).step_by(zeros.len()) {
            backend.write_at(buffer, offset, &zeros[..zeros.len().min(bytes - offset)])?;
        }
    }
    Ok(())
}
