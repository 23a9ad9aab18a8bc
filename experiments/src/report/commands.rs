//! A deployment's launch commands, as people read them.

use super::blocks::Block;
use crate::scenario::Deployment;
use crate::scenario::launch::ASSUMED;

/// With more commands than this, only the JSON has them all.
const MAX_SHOWN: usize = 33;

pub(super) fn describe_commands(deployment: &Deployment) -> Vec<Block> {
    let mut commands = deployment.launch_commands();
    let introduction = match commands.len() {
        0 => "The engine would refuse these settings, so there is no command to start it with.",
        1 => "Start it with:",
        _ if commands[0].contains("$HOST") => {
            "Set each HOST variable to that host's address, and start each of these where it says:"
        }
        _ => "Start each of these:",
    };
    let mut blocks = vec![introduction.to_owned().into()];
    let assumes_more = commands.iter().any(|command| command.contains(ASSUMED));
    let num_hidden = commands.len().saturating_sub(MAX_SHOWN);
    commands.truncate(MAX_SHOWN);
    blocks.extend(commands.into_iter().map(Block::Command));
    if num_hidden > 0 {
        blocks.push(format!("--json has all of them, with {num_hidden} more.").into());
    }
    if assumes_more {
        blocks.push("No flag sets what twinfer also assumed, so a server that lacks it may perform otherwise.".to_owned().into());
    }
    blocks
}
