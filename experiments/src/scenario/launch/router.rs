//! The command of the router in front of several servers: `vllm-router` 0.1 or `sglang-router` 0.3, which take like flags.

use twinfer_model::EngineSettings;
use twinfer_scheduler::Role;

use super::Command;
use super::placement::Worker;
use super::server::{BOOTSTRAP_PORTS, Server};
use crate::scenario::flags::Engine;

const ROUND_ROBIN: &str = "round_robin";
/// The nearest to every other router, and to the default among them, as which it is imported.
const POWER_OF_TWO: &str = "power_of_two";

/// twinfer's routers, and the policies that do the same.
const POLICIES: [(&str, &str); 2] = [
    ("round-robin", ROUND_ROBIN),
    ("prefix-aware", "cache_aware"),
];

/// The router that does what a policy does.
pub(crate) fn router_of_policy(policy: &str) -> Option<&'static str> {
    let (router, _) = POLICIES.iter().find(|(_, own)| *own == policy)?;
    Some(router)
}

/// `None` if there is only one worker.
pub(super) fn command(servers: &[Server], workers: &[Worker]) -> Option<String> {
    let [first, _, ..] = workers else {
        return None;
    };
    let kind = servers[0].kind();
    let mut command = Command::default();
    command.push(match kind {
        Engine::Vllm => "vllm-router",
        Engine::Sglang => "python -m sglang_router.launch_router",
    });
    command.push(&match (servers, kind) {
        ([prefill, decode], Engine::Vllm) => format!(
            "--vllm-pd-disaggregation {}",
            role_policies(prefill, decode)
        ),
        ([prefill, decode], Engine::Sglang) => {
            format!("--pd-disaggregation {}", role_policies(prefill, decode))
        }
        _ => format!("--policy {} --worker-urls", policy_of(&servers[0])),
    });
    for worker in workers {
        let server = &servers[worker.server];
        let url = format!("http://{}:{}", worker.hosts[0], server.port(worker));
        command.push(&match (server.group.settings.role, kind) {
            (Role::Prefill, Engine::Sglang) => {
                format!("--prefill {url} {}", BOOTSTRAP_PORTS.of(worker))
            }
            (Role::Prefill, Engine::Vllm) => format!("--prefill {url}"),
            (Role::Decode, _) => format!("--decode {url}"),
            _ => url,
        });
    }
    command.push(&format!("--port {}", servers[0].usual_port()));
    command.remarks.push(match first.is_in_cluster {
        true => "the router, which clients send to, on any host".into(),
        false => "the router, which clients send to".into(),
    });
    Some(command.into_line())
}

/// Whether the router's command says which router picks among servers with these settings.
pub(super) fn is_stated(engine: &EngineSettings) -> bool {
    engine.replicas > 1 && POLICIES.iter().any(|(router, _)| *router == engine.router)
}

fn role_policies(prefill: &Server, decode: &Server) -> String {
    format!(
        "--prefill-policy {} --decode-policy {}",
        policy_of(prefill),
        policy_of(decode)
    )
}

fn policy_of(server: &Server) -> &'static str {
    // Two choices need two workers.
    if server.engine.replicas == 1 {
        return ROUND_ROBIN;
    }
    let own = POLICIES
        .iter()
        .find(|(router, _)| *router == server.engine.router);
    own.map_or(POWER_OF_TWO, |(_, policy)| policy)
}
