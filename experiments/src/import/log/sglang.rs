//! SGLang's log. It prints GiB as "GB".

use serde_json::{Map, Value};
use toml::Table;
use twinfer_model::Preset;

use super::python_repr::fields;
use super::{Log, arguments_of_dump};
use crate::import::invocation::Invocation;
use crate::scenario::flags::Engine;

const ARGUMENTS: &str = "server_args=";
const POOL: &str = "max_total_num_tokens=";
const STATE_POOL: &str = "Mamba Cache is allocated.";
/// What DP attention multiplies `schedule_conservativeness` by.
const CONSERVATIVENESS_WITH_DP: f64 = 0.3;
/// Each kind of graph has a line of its own.
const CAPTURES: [&str; 9] = [
    "Capture cuda graph end",
    "Capture piecewise CUDA graph end",
    "Capture draft cuda graph end",
    "Capture draft extend cuda graph end",
    "Capture target prefill CUDA graph end",
    "Capture target decode CUDA graph end",
    "Capture target verify CUDA graph end",
    "Capture draft decode CUDA graph end",
    "Capture draft extend CUDA graph end",
];

pub(super) fn read(whole: Log) -> Option<Invocation> {
    let log = whole.last_start(&[ARGUMENTS])?;
    let mut settings = fields(log.after(ARGUMENTS).next()?);
    if settings.is_empty() {
        return None;
    }
    restore_given_values(&mut settings);
    let page_size = settings.get("page_size").and_then(Value::as_u64);
    Some(Invocation {
        logged: figures(log, page_size),
        ..Invocation::new(Engine::Sglang, arguments_of_dump(&settings, Engine::Sglang))
    })
}

/// It prints its settings once it has worked on them.
fn restore_given_values(settings: &mut Map<String, Value>) {
    let count = |name: &str| settings.get(name).and_then(Value::as_i64).unwrap_or(1);
    let has_dp_attention = settings.get("enable_dp_attention") == Some(&true.into());
    let ranks = count("attn_dp_size").max(if has_dp_attention {
        count("dp_size")
    } else {
        1
    });
    if ranks > 1 {
        let total = count("chunked_prefill_size").saturating_mul(ranks);
        settings.insert("chunked_prefill_size".into(), total.into());
        if let Some(scaled) = settings
            .get("schedule_conservativeness")
            .and_then(Value::as_f64)
        {
            settings.insert(
                "schedule_conservativeness".into(),
                (scaled / CONSERVATIVENESS_WITH_DP).into(),
            );
        }
    }
    // The preset's own block size stands for single tokens.
    settings.retain(|name, value| !(name == "page_size" && *value == 1));
    let graphs = settings.remove("cuda_graph_config").unwrap_or_default();
    for (name, value) in [
        ("cuda_graph_backend_decode", &graphs["decode"]["backend"]),
        ("cuda_graph_backend_prefill", &graphs["prefill"]["backend"]),
        ("cuda_graph_max_bs_decode", &graphs["decode"]["max_bs"]),
    ] {
        if !value.is_null() {
            settings.insert(name.into(), value.clone());
        }
    }
}

fn figures(log: Log, page_size: Option<u64>) -> Table {
    let mut table = Table::new();
    // An MTP head is loaded as a model of its own, by every rank.
    let (drafts, targets): (Vec<&str>, Vec<&str>) = log
        .0
        .iter()
        .partition(|line| line.contains("MTP") || line.contains("NextN"));
    let loaded = |lines: &[&str]| Log(lines).largest("Load weight end.", "mem usage=");
    let weights = loaded(&targets).map(|gib| gib + loaded(&drafts).unwrap_or(0.0));
    let captured = CAPTURES
        .iter()
        .filter_map(|mark| log.largest(mark, "mem usage="))
        .reduce(|sum, gib| sum + gib);
    for (key, gib) in [("weights_gib", weights), ("cudagraph_used_gib", captured)] {
        table.extend(gib.map(|gib| (key.into(), gib.into())));
    }
    let states = log.smallest(STATE_POOL, "max_mamba_cache_size:");
    let block_size = page_size
        .unwrap_or(Preset::Sglang.block_size(states.is_some()).into())
        .max(1);
    // One more block is the placeholder.
    let blocks = log
        .smallest(POOL, "")
        .map(|tokens| (tokens / block_size as f64).floor() + 1.0);
    let counts = [
        ("num_gpu_blocks_override", blocks),
        ("max_mamba_cache_size", states),
        ("max_num_seqs", log.smallest(POOL, "max_running_requests=")),
        ("max_model_len", log.smallest(POOL, "context_len=")),
    ];
    for (key, count) in counts {
        table.extend(count.map(|count| (key.into(), (count as i64).into())));
    }
    table
}
