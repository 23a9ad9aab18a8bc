//! The commands that start a scenario on the engine that it imitates.

use twinfer_model::Preset;
use twinfer_scheduler::PreemptionMode;

use super::table::{Engine, FLAGS, Written};
use crate::scenario::group::GroupSettings;
use crate::scenario::resolved::Scenario;

/// The policies that vLLM or SGLang has itself.
const ENGINES_OWN_POLICIES: [&str; 3] = ["fcfs", "priority", "sglang"];

impl Scenario {
    /// A `vllm serve` or SGLang command for each worker group, with a comment on how many replicas to start.
    pub fn launch_commands(&self) -> Vec<String> {
        let model = self.model.published_name();
        let command = |group| {
            format!(
                "{}  # {}",
                launch_command(&model, group),
                self.comment(group)
            )
        };
        self.groups.iter().map(command).collect()
    }

    fn comment(&self, group: &GroupSettings) -> String {
        let mut comment = format!("{} x {}", group.engine.replicas, group.section());
        let lacking = self.lacking_in_command(group);
        if !lacking.is_empty() {
            comment += &format!(", which lacks {}", lacking.join(" and "));
        }
        comment
    }

    /// What was simulated, and no flag of the command stands for.
    fn lacking_in_command(&self, group: &GroupSettings) -> Vec<String> {
        let engine = &group.engine;
        let mut lacking = Vec::new();
        if !ENGINES_OWN_POLICIES.contains(&engine.policy.as_str()) {
            lacking.push(format!("the policy {:?}", engine.policy));
        }
        if engine.eviction != "lru" {
            lacking.push(format!("the eviction policy {:?}", engine.eviction));
        }
        if engine.preemption_mode == PreemptionMode::Swap {
            lacking.push("swapping".into());
        }
        if engine.has_host_tier() && engine.preset == Preset::Sglang {
            lacking.push("the host tier".into());
        }
        if engine.has_host_tier() && self.storage_link().is_some() {
            lacking.push("the storage tier".into());
        }
        lacking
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
    format!("{program} {arguments}")
}
