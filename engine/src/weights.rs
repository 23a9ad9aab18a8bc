//! Loads the weights that the model's [blocks](twinfer_model::layers) describe, for one rank.

use std::collections::HashMap;

use twinfer_model::backend::{Buffer, Matrix};
use twinfer_model::layers::{
    self, Block, BlockRole, ExpertStack, MatrixRef, MatrixWeight, Module, TensorSlice, VectorRef,
    VectorWeight,
};
use twinfer_model::{ModelSpec, Shard, TensorRows};

use crate::error::{EngineError, Result};
use crate::loader::{Loader, Side};

/// A block whose weights are on the backend.
pub(crate) struct LoadedBlock {
    pub(crate) description: Block,
    /// How many blocks before it have a cache. If it has one too, this is that cache's place in the pool.
    pub(crate) cache_index: usize,
    matrices: Vec<Matrix>,
    vectors: Vec<Buffer>,
    /// Each is a table of one row, which has the bias times [`BIAS_SCALE`].
    pub(crate) biases: Vec<Matrix>,
}

impl LoadedBlock {
    pub(crate) fn matrix(&self, matrix: MatrixRef) -> Matrix {
        self.matrices[matrix.index]
    }

    pub(crate) fn vector(&self, VectorRef(index): VectorRef) -> Buffer {
        self.vectors[index]
    }
}

/// What a config may call the one activation that the backends have.
const SILU_NAMES: [&str; 2] = ["silu", "swish"];

/// A bias is added by the call that computes `out += x σ(gate)`. With gates of zero that adds exactly half of `x`.
const BIAS_SCALE: f32 = 2.0;

/// Refuses a model that needs a kernel which no backend has. A sliding window is such a kernel, so where the
/// context lies within the window, set the model's `sliding_window` to `None`.
pub fn check_supported(model: &ModelSpec) -> Result<()> {
    let family = model.architecture;
    let activation = model.activation.as_str();
    let what = if let Some(kernels) = family.missing_kernels() {
        format!("{family}, which can only be simulated: it needs {kernels}")
    } else if let Some(window) = &model.sliding_window {
        format!(
            "{family}'s sliding window; keep max_model_len, or else the prompt and --max-tokens together, within its {} tokens",
            window.tokens
        )
    } else if !SILU_NAMES.contains(&activation) {
        format!("hidden_act `{activation}`")
    } else {
        return Ok(());
    };
    Err(EngineError::Unsupported(what))
}

/// One rank's blocks, in the order in which they run.
pub(crate) struct RankWeights {
    pub(crate) trunk: Vec<LoadedBlock>,
    /// The MTP head; empty unless the rank drafts.
    pub(crate) drafter: Vec<LoadedBlock>,
}

impl RankWeights {
    pub(crate) fn load(
        loader: &mut Loader,
        shard: &Shard,
        rank: usize,
        drafts: bool,
    ) -> Result<Self> {
        if shard.vocabulary_of(rank).is_empty() {
            return Err(EngineError::Unsupported(format!(
                "a vocabulary of {} on {} ranks",
                shard.model.vocab, shard.ranks
            )));
        }
        check_supported(&shard.model)?;
        // The engine has no pipeline, so whatever layers it is given lie between the embedding and the head.
        let mut whole = shard.clone();
        whole.is_first = true;
        whole.is_last = true;
        let trunk = layers::trunk(&whole, rank);
        let drafter = if drafts {
            layers::drafter(&whole, rank)
        } else {
            Vec::new()
        };

        let mut blocks = BlockLoader {
            trunk_root: layers::trunk_root(|name| loader.contains(name)),
            loader,
            tables: HashMap::new(),
            caches: 0,
        };
        blocks.load_tables(&trunk)?;
        Ok(Self {
            trunk: blocks.load_all(trunk)?,
            drafter: blocks.load_all(drafter)?,
        })
    }

    /// The trunk's blocks, and then the MTP head's.
    pub(crate) fn blocks(&self) -> impl Iterator<Item = &Block> {
        let all = self.trunk.iter().chain(&self.drafter);
        all.map(|block| &block.description)
    }
}

struct BlockLoader<'a, 'b> {
    loader: &'a mut Loader<'b>,
    trunk_root: &'static str,
    /// The matrices of the embedding and the head, by their module's path. Several blocks may use one.
    tables: HashMap<String, Vec<Matrix>>,
    /// The blocks so far that have a cache.
    caches: usize,
}

impl BlockLoader<'_, '_> {
    /// These are the largest matrices, so they go first, while there is room for their mapped copies.
    fn load_tables(&mut self, modules: &[Module]) -> Result<()> {
        for module in modules {
            let path = module.path(self.trunk_root);
            let role = module.block.role;
            if !role.is_vocabulary_table() || self.tables.contains_key(&path) {
                continue;
            }
            let matrices = self.matrices(&path, &module.block)?;
            let is_fp8 = matrices.iter().any(|matrix| matrix.shape.block.is_some());
            if is_fp8 && role == BlockRole::Embedding {
                return Err(EngineError::Unsupported("an embedding in FP8".into()));
            }
            self.tables.insert(path, matrices);
        }
        Ok(())
    }

    fn load_all(&mut self, modules: Vec<Module>) -> Result<Vec<LoadedBlock>> {
        modules
            .into_iter()
            .map(|module| self.load(module))
            .collect()
    }

    fn load(&mut self, module: Module) -> Result<LoadedBlock> {
        let path = self.stored_path(&module);
        let block = module.block;
        let matrices = match self.tables.get(&path) {
            Some(table) => table.clone(),
            None => self.matrices(&path, &block)?,
        };
        let vectors = block
            .vectors
            .iter()
            .map(|vector| self.vector(&path, vector))
            .collect::<Result<_>>()?;
        let biases = block
            .biases
            .iter()
            .map(|bias| self.bias(&path, bias))
            .collect::<Result<_>>()?;
        let cache_index = self.caches;
        if block.cache.is_some() {
            self.caches += 1;
        }
        Ok(LoadedBlock {
            description: block,
            cache_index,
            matrices,
            vectors,
            biases,
        })
    }

