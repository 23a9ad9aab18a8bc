//! The commands of one worker group's servers.

use twinfer_model::{EngineSettings, Preset};
use twinfer_scheduler::Role;

use super::Command;
use super::assumed::assumed_settings;
use super::checkpoint::Checkpoint;
use super::placement::Worker;
use crate::scenario::flags::{Engine, Launched, Written};
use crate::scenario::group::GroupPlan;
use crate::scenario::resolved::Scenario;

/// The ports of a kind of listener. Those of one host's workers never meet.
pub(super) struct Ports {
    first: u32,
    /// To the next worker's.
    step: u32,
    /// How many there are before they repeat.
    count: u32,
}

// Clients get the engine's usual port, so with a router the workers' come after it. SGLang derives further ports from
// `--port`, and vLLM takes a side channel for each data-parallel rank, which steps of 100 leave room for.
const VLLM_PORTS: Ports = Ports {
    first: 8001,
    step: 1,
    count: 900,
};
const SGLANG_PORTS: Ports = Ports {
    first: 30100,
    step: 100,
    count: 25,
};
const SIDE_CHANNEL_PORTS: Ports = Ports {
    first: 5600,
    step: 100,
    count: 20,
};
pub(super) const BOOTSTRAP_PORTS: Ports = Ports {
    first: 8998,
    step: 1,
    count: 900,
};
const VLLM_USUAL_PORT: u32 = 8000;
const SGLANG_USUAL_PORT: u32 = 30000;
/// Where the nodes of one SGLang server meet.
const RENDEZVOUS_PORT: u32 = 20000;
/// The names of a format that a scenario takes as bfloat16, and a server does not.
const FLOAT16_NAMES: [&str; 3] = ["float16", "fp16", "half"];

impl Ports {
    pub(super) fn of(&self, worker: &Worker) -> u32 {
        let Self { first, step, count } = self;
        first + step * (worker.number.unwrap_or(0) % count)
    }
}

/// What all the servers of a worker group have in common.
pub(super) struct Server<'a> {
    pub(super) group: &'a GroupPlan,
    /// The group's settings as flags can state them. Each replica is a server.
    pub(super) engine: EngineSettings,
    command: Command,
    /// What the first one's comment says of them all.
    remarks: Vec<String>,
}

impl<'a> Server<'a> {
    pub(super) fn new(scenario: &Scenario, group: &'a GroupPlan, checkpoint: &Checkpoint) -> Self {
        let engine = as_launched(scenario, group, checkpoint);
        let launched = Launched {
            engine: &engine,
            defaults: &scenario.defaults(&group.settings),
            group,
        };
        let mut flags = flags_of(&launched);
        if asks_for_float16(scenario, group) {
            spell_as_float16(&mut flags);
        }
        let mut command = Command {
            environment: environment_of(&launched),
            ..Command::default()
        };
        command.push(match Engine::of(engine.preset) {
            Engine::Vllm => "vllm serve",
            Engine::Sglang => "python -m sglang.launch_server --model-path",
        });
        command.push_quoted(&checkpoint.name);
        if let Some(revision) = &checkpoint.revision {
            command.push("--revision");
            command.push_quoted(revision);
        }
        if checkpoint.is_quantized_on_loading {
            command.push("--quantization fp8");
        }
        if checkpoint.has_own_code() {
            command.push("--trust-remote-code");
        }
        for word in &flags {
            command.push_quoted(word);
        }
        let mut remarks = Vec::new();
        if let Some(format) = checkpoint.lacks {
            let format = format!("{format:?}").to_uppercase();
            remarks.push(format!(
                "it needs a checkpoint in {format} in place of this one"
            ));
        }
        let positions = group.shard.model.max_positions;
        if engine.max_model_len > positions {
            remarks.push(format!("its answers are wrong past the model's {positions} positions, unless you add its RoPE scaling"));
        }
        remarks.extend(assumed_settings(scenario, &launched, checkpoint, flags));
        Self {
            group,
            engine,
            command,
            remarks,
        }
    }

    pub(super) fn kind(&self) -> Engine {
        Engine::of(self.engine.preset)
    }

