//! Making a hardware [`Profile`]. There are four ways:
//!
//! | From | Fits | By |
//! |---|---|---|
//! | Published tables of kernel times | The kernel models | [`from_tables`] |
//! | A plain table of your own timings of one operation | Its kernel model | [`from_timings`] |
//! | A backend's own kernels, timed here | The kernel models and the host's overheads | `from_backend`, with the feature `engine` |
//! | Measured runs of vLLM or SGLang | Those engines' overheads | [`Measurements::fit_overheads`](crate::validate::Measurements::fit_overheads) |

mod timings;

use std::path::Path;

use twinfer_model::Shard;
use twinfer_sim::{KernelModel, OperationTiming, Profile};

pub use self::timings::TimedOperation;
use crate::error::{Error, Locate, Result};
use crate::input::{KernelTables, MAX_SETTINGS_MIB, read_text};
use crate::scenario::Scenario;

/// A kernel model's formula has six coefficients, so it takes more rows than that to fit.
const MIN_ROWS_FOR_A_FORMULA: usize = 7;
/// To move a model to some timings takes two, and one more to hold out.
const MIN_ROWS_TO_ADJUST: usize = 3;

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

impl Refit {
    fn new(base: &Profile) -> Self {
        let mut profile = base.clone();
        // What was timed on another GPU stays marked so, one kernel model at a time.
        for model in &mut profile.laws {
            model.borrowed |= base.borrowed_laws;
        }
        profile.borrowed_laws = false;
        let kept = profile.laws.len();
        Self { profile, kept }
    }

    fn add(&mut self, fitted: Vec<KernelModel>) {
        let is_replaced = |old: &KernelModel| fitted.iter().any(|new| takes_place_of(new, old));
        let models = &mut self.profile.laws;
        self.kept -= models[..self.kept]
            .iter()
            .filter(|old| is_replaced(old))
            .count();
        models.retain(|old| !is_replaced(old));
        models.extend(fitted);
    }

    /// The times were read from `path`. `source` says so in the profile.
    fn finish(mut self, path: &Path, mut source: String) -> Result<Self> {
        if let Err(cause) = self.profile.validate() {
            return Err(Error::malformed(format!(
                "the times in {} give no usable profile; look for a row whose time is far from the others': {cause}",
                path.display()
            )));
        }
        if self.kept > 0
            && let Some(earlier) = self.profile.sources.get("laws")
        {
            source += &format!(" The others: {earlier}");
        }
        self.profile.sources.insert("laws".into(), source);
        Ok(self)
    }
}

pub(crate) fn refit_to_tables(folder: &Path, base: &Profile) -> Result<Refit> {
    let tables = KernelTables::read(folder)?;
    let mut refit = Refit::new(base);
    let mut too_small = Vec::new();
    // Kernels that were timed alone come first, since their models take them out of the timings of whole blocks.
    for is_alone in [true, false] {
        for (engine, timings) in &tables.by_engine {
            let of_this_round = timings
                .iter()
                .filter(|timing| timing.others.is_empty() == is_alone);
            let timings: Vec<_> = of_this_round.cloned().collect();
            let (fitted, left_out) = fit_or_adjust(engine, &refit.profile, &timings);
            too_small.extend(left_out);
            refit.add(fitted);
        }
    }
    if let Some(first) = too_small.first()
        && refit.kept == refit.profile.laws.len()
    {
        let message = format!("{first}; time more shapes");
        return Err(Error::malformed(message).at(folder.display()));
    }
    for reason in too_small {
        tracing::warn!("{reason}, so that kernel stays as it was");
    }
    let files = tables.files.join(", ");
    refit.finish(
        folder,
        format!("Fitted by `twinfer calibrate --tables` to {files}."),
    )
}

/// A model for each kernel that has enough `timings`, and why each other one has none.
fn fit_or_adjust(
    engine: &str,
    profile: &Profile,
    timings: &[OperationTiming],
) -> (Vec<KernelModel>, Vec<String>) {
    let mut fitted = KernelModel::fit_operations(engine, profile, timings);
    let small = Vec::from_iter(fitted.extract_if(.., |model| model.rows < MIN_ROWS_FOR_A_FORMULA));
    let can_adjust = timings.iter().all(|timing| timing.others.is_empty());
    let min_rows = if can_adjust {
        MIN_ROWS_TO_ADJUST
    } else {
        MIN_ROWS_FOR_A_FORMULA
    };
    let (adjustable, too_small): (Vec<_>, Vec<_>) =
        small.iter().partition(|model| model.rows >= min_rows);
    if !adjustable.is_empty() {
        let is_adjustable =
            |model: &KernelModel| adjustable.iter().any(|other| takes_place_of(model, other));
        fitted.extend(
            KernelModel::adjust_to(engine, profile, timings)
                .into_iter()
                .filter(is_adjustable),
        );
    }
    let reasons = too_small.iter().map(|model| too_few_rows(model, min_rows));
    (fitted, reasons.collect())
}

fn too_few_rows(model: &KernelModel, needed: usize) -> String {
    let KernelModel { kernel, rows, .. } = model;
    let noun = if *rows == 1 { "row" } else { "rows" };
    format!(
        "the table is too small to fit: it has {rows} {noun} of one kernel ({kernel}), and that takes at least {needed}"
    )
}

/// The scenario's profile, with the kernel model of `operation` moved to the timings in a CSV file. They are of one
/// GPU's share of the scenario's model, in its number formats.
pub fn from_timings(
    file: impl AsRef<Path>,
    operation: TimedOperation,
    scenario: &Scenario,
) -> Result<Profile> {
    Ok(refit_to_timings(file.as_ref(), operation, scenario)?.profile)
}

pub(crate) fn refit_to_timings(
    file: &Path,
    operation: TimedOperation,
    scenario: &Scenario,
) -> Result<Refit> {
    let shard = Shard::new(scenario.model(), scenario.engine())?;
    let text = read_text(file, MAX_SETTINGS_MIB)?;
    let timings = timings::read(&text, operation, &shard).at(file.display())?;
    let fitted = KernelModel::adjust_to(
        scenario.engine().preset.engine(),
        scenario.profile(),
        &timings,
    );
    let too_small = match fitted.iter().min_by_key(|model| model.rows) {
        Some(smallest) if smallest.rows >= MIN_ROWS_TO_ADJUST => None,
        Some(smallest) => Some(too_few_rows(smallest, MIN_ROWS_TO_ADJUST)),
        None => Some(format!(
            "the table is too small to fit: it has no rows, and that takes at least {MIN_ROWS_TO_ADJUST}"
        )),
    };
    if let Some(reason) = too_small {
        return Err(Error::malformed(format!("{reason}; time more shapes")).at(file.display()));
    }
    timings::warn_if_far_off(&timings, &shard, scenario);
    let mut refit = Refit::new(scenario.profile());
    refit.add(fitted);
    let name = file.file_name().unwrap_or_default().display();
    refit.finish(
        file,
        format!("Moved by `twinfer calibrate --timings` to {name}."),
    )
}

/// A kernel that was timed on this GPU does better than a borrowed one, under whichever engine.
fn takes_place_of(new: &KernelModel, old: &KernelModel) -> bool {
    (new.kernel, new.size) == (old.kernel, old.size) && (new.engine == old.engine || old.borrowed)
}

/// The profile of the scenario's backend, from timing one rank's share of its model for about half a minute.
#[cfg(feature = "engine")]
pub fn from_backend(scenario: &Scenario) -> Result<Profile> {
    scenario.warn_of_unused_keys();
    crate::twins::warn_if_unoptimised();
    crate::twins::time_backend(scenario)
}
