//! Making a hardware [`Profile`]. There are three ways:
//!
//! | From | Fits | By |
//! |---|---|---|
//! | Published tables of kernel times | The kernel models | [`from_tables`] |
//! | A backend's own kernels, timed here | The kernel models and the host's overheads | `from_backend`, with the feature `engine` |
//! | Measured runs of vLLM or SGLang | Those engines' overheads | [`Measurements::fit_overheads`](crate::validate::Measurements::fit_overheads) |

use std::path::Path;

use twinfer_sim::{KernelModel, Profile};

use crate::error::{Error, Result};
use crate::input::KernelTables;

/// `base` with kernel models that are fitted to one GPU's folder of tables, in the layout of NVIDIA's aiconfigurator.
/// Its other kernel models stay.
pub fn from_tables(folder: impl AsRef<Path>, base: &Profile) -> Result<Profile> {
    Ok(refit_to_tables(folder.as_ref(), base)?.profile)
}

/// A profile of which only some kernel models are new.
pub(crate) struct Refit {
    pub(crate) profile: Profile,
    /// How many of them were kept. Those come first.
    pub(crate) kept: usize,
}

pub(crate) fn refit_to_tables(folder: &Path, base: &Profile) -> Result<Refit> {
    let tables = KernelTables::read(folder)?;
    let mut profile = base.clone();
    // What was timed on another GPU stays marked so, one kernel model at a time.
    for model in &mut profile.laws {
        model.borrowed |= base.borrowed_laws;
    }
    profile.borrowed_laws = false;
    let mut refitted = 0;
    // Kernels that were timed alone come first, since their models take them out of the timings of whole blocks.
    for is_alone in [true, false] {
        for (engine, timings) in &tables.by_engine {
            let of_this_round = timings
                .iter()
                .filter(|timing| timing.others.is_empty() == is_alone);
            let timings: Vec<_> = of_this_round.cloned().collect();
            let fitted = KernelModel::fit_operations(engine, &profile, &timings);
            profile
                .laws
                .retain(|old| !fitted.iter().any(|new| takes_place_of(new, old)));
            refitted += fitted.len();
            profile.laws.extend(fitted);
        }
    }
    if let Err(cause) = profile.validate() {
        return Err(Error::malformed(format!(
            "the times in {} give no usable profile; look for a row whose time is far from the others': {cause}",
            folder.display()
        )));
    }
    let kept = profile.laws.len().saturating_sub(refitted);
    let files = tables.files.join(", ");
    let mut source = format!("Fitted by `twinfer calibrate --tables` to {files}.");
    if kept > 0
        && let Some(earlier) = base.sources.get("laws")
    {
        source += &format!(" The others: {earlier}");
    }
    profile.sources.insert("laws".into(), source);
    Ok(Refit { profile, kept })
}

/// A kernel that was timed on this GPU does better than a borrowed one, under whichever engine.
fn takes_place_of(new: &KernelModel, old: &KernelModel) -> bool {
    (new.kernel, new.size) == (old.kernel, old.size) && (new.engine == old.engine || old.borrowed)
}

/// The profile of the scenario's backend, from timing one rank's share of its model for about half a minute.
#[cfg(feature = "engine")]
pub fn from_backend(scenario: &crate::scenario::Scenario) -> Result<Profile> {
    scenario.warn_of_unused_keys();
    crate::twins::warn_if_unoptimised();
    crate::twins::time_backend(scenario)
}
