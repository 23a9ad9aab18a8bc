//! The containers in a file of Docker Compose or Kubernetes.

use serde_json::Value;

use super::invocation::{Invocation, Script, as_word};
use super::script;
use crate::error::Result;

/// In the order in which a container's command line has them.
const COMMAND_KEYS: [&str; 3] = ["entrypoint", "command", "args"];
/// Where Kubernetes and Compose count replicas.
const REPLICA_PATHS: [&str; 3] = ["/replicas", "/deploy/replicas", "/scale"];

/// Adds those anywhere within `value`, of which there are so many `copies` unless it says otherwise.
pub(super) fn add_containers(value: &Value, copies: i64, script: &mut Script) -> Result<()> {
    let own = REPLICA_PATHS
        .iter()
        .find_map(|path| value.pointer(path)?.as_i64());
    let copies = own.unwrap_or(copies).max(1);
    let children = match value {
        _ if value["image"].is_string() => return add_container(value, copies, script),
        Value::Object(object) => Vec::from_iter(object.values()),
        Value::Array(items) => Vec::from_iter(items),
        _ => Vec::new(),
    };
    children
        .into_iter()
        .try_for_each(|child| add_containers(child, copies, script))
}

/// As the `docker run` that would start it.
fn add_container(container: &Value, copies: i64, script: &mut Script) -> Result<()> {
    let mut parts = Vec::new();
    let mut names = Vec::new();
    for variable in container["env"].as_array().into_iter().flatten() {
        if let (Value::String(name), Some(value)) = (&variable["name"], variable.get("value")) {
            parts.push(format!(
                "export {}={};",
                quoted(name),
                quoted(&as_word(value))
            ));
            names.push(name.as_str());
        }
    }
    parts.push(format!(
        "docker run {}",
        quoted(&as_word(&container["image"]))
    ));
    for command in COMMAND_KEYS.iter().filter_map(|key| container.get(*key)) {
        match command {
            Value::Array(words) => parts.extend(
                words
                    .iter()
                    .map(|word| with_variables(&as_word(word), &names)),
            ),
            Value::String(line) => parts.push(line.replace("\\\n", " ").replace('\n', " ")),
            _ => {}
        }
    }
    let read = script::read(&parts.join(" "))?;
    script.warnings.extend(read.warnings);
    for server in read.servers {
        script.servers.push(Invocation {
            line: None,
            copies,
            ..server
        });
    }
    Ok(())
}

fn quoted(word: &str) -> String {
    shlex::try_quote(word).unwrap_or_default().into_owned()
}

/// As one word of a shell's. Kubernetes puts the value of each of `names` in the place of `$(NAME)`.
fn with_variables(word: &str, names: &[&str]) -> String {
    let mut parts = word.split("$(");
    let mut spelt = quoted(parts.next().unwrap_or_default());
    for part in parts {
        spelt += &match part.split_once(')') {
            Some((name, rest)) if names.contains(&name) => {
                format!("\"${{{name}}}\"{}", quoted(rest))
            }
            _ => quoted(&format!("$({part}")),
        };
    }
    spelt
}
