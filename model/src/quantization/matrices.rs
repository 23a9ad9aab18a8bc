//! Applies a scheme's rules to every matrix of the [layer descriptions](crate::layers).

use super::format::{Storage, WeightFormat};
use super::patterns::ModuleNames;
use super::scheme::{Metadata, Scheme};
use super::{ModuleKind, WeightFormats};
use crate::config::refuse;
use crate::layers::{self, BlockRole, MatrixWeight, Module, Scope, TensorSlice};
use crate::{ModelError, ModelSpec, Shard};

/// What the names of the trunk and of the head begin with.
#[derive(Clone, Copy)]
struct Layout {
    trunk: &'static str,
    head: &'static str,
}

/// The two layouts of a multimodal checkpoint, and that of a text model.
const LAYOUTS: [Layout; 3] = [
    Layout {
        trunk: "language_model.model",
        head: "language_model.",
    },
    Layout {
        trunk: "model.language_model",
        head: "",
    },
    Layout {
        trunk: "model",
        head: "",
    },
];

/// A matrix that is not stored as [`WeightFormats`] says of its kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Exception {
    role: BlockRole,
    /// The name of the matrix's first tensor.
    tensor: &'static str,
    /// The format of its kind. If a user changes that, the exception lapses.
    usual: WeightFormat,
    storage: Storage,
}

impl Exception {
    /// How `matrix` of a block with `role` is stored, if that is an exception.
    pub(crate) fn find(
        exceptions: &[Self],
        role: BlockRole,
        matrix: &MatrixWeight,
    ) -> Option<Storage> {
        let key = (role, matrix.slices[0].name, matrix.storage.format);
        let exception = exceptions
            .iter()
            .find(|each| (each.role, each.tensor, each.usual) == key);
        exception.map(|exception| exception.storage)
    }
}

/// The exceptions of a whole model, by where they are.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Exceptions {
    /// By the layer's number, up to the last that has any.
    trunk_layers: Vec<Vec<Exception>>,
    mtp_layer: Vec<Exception>,
    /// The embedding and the head.
    pub(crate) outside_layers: Vec<Exception>,
}

impl Exceptions {
    pub(crate) fn of_trunk_layer(&self, number: usize) -> &[Exception] {
        self.trunk_layers.get(number).map_or(&[], Vec::as_slice)
    }

    pub(crate) fn of_mtp_layer(&self) -> &[Exception] {
        &self.mtp_layer
    }

    fn add(&mut self, scope: Scope, exception: Exception) {
        let list = match scope {
            Scope::TrunkLayer(number) => {
                self.trunk_layers
                    .resize(self.trunk_layers.len().max(number + 1), Vec::new());
                &mut self.trunk_layers[number]
            }
            Scope::MtpLayer(_) => &mut self.mtp_layer,
            Scope::Top | Scope::Trunk | Scope::Mtp => &mut self.outside_layers,
        };
        list.push(exception);
    }

    pub(super) fn remove(&mut self, kind: ModuleKind) {
        for list in self.trunk_layers.iter_mut().chain([&mut self.mtp_layer]) {
            list.retain(|exception| ModuleKind::of(exception.role) != Some(kind));
        }
    }
}

/// One matrix of the checkpoint, as the scheme stores it.
struct StoredMatrix {
    scope: Scope,
    role: BlockRole,
    tensor: &'static str,
    /// Whether it has the format of its block's kind, as a router has not.
    follows_kind: bool,
    storage: Storage,
}

impl StoredMatrix {
    fn new(module: &Module, matrix: &MatrixWeight, storage: Storage) -> Self {
        Self {
            scope: module.scope,
            role: module.block.role,
            tensor: matrix.slices[0].name,
            follows_kind: matrix.may_be_quantized,
            storage,
        }
    }

    fn kind(&self) -> Option<ModuleKind> {
        if !self.follows_kind {
            return None;
        }
        ModuleKind::of(self.role)
    }
}

/// The formats that `metadata` gives to the matrices of `model`.
pub(super) fn stated(
    metadata: &Metadata,
    model: &ModelSpec,
) -> Result<(WeightFormats, Exceptions), ModelError> {
    let scheme = metadata.scheme()?;
    let matrices = stored_matrices(&scheme, likeliest_first(metadata), model)?;
    if first_narrow_format(&matrices).is_none() && scheme.quantizes_weights() {
        return refuse(
            "its formats apply to no matrix of the language model; check the names in it",
        );
    }
    let has_int4 = matrices
        .iter()
        .any(|matrix| matrix.storage.format == WeightFormat::Int4);
    let (mut formats, exceptions) = usual_and_exceptions(matrices);
    formats.kv_cache = metadata.kv_scheme()?;
    formats.only_simulated = scheme.only_simulated;
    if has_int4 {
        formats.int4_packing = scheme.int4_packing;
    }
    Ok((formats, exceptions))
}

/// The formats of a checkpoint whose tensors each tell their own. `storage_of` gets the names of a matrix's tensors.
pub(super) fn of_tensors(
    model: &ModelSpec,
    storage_of: impl Fn(&[String]) -> Result<Storage, ModelError>,
) -> Result<(WeightFormats, Exceptions), ModelError> {
    let whole = Shard::whole(model);
    let mut modules = layers::trunk(&whole, 0);
    if model.mtp_layers > 0 {
        modules.extend(layers::drafter(&whole, 0));
    }
    let mut matrices = Vec::new();
    for module in &modules {
        let path = module.path(layers::trunk_root(|_| false));
        for matrix in &module.block.matrices {
            let name =
                |slice: &TensorSlice| format!("{path}.{}", slice.name).replace("{expert}", "0");
            let mut names: Vec<String> = matrix.slices.iter().map(name).collect();
            names.dedup();
            matrices.push(StoredMatrix::new(module, matrix, storage_of(&names)?));
        }
    }
    Ok(usual_and_exceptions(matrices))
}

