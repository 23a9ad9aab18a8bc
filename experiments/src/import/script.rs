//! Finds the servers and the router among a script's commands, behind whatever starts them.

use std::path::Path;

use twinfer_model::EngineVersion;

use super::invocation::{Invocation, Script};
use super::shell::{self, Command};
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
const ROUTERS: [&str; 3] = [
    "vllm-router",
    "vllm_router.launch_router",
    "sglang_router.launch_router",
];
/// The image whose entry point is `vllm serve`.
const VLLM_IMAGE: &str = "/vllm-openai";

pub(super) fn read(text: &str) -> Result<Script> {
    let commands = shell::commands(text, is_script)?;
    let mut script = Script::default();
    let mut follows_server = false;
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
        script.servers.extend(server);
        if let Some(arguments) = router_arguments(&command.words) {
            script.router = Some(arguments.into());
        }
    }
    Ok(script)
}

fn is_script(word: &str) -> bool {
    let words = Vec::from_iter(word.split_whitespace().map(String::from));
    words.len() > 1 && by_program(&words).is_some()
}

fn server_of(command: &Command) -> Option<Invocation> {
    let words = &command.words;
    let (engine, start) = by_program(words).or_else(|| by_image(words))?;
    let (before, arguments) = words.split_at(start);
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
