//! Finds the servers and the router among a script's commands, behind whatever starts them.

use std::collections::HashMap;
use std::path::Path;

use twinfer_model::EngineVersion;

use super::invocation::{Invocation, Script};
use super::proxy::Proxy;
use super::shell::{self, Command, Reach};
use super::significance::changes_speed;
use crate::error::Result;
use crate::scenario::flags::Engine;

/// The programs that take `serve`.
const PROGRAMS: [(&str, Engine); 3] = [
    ("vllm", Engine::Vllm),
    ("vllm.entrypoints.cli.main", Engine::Vllm),
    ("sglang", Engine::Sglang),
];
/// The Python modules that are servers.
const MODULES: [(&str, Engine); 6] = [
    ("vllm.entrypoints.openai.api_server", Engine::Vllm),
    ("vllm.entrypoints.api_server", Engine::Vllm),
    ("dynamo.vllm", Engine::Vllm),
    ("sglang.launch_server", Engine::Sglang),
    ("sglang_router.launch_server", Engine::Sglang),
    ("dynamo.sglang", Engine::Sglang),
];
const ROUTERS: [&str; 4] = [
    "sglang_router.launch_server",
    "vllm-router",
    "vllm_router.launch_router",
    "sglang_router.launch_router",
];
/// The image whose entry point is `vllm serve`.
const VLLM_IMAGE: &str = "/vllm-openai";
const OLDEST_PRESET: EngineVersion = EngineVersion::new(0, 26, 0);

pub(super) fn read(text: &str) -> Result<Script> {
    let commands = shell::commands(text, is_script)?;
    let mut script = Script::default();
    let mut follows_server = false;
    let mut uncertain = HashMap::new();
    let mut proxy = Proxy::default();
    for command in &commands {
        if follows_server && command.words[0].starts_with('-') {
            script.warnings.push(format!(
                "line {} begins with a flag, so a shell would not give it to the server; end the line before it with a \
                 backslash, and take any comment out of the command",
                command.line
            ));
        }
        let server = server_of(command);
        follows_server = server.is_some();
        match server {
            Some(server) => add_server(server, command, &mut uncertain, &mut script),
            None => proxy.read(&command.words),
        }
        if let Some(arguments) = router_arguments(&command.words) {
            script.router = Some(arguments.into());
        }
    }
    for server in &mut script.servers {
        server.role = proxy.role_of(server);
    }
    Ok(script)
}

/// `uncertain` has the first line of each list of arguments that may or may not be reached.
fn add_server(
    server: Invocation,
    command: &Command,
    uncertain: &mut HashMap<Vec<String>, usize>,
    script: &mut Script,
) {
    let line = command.line;
    if command.reach == Reach::UnknownTimes {
        script.warnings.push(format!(
            "line {line} is in a loop whose length is not known, and counts once; set engine.replicas"
        ));
    }
    if command.reach == Reach::Perhaps {
        let first = *uncertain.entry(server.arguments.clone()).or_insert(line);
        if first != line {
            script.warnings.push(format!(
                "line {line} is taken to run in place of line {first}; if both run, set engine.replicas"
            ));
            return;
        }
    }
    if let Some(version) = server.version.filter(|&version| version < OLDEST_PRESET) {
        script.warnings.push(format!(
            "the image has vLLM {version}, whose defaults and speed may not be those of {OLDEST_PRESET}; import its log instead"
        ));
    }
    script.servers.push(server);
}

fn is_script(word: &str) -> bool {
    let words = Vec::from_iter(word.split_whitespace().map(String::from));
    words.len() > 1 && by_program(&words).is_some()
}

fn server_of(command: &Command) -> Option<Invocation> {
    let words = &command.words;
    let (engine, start) = by_program(words).or_else(|| by_image(words))?;
    let (before, arguments) = words.split_at(start);
    let before = [&command.wrappers, before].concat();
    // `env` and a container's options set variables too.
    let set_by_wrappers = before
        .iter()
        .filter_map(|word| Some(word.split_once('=')?.0.to_owned()));
    let mut variables = Vec::from_iter(command.environment.iter().cloned().chain(set_by_wrappers));
    variables.retain(|name| changes_speed(name));
    Some(Invocation {
        line: Some(command.line),
        version: before.iter().find_map(|word| version_of_image(word)),
        variables,
        comment: command.comment.clone(),
        ..Invocation::new(engine, arguments.into())
    })
}

/// The engine, and where its arguments begin.
fn by_program(words: &[String]) -> Option<(Engine, usize)> {
    let engine_among = |names: &[(&str, Engine)], word: &str| {
        let (_, engine) = names
            .iter()
            .find(|(name, _)| Path::new(word).ends_with(name))?;
        Some(*engine)
    };
    (0..words.len()).find_map(|index| match &words[index..] {
        [program, serve, ..] if serve == "serve" => {
            Some((engine_among(&PROGRAMS, program)?, index + 2))
        }
        [option, module, ..] if option == "-m" => {
            Some((engine_among(&MODULES, module)?, index + 2))
        }
        _ => None,
    })
}

fn by_image(words: &[String]) -> Option<(Engine, usize)> {
    let run = words.iter().position(|word| word == "run")?;
    let is_image = |&index: &usize| {
        words[index].contains(VLLM_IMAGE)
            && !words[index].trim_start_matches("docker://").contains(":/")
    };
    let start = (run..words.len()).find(is_image)? + 1;
    // Its entry point may have been set to `vllm` alone.
    match words.get(start) {
        Some(word) if word == "serve" => Some((Engine::Vllm, start + 1)),
        _ => Some((Engine::Vllm, start)),
    }
}

fn version_of_image(word: &str) -> Option<EngineVersion> {
    let (_, tag) = word.split_once(VLLM_IMAGE)?.1.split_once(':')?;
    tag.parse().ok()
}

fn router_arguments(words: &[String]) -> Option<&[String]> {
    let index = words
        .iter()
        .position(|word| ROUTERS.iter().any(|name| Path::new(word).ends_with(name)))?;
    let is_installed = words[..index].iter().any(|word| word == "install");
    (!is_installed).then(|| &words[index + 1..])
}
