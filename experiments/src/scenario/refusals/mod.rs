//! What the simulator can play, and the engine that it imitates would not start with.
//!
//! The rules are from the sources of vLLM 0.26 and 0.35 and of SGLang 1.0. Each names the function that has it.

mod sglang;
mod transfer;
mod vllm;
mod weights;

use twinfer_model::Preset;
use twinfer_scheduler::Role;

use super::cures::Lever;
use super::deployment::Deployment;
use super::group::GroupPlan;
use crate::error::{Error, ErrorKind};

pub(super) use transfer::doubt_of_transfer;

/// One reason for which an engine would not serve.
#[derive(Clone, Debug)]
pub(crate) struct Refusal {
    /// The same for all that one rule refuses.
    pub(crate) rule: &'static str,
    pub(super) message: String,
    /// The group that a cure would change.
    pub(super) role: Role,
    pub(super) levers: Vec<Lever>,
}

impl Refusal {
    pub(crate) fn to_error(&self) -> Error {
        let error = Error::from(ErrorKind::Refused {
            rule: self.rule,
            message: self.message.clone(),
        });
        error.in_role(self.role)
    }
}

/// The refusals of one worker group.
struct Checks<'a> {
    group: &'a GroupPlan,
    refusals: Vec<Refusal>,
}

impl Checks<'_> {
    /// `what` ends the sentence "vLLM 0.35 refuses".
    fn refuse(&mut self, what: &'static str, levers: &[Lever]) {
        self.refuse_with(what, what, levers);
    }

    /// The same for a `rule` whose message has this group's figures.
    fn refuse_with(&mut self, rule: &'static str, what: &str, levers: &[Lever]) {
        let engine = match self.group.settings.engine.preset {
            Preset::Vllm026 => "vLLM 0.26",
            Preset::Sglang => "SGLang 1.0",
            _ => "vLLM 0.35",
        };
        self.add(rule, format!("{engine} refuses {what}"), levers);
    }

    fn add(&mut self, rule: &'static str, message: String, levers: &[Lever]) {
        self.refusals.push(Refusal {
            rule,
            message,
            role: self.group.settings.role,
            levers: levers.into(),
        });
    }
}

impl Deployment {
    pub(crate) fn refusals(&self) -> Vec<Refusal> {
        let mut refusals = Vec::new();
        for group in &self.groups {
            let mut checks = Checks {
                group,
                refusals: Vec::new(),
            };
            checks.memory();
            checks.weights(self.scenario.is_quantized_on_loading());
            match group.settings.engine.preset {
                Preset::Sglang => checks.sglang(),
                _ => checks.vllm(&self.scenario.defaults(&group.settings)),
            }
            if let [prefill, _] = &self.groups[..]
                && group.settings.role == Role::Decode
            {
                checks.transfer_from(prefill);
            }
            refusals.extend(checks.refusals);
        }
        refusals
    }
}
