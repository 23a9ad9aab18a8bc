//! The changes that may cure a deployment, each with its values from the mildest on.

use std::iter::successors;

use toml::{Table, Value};
use twinfer_model::{Bytes, ModelError, Preset};
use twinfer_scheduler::Role;
use twinfer_sim::Profile;

use crate::scenario::group::GroupSettings;
use crate::scenario::resolved::Scenario;
use crate::scenario::sections::to_table;

/// A rack's worth.
const MAX_PARALLEL_SIZE: u32 = 64;
const MAX_STAGES: u32 = 16;
/// A count is doubled at most so many times.
const MAX_DOUBLINGS: usize = 16;
/// Below these a server is of little use, so no cure goes there.
const MIN_BUDGET: u32 = 512;
const MIN_SEQS: u32 = 8;
const SHARES_OF_MEMORY: [f64; 8] = [0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 0.98];

/// Dotted keys and their new values.
pub(super) type Change = Table;

/// One way to change a worker group.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::scenario) enum Lever {
    MoreTensorParallel,
    LessTensorParallel,
    MoreDataParallel,
    LessDataParallel,
    ExpertParallel,
    MoreStages,
    NoPipeline,
    Quantization,
    Offloading,
    LargerGpu,
    NewerVllm,
    LargerShare,
    SmallerShare,
    LargerPool,
    SmallerPool,
    MoreStates,
    FewerStates,
    /// With the most tokens that the pool has room for.
    ShorterContext(u64),
    SmallerBudget,
    LargerBudget,
    BudgetOfWholeBlocks,
    SeqsWithin(u32),
    SmallerGraphs,
    Eager,
    Fp8Kv,
    KvAsActivations,
    Bfloat16,
    UsualBlockSize,
    /// The next multiple of this.
    BlockSizeOfWhole(u32),
    NoVision,
    NoDrafts,
    DraftsOnBoth,
    ChunkedPrefill,
    NoPrefillThreshold,
    PrefixCaching,
    NoPrefixCaching,
    NoHostTier,
    HybridManager,
    ReceiveEveryStep,
    /// This key of the decode workers takes the prefill workers' value.
    AsPrefill(&'static str),
}

use Lever::*;

/// Those that give the cache more of the GPU.
const MORE_ROOM: [Lever; 8] = [
    LargerShare,
    MoreTensorParallel,
    Quantization,
    LargerGpu,
    SmallerBudget,
    MoreDataParallel,
    MoreStages,
    Offloading,
];

/// None for an error that is not about memory.
pub(super) fn levers_for(error: &ModelError) -> Vec<Lever> {
    let nearest: &[Lever] = match *error {
        ModelError::DoesNotFit { .. } => &[],
        ModelError::GraphsLeaveNoPool { .. } => &[SmallerGraphs, Eager],
        ModelError::CaptureRunsOut { .. } => &[SmallerShare, SmallerGraphs, Eager],
        ModelError::ContextDoesNotFit { longest, .. } => {
            &[ShorterContext(longest), LargerPool, FewerStates, Fp8Kv]
        }
        ModelError::TooFewStates { .. } => &[MoreStates, LargerPool, NoPrefixCaching],
        _ => return Vec::new(),
    };
    [nearest, &MORE_ROOM].concat()
}

impl Lever {
    pub(super) fn keeps_model_and_ranks(self) -> bool {
        !matches!(
            self,
            MoreTensorParallel
                | MoreDataParallel
                | MoreStages
                | Quantization
                | Offloading
                | LargerGpu
        )
    }

