//! The commands that start a scenario on the engine that it imitates.

use twinfer_model::Preset;

use super::table::{Engine, FLAGS, Written};
use crate::scenario::group::GroupSettings;
use crate::scenario::resolved::Scenario;

/// The policies that vLLM or SGLang has itself.
const ENGINES_OWN_POLICIES: [&str; 3] = ["fcfs", "priority", "sglang"];

impl Scenario {
    /// A `vllm serve` or SGLang command for each worker group, with a comment on how many replicas to start.
    pub fn launch_commands(&self) -> Vec<String> {
        let model = self.model.published_name();
        let command = |group| launch_command(&model, group);
        self.groups.iter().map(command).collect()
    }
}

fn launch_command(model: &str, group: &GroupSettings) -> String {
    let (engine, program) = match group.engine.preset {
        Preset::Sglang => (
            Engine::Sglang,
            "python -m sglang.launch_server --model-path",
        ),
        _ => (Engine::Vllm, "vllm serve"),
    };
    let mut words = vec![model.to_owned()];
    for flag in FLAGS.iter().filter(|flag| flag.engines.contains(&engine)) {
        let name = format!("--{}", flag.name);
        match (flag.write)(group) {
            Written::Omitted => {}
            Written::Bare => words.push(name),
            Written::With(value) => words.extend([name, value]),
        }
    }
    let arguments = shlex::try_join(words.iter().map(String::as_str)).unwrap_or_default();
    format!("{program} {arguments}  # {}", comment(group))
}

fn comment(group: &GroupSettings) -> String {
    let policy = group.engine.policy.as_str();
    let mut comment = format!("{} x {}", group.engine.replicas, group.section());
    if !ENGINES_OWN_POLICIES.contains(&policy) {
        comment += &format!(", which lacks the policy {policy:?}");
    }
    comment
}
