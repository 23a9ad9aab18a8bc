//! The commands that start a scenario on the engine that it imitates.

mod assumed;
mod checkpoint;
mod placement;
mod router;
mod server;

pub(crate) use assumed::ASSUMED;
pub(crate) use router::router_of_policy;

use self::placement::place;
use self::server::Server;
use super::deployment::Deployment;
use super::resolved::Scenario;
use crate::terminal::shell_word;

impl Scenario {
    /// The [commands](Deployment::launch_commands) of its deployment. There are none if it does not fit.
    pub fn launch_commands(&self) -> Vec<String> {
        let deployment = self.deploy_without_advice();
        deployment.map_or(Vec::new(), |deployment| deployment.launch_commands())
    }
}

impl Deployment {
    /// A `vllm serve` or SGLang command for each node of each server, and then one for their router if there are several.
    /// Comments say where each runs, and what was simulated that no flag sets. There are none if the engine
    /// [would refuse](Deployment::refused_because) it.
    pub fn launch_commands(&self) -> Vec<String> {
        if !self.refusals().is_empty() {
            return Vec::new();
        }
        let checkpoint = self.scenario.checkpoint();
        let servers = Vec::from_iter(
            self.groups
                .iter()
                .map(|group| Server::new(&self.scenario, group, &checkpoint)),
        );
        let workers = place(&servers);
        let mut commands = Vec::new();
        for worker in &workers {
            commands.extend(servers[worker.server].commands(worker));
        }
        commands.extend(router::command(&servers, &workers));
        commands
    }
}

/// A line for a shell.
#[derive(Clone, Default)]
struct Command {
    environment: Vec<String>,
    /// Quoted where they need it.
    words: Vec<String>,
    remarks: Vec<String>,
}

impl Command {
    /// Adds words that stay as they are, such as a host's variable.
    fn push(&mut self, words: &str) {
        self.words.push(words.into());
    }

    fn push_quoted(&mut self, word: &str) {
        // A shell leaves these alone, and shlex would quote them.
        let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-_./=".contains(letter);
        if word.chars().all(is_plain) {
            self.push(word);
        } else {
            self.words.push(shell_word(word));
        }
    }

    fn into_line(self) -> String {
        let line = [self.environment, self.words].concat().join(" ");
        if self.remarks.is_empty() {
            return line;
        }
        format!("{line}  # {}", self.remarks.join("; "))
    }
}