    pub(super) fn moves(self, scenario: &Scenario, group: &GroupSettings) -> Vec<Change> {
        let engine = &group.engine;
        let own = Keys(group.section());
        let budget = engine.max_num_batched_tokens;
        let ranks = engine.tensor_parallel_size;
        match self {
            MoreTensorParallel => own.each(
                "tensor_parallel_size",
                powers_of_two(ranks + 1, MAX_PARALLEL_SIZE),
            ),
            LessTensorParallel => {
                own.each("tensor_parallel_size", powers_of_two(1, ranks - 1).rev())
            }
            MoreDataParallel if scenario.spec.moe.is_some() => {
                let sizes = powers_of_two(engine.data_parallel_size + 1, MAX_PARALLEL_SIZE / ranks);
                all_with(
                    own.each("data_parallel_size", sizes),
                    &expert_parallel(own, group),
                )
            }
            LessDataParallel => own.each(
                "data_parallel_size",
                powers_of_two(1, engine.data_parallel_size - 1).rev(),
            ),
            ExpertParallel => vec![expert_parallel(own, group)],
            MoreStages => own.each(
                "pipeline_parallel_size",
                powers_of_two(engine.pipeline_parallel_size + 1, MAX_STAGES),
            ),
            NoPipeline => {
                let mut moves = own.one("pipeline_parallel_size", 1);
                let wider = own.one(
                    "tensor_parallel_size",
                    ranks * engine.pipeline_parallel_size,
                );
                moves.extend(all_with(moves.clone(), &wider[0]));
                moves
            }
            Quantization => Keys("model").each("quantization", ["fp8", "int4"]),
            Offloading => own.each("cpu_offload_gb", doublings(engine.cpu_offload_gb.max(0.5))),
            LargerGpu => larger_gpus(group),
            NewerVllm if engine.preset == Preset::Vllm026 => {
                vec![on_every_group(scenario, "preset", "vllm")]
            }
            LargerShare | SmallerShare => shares(group, self == LargerShare),
            LargerPool => pools(group, |size| doublings(size).collect()),
            SmallerPool => pools(group, |size| {
                successors(Some(size / 2.0), |size| (*size >= 2.0).then(|| size / 2.0)).collect()
            }),
            MoreStates | FewerStates if engine.preset == Preset::Sglang => {
                states(group, self == MoreStates)
            }
            ShorterContext(longest) => {
                own.each("max_model_len", contexts_within(longest, scenario))
            }
            SmallerBudget => own.each(
                "max_num_batched_tokens",
                powers_of_two(MIN_BUDGET, budget - 1).rev(),
            ),
            LargerBudget => own.each(
                "max_num_batched_tokens",
                powers_of_two(budget + 1, engine.max_model_len).chain([engine.max_model_len]),
            ),
            BudgetOfWholeBlocks => own.one(
                "max_num_batched_tokens",
                budget.next_multiple_of(engine.block_size),
            ),
            SeqsWithin(most) => own.each(
                "max_num_seqs",
                [most].into_iter().chain(powers_of_two(1, most).rev()),
            ),
            SmallerGraphs => own.each(
                "max_cudagraph_capture_size",
                powers_of_two(MIN_SEQS, MIN_BUDGET).rev(),
            ),
            Eager => own.one("enforce_eager", true),
            Fp8Kv => vec![on_every_group(scenario, "kv_cache_dtype", "fp8")],
            KvAsActivations => {
                let dtype = engine
                    .dtype
                    .map_or("bfloat16".into(), |dtype| dtype.to_string());
                vec![on_every_group(scenario, "kv_cache_dtype", dtype)]
            }
            Bfloat16 => vec![on_every_group(scenario, "dtype", "bfloat16")],
            UsualBlockSize => own.one("block_size", scenario.defaults(group).block_size),
            BlockSizeOfWhole(unit) => own.each(
                "block_size",
                engine.block_size.checked_next_multiple_of(unit),
            ),
            NoVision => own.one("language_model_only", true),
            NoDrafts => vec![on_every_group(scenario, "num_speculative_tokens", 0)],
            DraftsOnBoth => {
                let drafts = scenario
                    .groups
                    .iter()
                    .map(|group| group.engine.num_speculative_tokens);
                vec![on_every_group(
                    scenario,
                    "num_speculative_tokens",
                    drafts.max().unwrap_or(0),
                )]
            }
            ChunkedPrefill => own.one("enable_chunked_prefill", true),
            NoPrefillThreshold => own.one("long_prefill_token_threshold", 0),
            PrefixCaching => own.one("enable_prefix_caching", true),
            NoPrefixCaching => own.one("enable_prefix_caching", false),
            NoHostTier => own.one("kv_offloading_size", 0),
            HybridManager => own.one("disable_hybrid_kv_cache_manager", false),
            ReceiveEveryStep => own.one("scheduler_recv_interval", 1),
            AsPrefill(key) => {
                let mut prefill = to_table(&scenario.groups[0].engine).unwrap_or_default();
                own.one(key, prefill.remove(key).unwrap_or("auto".into()))
            }
            MoreDataParallel | NewerVllm | MoreStates | FewerStates => Vec::new(),
        }
    }
}