    /// The fewest that have room for a replica, and give each stage and each data-parallel rank whole nodes or an equal
    /// part of one.
    pub(super) fn nodes(&self) -> u32 {
        let engine = &self.engine;
        let gpus = engine.gpus_per_replica();
        let stage = engine.tensor_parallel_size * engine.data_parallel_size;
        let whole = match self.kind() {
            Engine::Vllm => engine.tensor_parallel_size * engine.pipeline_parallel_size,
            Engine::Sglang => stage,
        };
        let is_even = |&per_node: &u32| {
            gpus.is_multiple_of(per_node)
                && (per_node.is_multiple_of(whole) || whole.is_multiple_of(per_node))
        };
        let mut sizes = (1..=self.group.settings.hardware.gpus_per_node().min(gpus)).rev();
        gpus / sizes.find(is_even).unwrap_or(1)
    }

    pub(super) fn usual_port(&self) -> u32 {
        match self.kind() {
            Engine::Vllm => VLLM_USUAL_PORT,
            Engine::Sglang => SGLANG_USUAL_PORT,
        }
    }

    pub(super) fn port(&self, worker: &Worker) -> u32 {
        match (worker.number, self.kind()) {
            (None, _) => self.usual_port(),
            (_, Engine::Vllm) => VLLM_PORTS.of(worker),
            (_, Engine::Sglang) => SGLANG_PORTS.of(worker),
        }
    }

    /// One for each of its nodes.
    pub(super) fn commands(&self, worker: &Worker) -> Vec<String> {
        let mut lines = Vec::new();
        for (rank, host) in worker.hosts.iter().enumerate() {
            let mut command = self.command.clone();
            if let Some(devices) = worker.devices.clone() {
                let devices = Vec::from_iter(devices.map(|device| device.to_string())).join(",");
                command
                    .environment
                    .insert(0, format!("CUDA_VISIBLE_DEVICES={devices}"));
            }
            match self.kind() {
                Engine::Vllm => self.add_vllm_addresses(&mut command, worker, rank),
                Engine::Sglang => self.add_sglang_addresses(&mut command, worker, rank),
            }
            command.remarks.extend(self.describe(worker, host));
            if worker.replica == 0 && rank == 0 {
                command.remarks.extend(self.remarks.clone());
            }
            lines.push(command.into_line());
        }
        lines
    }

    fn add_vllm_addresses(&self, command: &mut Command, worker: &Worker, rank: usize) {
        if self.group.settings.role != Role::Combined {
            if worker.is_in_cluster {
                command.environment.push(format!(
                    "VLLM_NIXL_SIDE_CHANNEL_HOST={}",
                    worker.hosts[rank]
                ));
            }
            command.environment.push(format!(
                "VLLM_NIXL_SIDE_CHANNEL_PORT={}",
                SIDE_CHANNEL_PORTS.of(worker)
            ));
        }
        if let [first, _, ..] = &worker.hosts[..] {
            let nodes = worker.hosts.len();
            command.push(&format!(
                "--nnodes {nodes} --node-rank {rank} --master-addr {first}"
            ));
        }
        match rank {
            0 => command.push(&format!("--port {}", self.port(worker))),
            _ => command.push("--headless"),
        }
    }

    fn add_sglang_addresses(&self, command: &mut Command, worker: &Worker, rank: usize) {
        if self.group.settings.role == Role::Prefill {
            command.push(&format!(
                "--disaggregation-bootstrap-port {}",
                BOOTSTRAP_PORTS.of(worker)
            ));
        }
        if let [first, _, ..] = &worker.hosts[..] {
            let nodes = worker.hosts.len();
            command.push(&format!(
                "--nnodes {nodes} --node-rank {rank} --dist-init-addr {first}:{RENDEZVOUS_PORT}"
            ));
        }
        // By default it listens on the loopback alone.
        if worker.is_in_cluster {
            command.push(&format!("--host {}", worker.hosts[rank]));
        }
        command.push(&format!("--port {}", self.port(worker)));
    }

