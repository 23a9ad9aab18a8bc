//! The check of a scenario's keys, and the advice for one that does not exist.

use toml::{Table, Value};
use twinfer_model::{Bytes, EngineSettings, ModelSpec, Preset};
use twinfer_sim::Speedup;

use super::document::{CLASSES, Document, canonical_dotted, split_key};
use super::hardware::{GPU_TYPE_KEYS, HardwareSettings};
use super::model::ModelSettings;
use super::report::ReportSettings;
use super::sections::{Sections, to_table};
use super::slo::Slo;
use super::storage::StorageSettings;
use super::workload::WorkloadSettings;
use crate::error::{Error, ErrorKind, Result};
use crate::input::{field_names, nearest, strict, suggest};

/// The sections whose keys are twinfer's own. `[prefill]` and `[decode]` have those of `[engine]`.
const OWN_SECTIONS: [&str; 7] = [
    "model", "hardware", "engine", "storage", "workload", "slo", "report",
];

/// What other tools and papers call a key, where no likeness of the words would tell.
const OTHER_NAMES: [(&[&str], &str); 24] = [
    (
        &["tp", "tp_size", "num_gpus", "gpus"],
        "engine.tensor_parallel_size",
    ),
    (&["dp", "dp_size"], "engine.data_parallel_size"),
    (&["pp", "pp_size"], "engine.pipeline_parallel_size"),
    (&["ep", "ep_size"], "engine.expert_parallel_size"),
    (
        &["batch_size", "max_batch_size", "max_running_requests"],
        "engine.max_num_seqs",
    ),
    (
        &["chunk_size", "chunked_prefill_size", "token_budget"],
        "engine.max_num_batched_tokens",
    ),
    (&["context_length", "max_seq_len"], "engine.max_model_len"),
    (&["page_size"], "engine.block_size"),
    (
        &[
            "swap_space",
            "hicache_size",
            "host_memory",
            "cpu_cache_size",
        ],
        "engine.kv_offloading_size",
    ),
    (
        &["eviction_policy", "radix_eviction_policy", "cache_policy"],
        "engine.eviction",
    ),
    (
        &["scheduler", "scheduling_policy", "schedule_policy"],
        "engine.policy",
    ),
    (
        &["num_blocks", "num_gpu_blocks"],
        "engine.num_gpu_blocks_override",
    ),
    (
        &["num_instances", "instances", "workers", "num_workers"],
        "engine.replicas",
    ),
    (
        &["qps", "rps", "rate", "arrival_rate"],
        "workload.request_rate",
    ),
    (
        &["isl", "prompt_len", "prompt_length", "prompt_tokens"],
        "workload.input_len",
    ),
    (&["osl", "decode_len", "gen_len"], "workload.output_len"),
    (&["num_requests", "requests", "n"], "workload.num_prompts"),
    (
        &["users", "clients", "num_users", "num_clients"],
        "workload.max_concurrency",
    ),
    (&["sessions", "num_sessions"], "workload.num_conversations"),
    (&["rounds", "num_rounds"], "workload.turns"),
    (&["tenants"], "workload.classes"),
    (&["sharegpt"], "workload.dataset"),
    (&["tbt_ms", "itl_ms", "tbt", "itl"], "slo.tpot_ms"),
    (&["device", "gpu_type"], "hardware.gpu"),
];

fn keys_of(section: &str) -> Option<&'static [&'static str]> {
    Some(match section {
        "model" => field_names::<ModelSettings>(),
        "hardware" => field_names::<HardwareSettings>(),
        "hardware.speedup" => field_names::<Speedup>(),
        "engine" | "prefill" | "decode" => field_names::<EngineSettings>(),
        "storage" => field_names::<StorageSettings>(),
        "workload" => field_names::<WorkloadSettings>(),
        "slo" => field_names::<Slo>(),
        "report" => field_names::<ReportSettings>(),
        _ => return None,
    })
}