fn first_narrow_format(matrices: &[StoredMatrix]) -> Option<WeightFormat> {
    let mut formats = matrices.iter().map(|matrix| matrix.storage.format);
    formats.find(|&format| format != WeightFormat::Bf16)
}

/// Each kind has the format of its first matrix.
fn usual_and_exceptions(matrices: Vec<StoredMatrix>) -> (WeightFormats, Exceptions) {
    // What a kind that the model lacks is given has no effect.
    let mut formats =
        WeightFormats::all(first_narrow_format(&matrices).unwrap_or(WeightFormat::Bf16));
    for kind in ModuleKind::ALL {
        if let Some(first) = matrices.iter().find(|matrix| matrix.kind() == Some(kind)) {
            formats.set(kind, first.storage.format);
        }
    }

    let mut exceptions = Exceptions::default();
    for matrix in matrices {
        let usual = matrix
            .kind()
            .map_or(WeightFormat::Bf16, |kind| formats.of(kind));
        if matrix.storage != usual.into() {
            let exception = Exception {
                role: matrix.role,
                tensor: matrix.tensor,
                usual,
                storage: matrix.storage,
            };
            exceptions.add(matrix.scope, exception);
        }
    }
    (formats, exceptions)
}

/// A config does not say which layout its checkpoint has, but the names in its metadata may show it. Errors use the
/// likeliest, and so do patterns with a negation.
fn likeliest_first(metadata: &Metadata) -> [Layout; 3] {
    let mut layouts = LAYOUTS;
    let mentioned = layouts
        .iter()
        .position(|layout| metadata.mentions(layout.trunk));
    layouts.swap(0, mentioned.unwrap_or(LAYOUTS.len() - 1));
    layouts
}

fn stored_matrices(
    scheme: &Scheme,
    layouts: [Layout; 3],
    model: &ModelSpec,
) -> Result<Vec<StoredMatrix>, ModelError> {
    let whole = Shard::whole(model);
    let mut modules = layers::trunk(&whole, 0);
    if model.mtp_layers > 0 {
        let drafter = layers::drafter(&whole, 0).into_iter();
        modules.extend(drafter.filter(|module| matches!(module.scope, Scope::MtpLayer(_))));
    }
    let mut matrices = Vec::new();
    for module in &modules {
        for matrix in module
            .block
            .matrices
            .iter()
            .filter(|matrix| matrix.may_be_quantized)
        {
            let storage = storage_of_matrix(scheme, layouts, module, matrix)?;
            matrices.push(StoredMatrix::new(module, matrix, storage));
        }
    }
    Ok(matrices)
}

/// The tensors that make up one matrix must be stored alike, as vLLM demands too.
fn storage_of_matrix(
    scheme: &Scheme,
    layouts: [Layout; 3],
    module: &Module,
    matrix: &MatrixWeight,
) -> Result<Storage, ModelError> {
    let first = names(layouts, module, matrix, matrix.slices[0].name);
    let storage = scheme.storage_of(&first);
    for pair in matrix
        .slices
        .windows(2)
        .filter(|pair| pair[0].name != pair[1].name)
    {
        let other = names(layouts, module, matrix, pair[1].name);
        if scheme.storage_of(&other) != storage {
            return refuse(format!(
                "`{}` is not stored as `{}` is, and engines multiply the two as one matrix",
                other.own[0], first.own[0]
            ));
        }
    }
    Ok(storage)
}

fn names(
    layouts: [Layout; 3],
    module: &Module,
    matrix: &MatrixWeight,
    tensor: &str,
) -> ModuleNames {
    let mut paths = Vec::new();
    for layout in layouts {
        let root = if module.scope == Scope::Top {
            layout.head
        } else {
            ""
        };
        paths.push(format!("{root}{}", module.path(layout.trunk)));
        paths.push(format!("{root}{}", module.unified_path(layout.trunk)));
    }
    paths.dedup();
    let in_each_layout = |tensor: &str| {
        let name = |path: &String| {
            let whole = format!("{path}.{tensor}").replace("{expert}", "0");
            whole.trim_end_matches(".weight").to_owned()
        };
        paths.iter().map(name).collect()
    };
    ModuleNames {
        own: in_each_layout(tensor),
        fused: fused_name(matrix).map_or(Vec::new(), |name| in_each_layout(&name)),
        is_expert: matrix.experts.is_some(),
        is_vocabulary_table: module.block.role.is_vocabulary_table(),
    }
}

/// What vLLM calls the layer that runs `matrix`, if that is not the name of its one tensor.
fn fused_name(matrix: &MatrixWeight) -> Option<String> {
    const BY_FIRST_TENSOR: [(&str, &str); 4] = [
        ("q_proj.", "qkv_proj."),
        ("gate_proj.", "gate_up_proj."),
        ("in_proj_qkv.", "in_proj_qkvz."),
        ("q_a_proj.", "fused_qkv_a_proj."),
    ];
    if matrix.experts.is_some() {
        return Some("experts".into());
    }
    if matrix.slices.len() == 1 {
        return None;
    }
    let first = matrix.slices[0].name;
    let (own, fused) = BY_FIRST_TENSOR
        .into_iter()
        .find(|(own, _)| first.contains(own))?;
    Some(first.replace(own, fused))
}
