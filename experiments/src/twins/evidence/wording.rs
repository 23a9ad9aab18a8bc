//! How the reasons for a grade name measured runs.

use twinfer_sim::MeasuredGroup;

pub(super) fn engine_name(group: &MeasuredGroup) -> &str {
    match group.engine.as_str() {
        "vllm" => "vLLM",
        "sglang" => "SGLang",
        other => other,
    }
}

/// As in `32 runs of qwen3-32b on H100 SXM under SGLang 0.5.1 to 0.5.8`.
pub(super) fn describe(group: &MeasuredGroup) -> String {
    let MeasuredGroup {
        runs, model, gpu, ..
    } = group;
    let noun = if *runs == 1 { "run" } else { "runs" };
    let versions = match &group.versions[..] {
        [] => String::new(),
        [only] => format!(" {only}"),
        [first, .., last] => format!(" {first} to {last}"),
    };
    format!(
        "{runs} {noun} of {model} on {gpu} under {}{versions}",
        engine_name(group)
    )
}

/// `None` if the fit follows the group's runs.
pub(super) fn describe_misfit(group: &MeasuredGroup) -> Option<String> {
    let ratio = group.misfit?;
    Some(format!(
        "The fit does not explain {}: their TPOT is {ratio:.2} times its own.",
        describe(group)
    ))
}