    /// Which of its two names this checkpoint has a module under. Only an MoE has two, so its router tells.
    fn stored_path(&self, module: &Module) -> String {
        let unified = module.unified_path(self.trunk_root);
        if self.loader.contains(&format!("{unified}.gate.weight")) {
            return unified;
        }
        module.path(self.trunk_root)
    }

    fn matrices(&mut self, path: &str, block: &Block) -> Result<Vec<Matrix>> {
        self.refuse_other_biases(path, block)?;
        let load = |matrix: &MatrixWeight| match matrix.experts {
            Some(_) if block.has_experts_on_host() => self.matrix(path, matrix, Side::Host),
            _ => self.matrix(path, matrix, Side::Device),
        };
        block.matrices.iter().map(load).collect()
    }

    fn matrix(&mut self, path: &str, weight: &MatrixWeight, side: Side) -> Result<Matrix> {
        let pieces = match &weight.experts {
            None => tensor_rows(path, &weight.slices),
            Some(experts) if self.has_fused(path, experts) => fused_expert_rows(path, experts),
            Some(experts) => separate_expert_rows(path, &weight.slices, experts),
        };
        let columns = weight.columns.clone();
        self.loader
            .matrix(&pieces, columns, weight.count(), weight.storage, side)
    }

    fn has_fused(&self, path: &str, experts: &ExpertStack) -> bool {
        let is_there = |slice| self.loader.contains(&tensor_name(path, slice));
        experts.fused.iter().any(is_there)
    }

    /// Leaving out a bias that the checkpoint has would give wrong tokens in silence. GPTQ may write one of zeros.
    fn refuse_other_biases(&self, path: &str, block: &Block) -> Result<()> {
        let bias_slices = block.biases.iter().flat_map(|bias| &bias.slices);
        let added: Vec<String> = bias_slices
            .map(|slice| tensor_name(path, &slice.tensor))
            .collect();
        for slice in block.matrices.iter().flat_map(|matrix| &matrix.slices) {
            let weight = tensor_name(path, slice).replace("{expert}", "0");
            let bias = format!("{}.bias", weight.trim_end_matches(".weight"));
            if !added.contains(&bias) && self.loader.has_nonzero(&bias)? {
                return Err(EngineError::Unsupported(format!(
                    "projections with a bias, such as `{bias}`"
                )));
            }
        }
        Ok(())
    }

    fn bias(&mut self, path: &str, weight: &VectorWeight) -> Result<Matrix> {
        let numbers = self.numbers(path, weight)?;
        let scaled: Vec<f32> = numbers.iter().map(|number| BIAS_SCALE * number).collect();
        self.loader.table_of_one_row(&scaled)
    }

    fn vector(&mut self, path: &str, weight: &VectorWeight) -> Result<Buffer> {
        let numbers = self.numbers(path, weight)?;
        self.loader.upload(&numbers)
    }

    fn numbers(&mut self, path: &str, weight: &VectorWeight) -> Result<Vec<f32>> {
        let mut numbers = Vec::new();
        for slice in &weight.slices {
            let tensor = &slice.tensor;
            let name = tensor_name(path, tensor);
            let stored = self.loader.floats(&name, &tensor.shape, slice.typical)?;
            let row_len = tensor.row_len();
            for rows in tensor.rows.ranges() {
                let own = &stored[rows.start * row_len..rows.end * row_len];
                numbers.extend(own.iter().map(|&number| slice.transform.apply(number)));
            }
        }
        if weight.is_transposed {
            numbers = transposed(&numbers, weight.slices[0].tensor.row_len());
        }
        Ok(numbers)
    }
}

fn tensor_name(path: &str, slice: &TensorSlice) -> String {
    format!("{path}.{}", slice.name)
}

/// Each run of rows of the slices.
fn tensor_rows(path: &str, slices: &[TensorSlice]) -> Vec<TensorRows> {
    let mut pieces = Vec::new();
    for slice in slices {
        pieces.extend(slice.rows.ranges().map(|rows| TensorRows {
            name: tensor_name(path, slice),
            shape: slice.shape.clone(),
            rows,
            row_len: slice.row_len(),
        }));
    }
    pieces
}

/// The rows of each expert in turn, where each has tensors of its own.
fn separate_expert_rows(
    path: &str,
    slices: &[TensorSlice],
    experts: &ExpertStack,
) -> Vec<TensorRows> {
    let mut pieces = Vec::new();
    for expert in experts.own.clone() {
        for mut piece in tensor_rows(path, slices) {
            piece.name = piece.name.replace("{expert}", &expert.to_string());
            pieces.push(piece);
        }
    }
    pieces
}

/// The rows of each expert in turn, where one tensor has all experts one below the other.
fn fused_expert_rows(path: &str, experts: &ExpertStack) -> Vec<TensorRows> {
    let mut pieces = Vec::new();
    for expert in experts.own.clone() {
        for mut piece in tensor_rows(path, &experts.fused) {
            let rows_before = expert * piece.shape[0];
            piece.rows = rows_before + piece.rows.start..rows_before + piece.rows.end;
            piece.shape.insert(0, experts.total);
            pieces.push(piece);
        }
    }
    pieces
}

fn transposed(numbers: &[f32], row_len: usize) -> Vec<f32> {
    let column = |column: usize| numbers.iter().skip(column).step_by(row_len).copied();
    (0..row_len).flat_map(column).collect()
}
