//! What a table of flags says of each.

use serde_json::json;
use twinfer_model::{EngineSettings, Preset};

use super::{sglang, vllm};
use crate::scenario::group::GroupPlan;

/// An engine whose command line is known.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Engine {
    Vllm,
    Sglang,
}

impl Engine {
    pub(crate) fn of(preset: Preset) -> Self {
        match preset {
            Preset::Sglang => Self::Sglang,
            _ => Self::Vllm,
        }
    }

    /// In the order in which a launch command has them.
    pub(crate) fn flags(self) -> &'static [Flag] {
        match self {
            Self::Vllm => vllm::FLAGS,
            Self::Sglang => sglang::FLAGS,
        }
    }

    /// By its name with underscores.
    pub(crate) fn flag(self, name: &str) -> Option<&'static Flag> {
        let is_named = |flag: &&Flag| flag.name.split('-').eq(name.split('_'));
        self.flags().iter().find(is_named)
    }
}

/// What a flag's value is.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ValueKind {
    Count,
    Number,
    Word,
}

/// What a flag sets when it is read. Keys are dotted.
#[derive(Clone, Copy)]
pub(crate) enum Meaning {
    /// The key takes the flag's value.
    Value(&'static str, ValueKind),
    /// The flag has no value, and the key takes this one.
    Switch(&'static str, bool),
    /// The value is a JSON object. Each field, by its dotted path, sets a key of `[engine]`.
    Fields(&'static [(&'static str, &'static str)]),
    /// The value is a list of sizes, and the largest is captured last.
    GraphSizes,
    /// vLLM's `-O`.
    OptimizationLevel,
    /// vLLM's connectors, of which one may be a host tier.
    Connectors,
    /// One of SGLang's values that have a meaning only together.
    Joint,
    /// The same for a switch.
    JointSwitch,
    /// It is only written.
    NotRead,
}

impl Meaning {
    pub(super) fn is_switch(self) -> bool {
        matches!(self, Self::Switch(..) | Self::JointSwitch)
    }
}

/// How a flag appears in a launch command.
pub(in crate::scenario) enum Written {
    Omitted,
    Bare,
    With(String),
}

/// What a server's flags are written from.
pub(in crate::scenario) struct Launched<'a> {
    /// The settings of one server.
    pub(in crate::scenario) engine: &'a EngineSettings,
    /// What it would choose by itself.
    pub(in crate::scenario) defaults: &'a EngineSettings,
    pub(in crate::scenario) group: &'a GroupPlan,
}

impl Launched<'_> {
    /// A flag that is left out while a setting is at its default.
    pub(super) fn if_changed<T: PartialEq + ToString>(
        &self,
        setting: fn(&EngineSettings) -> T,
    ) -> Written {
        let value = setting(self.engine);
        with_if(value != setting(self.defaults), value)
    }

    pub(super) fn if_drafting(&self, value: impl ToString) -> Written {
        with_if(self.engine.num_speculative_tokens > 0, value)
    }

    pub(super) fn host_tier_gib(&self) -> Option<f64> {
        self.engine.kv_offloading_size.filter(|&gib| gib > 0.0)
    }
}

pub(crate) struct Flag {
    /// Without its dashes.
    pub(crate) name: &'static str,
    pub(crate) meaning: Meaning,
    pub(in crate::scenario) write: fn(&Launched) -> Written,
}

pub(super) const fn flag(
    name: &'static str,
    meaning: Meaning,
    write: fn(&Launched) -> Written,
) -> Flag {
    Flag {
        name,
        meaning,
        write,
    }
}

pub(super) fn always(value: impl ToString) -> Written {
    Written::With(value.to_string())
}

pub(super) fn never(_: &Launched) -> Written {
    Written::Omitted
}

pub(super) fn if_set(value: Option<impl ToString>) -> Written {
    value.map_or(Written::Omitted, always)
}

pub(super) fn with_if(is_needed: bool, value: impl ToString) -> Written {
    if is_needed {
        always(value)
    } else {
        Written::Omitted
    }
}

pub(super) fn bare_if(is_needed: bool) -> Written {
    if is_needed {
        Written::Bare
    } else {
        Written::Omitted
    }
}

pub(super) fn above_one(count: u32) -> Written {
    with_if(count > 1, count)
}

/// Both engines take the same object.
pub(super) fn limit_of_images(it: &Launched) -> Written {
    let images = it.engine.limit_images_per_prompt;
    with_if(
        images != it.defaults.limit_images_per_prompt,
        json!({"image": images}),
    )
}