/// Refuses a dotted key that no scenario has. Those of policies and routers are checked when one is made, and those of
/// a distribution when it is read.
pub(crate) fn check_key(dotted: &str) -> Result<()> {
    let dotted = canonical_dotted(dotted);
    let has_bare_key =
        |&section: &&str| keys_of(section).is_some_and(|keys| keys.contains(&&*dotted));
    if let Some(section) = OWN_SECTIONS.into_iter().find(has_bare_key) {
        let message = format!("`{dotted}` names no section; write it as {section}.{dotted}");
        return Err(Error::setting(&dotted, message));
    }
    let (section, key) = split_key(&dotted)?;
    let path: Vec<&str> = key.split('.').collect();
    let (section, key) = match (section, &path[..]) {
        ("workload", [CLASSES, _, "slo"]) => return Ok(()),
        ("workload", [CLASSES, _, "slo", bound]) => ("slo", *bound),
        ("workload", [CLASSES, _, key, ..]) => (section, *key),
        ("workload", [CLASSES, _]) => {
            let message = format!(
                "{dotted}: name the class and its key, as in workload.classes.chat.request_rate"
            );
            return Err(Error::setting(&dotted, message));
        }
        ("workload", [key, ..]) => (section, *key),
        ("hardware", ["speedup", kind]) => ("hardware.speedup", *kind),
        ("hardware", ["price_per_gpu_hour", _, ..]) => return Ok(()),
        ("prefill" | "decode", [key]) if GPU_TYPE_KEYS.contains(key) => return Ok(()),
        _ => (section, key),
    };
    let advice = match keys_of(section) {
        Some(known) if known.contains(&key) => return Ok(()),
        Some(known) => advise(section, key, known),
        None if field_names::<Sections>().contains(&section) => return Ok(()),
        None => suggest(section, field_names::<Sections>()),
    };
    let key = dotted.clone();
    Err(ErrorKind::UnknownKey { key, advice }.into())
}

/// Checks the keys of twinfer's own sections, and of the classes.
pub(super) fn check_document(document: &Document) -> Result<()> {
    for (section, table) in document.sections() {
        if keys_of(section).is_some() {
            for key in table.as_table().into_iter().flat_map(|table| table.keys()) {
                check_key(&format!("{section}.{key}"))?;
            }
        }
    }
    let classes = document.get("workload", CLASSES).and_then(Value::as_array);
    for class in classes.into_iter().flatten().filter_map(Value::as_table) {
        let name = class
            .get("name")
            .and_then(Value::as_str)
            .unwrap_or_default();
        for key in class.keys().filter(|&key| key != "name") {
            check_key(&format!(
                "workload.classes.{}.{key}",
                name.replace('.', "_")
            ))?;
        }
    }
    Ok(())
}

/// Checks the types of the values in a table of `[engine]`, which are the same for every model.
pub(crate) fn check_engine_keys(table: &Table) -> Result<()> {
    let any_model = ModelSpec::preset("llama-3.1-8b", None).expect("it is a preset");
    let mut whole = to_table(EngineSettings::defaults(
        Preset::default(),
        &any_model,
        Bytes(0),
    ))?;
    whole.extend(table.clone());
    strict::<EngineSettings>("engine", whole).map(drop)
}

/// A value for a dotted key that exists.
pub(crate) fn checked_setting(key: &str, value: impl serde::Serialize) -> Result<Value> {
    check_key(key)?;
    Value::try_from(value).map_err(|cause| Error::setting(key, format!("{key}: {cause}")))
}

/// The same key in another section, what others call it, a near key here, or a near key elsewhere.
fn advise(section: &str, key: &str, known: &[&str]) -> String {
    let all_keys = OWN_SECTIONS.into_iter().flat_map(|section| {
        let keys = keys_of(section).unwrap_or_default();
        keys.iter().map(move |&key| (section, key))
    });
    let named = |name: &str| all_keys.clone().find(|&(_, key)| key == name);
    let by_other_name = OTHER_NAMES
        .iter()
        .find(|(names, _)| names.contains(&key))
        .and_then(|(_, dotted)| dotted.split_once('.'));
    let near_elsewhere = || match nearest(key, known) {
        Some(_) => None,
        None => named(&nearest(key, all_keys.clone().map(|(_, key)| key))?),
    };
    match named(key).or(by_other_name).or_else(near_elsewhere) {
        Some((_, meant)) if known.contains(&meant) => format!("did you mean `{meant}`?"),
        Some((other, meant)) => format!("did you mean `{meant}` under [{other}], not [{section}]?"),
        None => suggest(key, known),
    }
}
