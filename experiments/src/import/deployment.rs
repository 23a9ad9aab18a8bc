//! From a script's servers to one deployment: replicas, prefill and decode, and their router.

use toml::{Table, Value};
use twinfer_scheduler::Role;

use super::server::ServerSettings;
use crate::error::{Error, Result};
use crate::scenario::flags::{CommandLine, Engine, last_flag};
use crate::scenario::launch::router_of_policy;

/// That of both routers.
const USUAL_POLICY: &str = "cache_aware";

/// The dotted settings of them all. There is at least one of `servers`.
pub(super) fn settings(
    servers: &[ServerSettings],
    router: Option<Vec<String>>,
    warnings: &mut Vec<String>,
) -> Result<Table> {
    let mut servers = Vec::from_iter(servers);
    // Each node of a server has the same settings, so any one of them will do.
    if servers.iter().all(|server| server.is_further_node) {
        servers.truncate(1);
    } else {
        servers.retain(|server| !server.is_further_node);
    }
    let router = router.map(|arguments| CommandLine::new(arguments, Engine::Vllm));
    // Beside prefill workers, those that state no role decode.
    let (prefill, decode): (Vec<_>, Vec<_>) = servers
        .iter()
        .copied()
        .partition(|server| server.role == Role::Prefill);
    if prefill.is_empty() || decode.is_empty() {
        if servers[0].role != Role::Combined {
            warnings.push("it has only one half of a split deployment, which is imported as if it served whole requests".into());
        }
        return replicas(&servers, router.as_ref(), "policy");
    }
    let prefill = replicas(&prefill, router.as_ref(), "prefill_policy")?;
    let decode = replicas(&decode, router.as_ref(), "decode_policy")?;
    split(prefill, decode)
}

/// The settings of servers that are all alike. The router's `policy_flag` says how it picks among them.
fn replicas(
    servers: &[&ServerSettings],
    router: Option<&CommandLine>,
    policy_flag: &str,
) -> Result<Table> {
    let first = servers[0];
    if let Some(other) = servers
        .iter()
        .find(|other| other.settings != first.settings || other.role != first.role)
    {
        let lines = first
            .line
            .zip(other.line)
            .map(|(one, other)| match one == other {
                true => format!(", in the turns of line {one}"),
                false => format!(", in lines {one} and {other}"),
            });
        return Err(Error::malformed(format!(
            "it starts servers that differ{}, and a scenario has one kind; import one of them alone",
            lines.unwrap_or_default()
        )));
    }
    let mut settings = first.settings.clone();
    let copies = servers.iter().map(|server| server.copies);
    let each = settings.get("engine.replicas").and_then(Value::as_integer);
    let total = copies
        .fold(0, i64::saturating_add)
        .saturating_mul(each.unwrap_or(1));
    if total > 1 {
        settings.insert("engine.replicas".into(), total.into());
        let policy = router.map(|router| policy_of(router, policy_flag));
        if let Some(name) = policy.and_then(|policy| router_of_policy(&policy)) {
            settings.insert("engine.router".into(), name.into());
        }
    }
    // The flags' parameters are those of the engine's own policy.
    if first.assumed.contains_key("engine.policy") {
        settings.retain(|key, _| !key.starts_with("policy."));
    }
    settings.extend(first.assumed.clone());
    Ok(settings)
}

fn policy_of(router: &CommandLine, own_flag: &str) -> String {
    [own_flag, "policy", "router_policy"]
        .into_iter()
        .find_map(|name| last_flag(&router.flags, name))
        .map_or(USUAL_POLICY.into(), |flag| flag.word())
}

/// What both have stays where it is, and the rest goes under each role.
fn split(mut prefill: Table, mut decode: Table) -> Result<Table> {
    let mut settings = prefill.clone();
    settings.retain(|key, value| key != "engine.replicas" && decode.get(key) == Some(value));
    // An empty section would be lost among dotted keys.
    for own in [&mut prefill, &mut decode] {
        own.retain(|key, _| !settings.contains_key(key));
        own.entry("engine.replicas").or_insert(1.into());
    }
    for (role, own) in [("prefill", prefill), ("decode", decode)] {
        for (dotted, value) in own {
            let key = match dotted.split_once('.').unwrap_or_default() {
                ("engine", key) | ("hardware", key @ "gpu") => format!("{role}.{key}"),
                ("policy", key) => format!("{role}_policy.{key}"),
                ("router" | "eviction", _) => dotted,
                _ => {
                    let message = format!(
                        "its prefill and decode workers differ in {dotted}, of which a scenario has one; make them agree"
                    );
                    return Err(Error::malformed(message));
                }
            };
            settings.insert(key, value);
        }
    }
    Ok(settings)
}
