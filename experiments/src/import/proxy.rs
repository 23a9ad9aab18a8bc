//! Which servers a proxy sends prefills to, and which decodes. Their own flags may say `kv_both` for either.

use std::collections::HashSet;

use twinfer_scheduler::Role;

use super::invocation::Invocation;
use crate::scenario::flags::{CommandLine, last_flag};

/// The ports that follow flags such as `--prefiller-ports` and `--decode`.
#[derive(Default)]
pub(super) struct Proxy {
    prefill_ports: HashSet<u16>,
    decode_ports: HashSet<u16>,
}

impl Proxy {
    /// `words` are those of a command that is no server.
    pub(super) fn read(&mut self, words: &[String]) {
        let mut flag = "";
        for word in words {
            if word.starts_with("--") {
                flag = word;
            }
            if flag.starts_with("--prefill") {
                self.prefill_ports.extend(port_at_end(word));
            } else if flag.starts_with("--decode") {
                self.decode_ports.extend(port_at_end(word));
            }
        }
    }

    /// `None` unless its port has one role alone.
    pub(super) fn role_of(&self, server: &Invocation) -> Option<Role> {
        if self.prefill_ports.is_empty() {
            return None;
        }
        let line = CommandLine::new(server.arguments.clone(), server.engine);
        let port = last_flag(&line.flags, "port")?.text.parse().ok()?;
        match (
            self.prefill_ports.contains(&port),
            self.decode_ports.contains(&port),
        ) {
            (true, false) => Some(Role::Prefill),
            (false, true) => Some(Role::Decode),
            _ => None,
        }
    }
}

/// That of a number, a URL or `--flag=port`.
fn port_at_end(word: &str) -> Option<u16> {
    word.trim_end_matches('/')
        .rsplit([':', '='])
        .next()?
        .parse()
        .ok()
}