/// Those of one section.
#[derive(Clone, Copy)]
struct Keys(&'static str);

impl Keys {
    /// A move for each of `values`.
    fn each<T: Into<Value>>(self, key: &str, values: impl IntoIterator<Item = T>) -> Vec<Change> {
        let change = |value: T| Change::from_iter([(format!("{}.{key}", self.0), value.into())]);
        values.into_iter().map(change).collect()
    }

    fn one(self, key: &str, value: impl Into<Value>) -> Vec<Change> {
        self.each(key, [value])
    }
}

fn all_with(mut moves: Vec<Change>, more: &Change) -> Vec<Change> {
    for change in &mut moves {
        change.extend(more.clone());
    }
    moves
}

/// For a key that prefill and decode must agree in.
fn on_every_group(scenario: &Scenario, key: &str, value: impl Into<Value>) -> Change {
    let value = value.into();
    let setting = |group: &GroupSettings| (format!("{}.{key}", group.section()), value.clone());
    scenario.groups.iter().map(setting).collect()
}

fn powers_of_two(least: u32, most: u32) -> impl DoubleEndedIterator<Item = u32> {
    let all = (0..u32::BITS).map(|power| 1 << power);
    all.filter(move |size| (least..=most).contains(size))
}

/// From twice `start` on.
fn doublings(start: f64) -> impl Iterator<Item = f64> {
    successors(Some(2.0 * start), |value| Some(2.0 * value)).take(MAX_DOUBLINGS)
}

/// Over all GPUs. It is empty if the group has that already.
fn expert_parallel(own: Keys, group: &GroupSettings) -> Change {
    let engine = &group.engine;
    let mut moves = match engine.expert_parallel_size {
        Some(_) => own.one(
            "expert_parallel_size",
            engine.tensor_parallel_size * engine.data_parallel_size,
        ),
        None if engine.enable_expert_parallel => Vec::new(),
        None => own.one("enable_expert_parallel", true),
    };
    moves.pop().unwrap_or_default()
}

fn larger_gpus(group: &GroupSettings) -> Vec<Change> {
    let memory = |name: &&str| Profile::built_in(name).map(|profile| profile.memory.total());
    let mut names = Vec::from_iter(Profile::built_in_names());
    names.retain(|name| memory(name) > Some(group.profile().memory.total()));
    // The profiles of one size are listed with the commonest first.
    names.sort_by_key(memory);
    let section = match group.role {
        Role::Combined => "hardware",
        _ => group.section(),
    };
    Keys(section).each("gpu", names)
}

fn shares(group: &GroupSettings, is_larger: bool) -> Vec<Change> {
    let engine = &group.engine;
    let key = match engine.preset {
        Preset::Sglang => "mem_fraction_static",
        _ => "gpu_memory_utilization",
    };
    let now = engine.mem_fraction_static.or(engine.gpu_memory_utilization);
    let mut shares = Vec::from(SHARES_OF_MEMORY);
    shares.retain(|&share| now.is_none_or(|now| share != now && (share > now) == is_larger));
    if !is_larger {
        shares.reverse();
    }
    Keys(group.section()).each(key, shares)
}

/// Each key that fixes the pool's size takes the values that `sizes` makes of its own.
fn pools(group: &GroupSettings, sizes: impl Fn(f64) -> Vec<f64>) -> Vec<Change> {
    let engine = &group.engine;
    let fixed = [
        (
            "num_gpu_blocks_override",
            engine.num_gpu_blocks_override.map(u64::from),
        ),
        (
            "kv_cache_memory_bytes",
            engine.kv_cache_memory_bytes.map(|Bytes(bytes)| bytes),
        ),
        ("max_total_tokens", engine.max_total_tokens),
    ];
    let mut moves = Vec::new();
    for (key, size) in fixed {
        if let Some(size) = size {
            let whole = sizes(size.max(1) as f64)
                .into_iter()
                .map(|size| size as i64);
            moves.extend(Keys(group.section()).each(key, whole));
        }
    }
    moves
}

/// The slots of SGLang's pool of states.
fn states(group: &GroupSettings, is_more: bool) -> Vec<Change> {
    let own = Keys(group.section());
    let scaled = |now: f64| {
        doublings(1.0).map(move |factor| if is_more { now * factor } else { now / factor })
    };
    match group.engine.max_mamba_cache_size {
        Some(slots) => own.each(
            "max_mamba_cache_size",
            scaled(slots.max(1).into()).map(|slots| slots as u32),
        ),
        None => own.each(
            "mamba_full_memory_ratio",
            scaled(group.engine.mamba_full_memory_ratio),
        ),
    }
}

/// A context that the workload's own requests do not fit in is no cure.
fn contexts_within(longest: u64, scenario: &Scenario) -> impl Iterator<Item = u32> {
    let longest = u32::try_from(longest).unwrap_or(u32::MAX);
    let needed = scenario.workload.longest_stated_request();
    let contexts = [longest].into_iter().chain(powers_of_two(1, longest).rev());
    contexts.filter(move |&context| context >= needed)
}