    /// As in `decode worker 1 of 2, on $HOST3`. `None` for a lone worker on one host.
    fn describe(&self, worker: &Worker, host: &str) -> Option<String> {
        let mut parts = Vec::new();
        if worker.number.is_some() {
            let role = match self.group.settings.role {
                Role::Combined => String::new(),
                _ => format!("{} ", self.group.settings.section()),
            };
            parts.push(format!(
                "{role}worker {} of {}",
                worker.replica + 1,
                self.engine.replicas
            ));
        }
        if worker.is_in_cluster {
            parts.push(format!("on {host}"));
        }
        (!parts.is_empty()).then(|| parts.join(", "))
    }
}

/// The same deployment, in the one of its equal spellings that the engine's flags have.
fn as_launched(scenario: &Scenario, group: &GroupPlan, checkpoint: &Checkpoint) -> EngineSettings {
    let mut engine = group.settings.engine.clone();
    let shard = &group.shard;
    let is_sglang = engine.preset == Preset::Sglang;
    // The data-parallel ranks of a dense model share nothing. SGLang's would share the MLPs, and vLLM 0.26 fails to
    // spread its own over nodes.
    let spans_nodes = engine.gpus_per_replica() > group.settings.hardware.gpus_per_node();
    if shard.model.moe.is_none() && (is_sglang || spans_nodes) {
        engine.replicas *= std::mem::replace(&mut engine.data_parallel_size, 1);
    }
    let is_over_all_gpus = shard.expert_sets == shard.ranks * shard.data_ranks;
    if is_over_all_gpus || shard.expert_sets == 1 {
        engine.enable_expert_parallel = shard.expert_sets > 1;
        engine.expert_parallel_size = None;
    }
    if !engine.has_host_tier() {
        engine.kv_offloading_size = None;
    }
    if is_sglang {
        engine.mem_fraction_static = engine
            .mem_fraction_static
            .or(engine.gpu_memory_utilization.take());
    }
    // Prefill and decode compare the names that they were given, and another checkpoint may state another format.
    let names_differ =
        (scenario.groups.iter()).any(|other| other.engine.kv_cache_dtype != engine.kv_cache_dtype);
    if checkpoint.may_change_cache_format || names_differ {
        engine.kv_cache_dtype = Some(shard.precision.kv);
    }
    engine
}

fn flags_of(launched: &Launched) -> Vec<String> {
    let mut words = Vec::new();
    for flag in Engine::of(launched.engine.preset).flags() {
        let name = format!("--{}", flag.name);
        match (flag.write)(launched) {
            Written::Omitted => {}
            Written::Bare => words.push(name),
            Written::With(value) => words.extend([name, value]),
        }
    }
    words
}

fn asks_for_float16(scenario: &Scenario, group: &GroupPlan) -> bool {
    let sections = [group.settings.section(), "engine"];
    let given = sections
        .iter()
        .find_map(|section| scenario.document.get(section, "dtype")?.as_str());
    given.is_some_and(|name| FLOAT16_NAMES.contains(&name.to_lowercase().as_str()))
}

/// A cache of sixteen bits must have the activations' format, which `auto` gives.
fn spell_as_float16(flags: &mut [String]) {
    for index in 1..flags.len() {
        match (flags[index - 1].as_str(), flags[index].as_str()) {
            ("--dtype", _) => flags[index] = "float16".into(),
            ("--kv-cache-dtype", "bfloat16") => flags[index] = "auto".into(),
            _ => {}
        }
    }
}

fn environment_of(launched: &Launched) -> Vec<String> {
    let model = &launched.group.shard.model;
    let kind = Engine::of(launched.engine.preset);
    let mut variables = Vec::new();
    if launched.engine.max_model_len > model.max_positions {
        variables.push(match kind {
            Engine::Vllm => "VLLM_ALLOW_LONG_MAX_MODEL_LEN=1".into(),
            Engine::Sglang => "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN=1".into(),
        });
    }
    // NIXL moves a convolution's state only in this layout.
    if kind == Engine::Vllm && model.gdn.is_some() && launched.group.settings.role != Role::Combined
    {
        variables.push("VLLM_SSM_CONV_STATE_LAYOUT=DS".into());
    }
    variables
}
