//! A sweep in shards, which any launcher can run on hosts that share its folder. A shard leaves its simulations in the
//! store, and a receipt once it is complete.

use std::path::Path;
use std::process::Command;
use std::str::FromStr;

use serde_json::json;

use super::builder::Sweep;
use super::evaluator::Evaluator;
use super::result::{Aim, SweepResult};
use crate::error::{Error, Result};
use crate::input::{absolute, list_folder};
use crate::metrics::FORMAT;
use crate::out_dir::OutDir;
use crate::program::Program;
use crate::progress;

/// How often a shard is submitted to Slurm before it is given up.
const MAX_ATTEMPTS: usize = 3;

/// One of several shards of a sweep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SweepShard {
    /// Below `count`.
    index: usize,
    count: usize,
}

impl SweepShard {
    /// The most shards of one sweep.
    pub const MAX_COUNT: usize = 10_000;

    /// Shard `number` of `count`. Shard `count` is shard 0, so a launcher may count from 0 or from 1.
    pub fn new(number: usize, count: usize) -> Result<Self> {
        if number > count || !(1..=Self::MAX_COUNT).contains(&count) {
            return Err(Self::usage());
        }
        let index = number % count;
        Ok(Self { index, count })
    }

    fn usage() -> Error {
        let max = Self::MAX_COUNT;
        let message = format!("write it as K/N, with K at most N and N at most {max}");
        Error::setting("shard", message)
    }

    /// Points are dealt out in turn, the first to shard 1.
    fn has_point(self, point: usize) -> bool {
        (point + 1) % self.count == self.index
    }

    fn receipt_name(self) -> String {
        format!("{}.{}", self.index, self.count)
    }
}

/// Reads `K/N`.
impl FromStr for SweepShard {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (number, count) = text.split_once('/').ok_or_else(Self::usage)?;
        let parse = |part: &str| part.trim().parse().map_err(|_| Self::usage());
        Self::new(parse(number)?, parse(count)?)
    }
}

/// What one shard found.
#[derive(Debug)]
#[non_exhaustive]
pub struct ShardResult {
    /// Its own points alone.
    pub sweep: SweepResult,
    /// Whether it had run before.
    pub repeated: bool,
}

impl Sweep {
    /// Runs one shard into the folder of [`Sweep::resume_in`].
    pub fn run_shard(&self, shard: SweepShard) -> Result<ShardResult> {
        let evaluator = self.evaluator()?;
        let receipts = Receipts::open(&evaluator)?;
        let repeated = receipts.has(shard);
        let sweep = evaluator.run(|point| shard.has_point(point))?;
        receipts.add(shard)?;
        Ok(ShardResult { sweep, repeated })
    }

    /// The whole sweep, from the shards that have run into its folder. It fails if one is missing. Shards save only
    /// summaries, so unless [`Sweep::keep`] asks for no more, everything is simulated again.
    pub fn merge(&self) -> Result<SweepResult> {
        let mut evaluator = self.evaluator()?;
        Receipts::open(&evaluator)?.check_complete()?;
        evaluator.is_merging = true;
        evaluator.run(|_| true)
    }

    /// Runs the sweep as a Slurm job array of `count` shards, waits, and merges. A task starts this program with
    /// `arguments`, which must repeat this sweep, and `--shard K/N`. `sbatch_options` go to `sbatch`.
    pub fn run_on_slurm(
        &self,
        count: usize,
        arguments: &[String],
        sbatch_options: &[String],
    ) -> Result<SweepResult> {
        SweepShard::new(0, count)?;
        let mut evaluator = self.evaluator()?;
        let receipts = Receipts::open(&evaluator)?;
        let out = receipts.out.path();
        for attempt in 0.. {
            let missing = receipts.missing(count).join(",");
            if missing.is_empty() {
                break;
            }
            if attempt == MAX_ATTEMPTS {
                return Err(Error::external(format!(
                    "shard {missing} of {count} failed {MAX_ATTEMPTS} times; see the slurm logs in {}",
                    out.display()
                )));
            }
            progress::notice(format_args!(
                "Submitting shard {missing} of {count}, and waiting."
            ));
            submit_and_wait(
                &missing,
                &task_script(arguments, count)?,
                out,
                sbatch_options,
            )?;
        }
        evaluator.is_merging = true;
        evaluator.run(|_| true)
    }
}

/// The receipts of one very sweep: the same settings, by the same program.
struct Receipts {
    /// The sweep's folder.
    out: OutDir,
    folder: OutDir,
}

impl Receipts {
    fn open(evaluator: &Evaluator) -> Result<Self> {
        let Some(store) = &evaluator.store else {
            let message = "shards need a folder; give one with Sweep::resume_in";
            return Err(Error::setting("out", message));
        };
        if matches!(evaluator.grid.aim(), Aim::FewestGpus | Aim::Speedups) {
            let message = "the search for the fewest GPUs and the ranking of kernels have no shards; run them whole";
            return Err(Error::setting("shard", message));
        }
        let scenario = evaluator.base.document.sections().to_string();
        let grid = toml::to_string(&evaluator.grid).map_err(Error::malformed)?;
        let folder = store
            .out
            .path()
            .join("shards")
            .join(store.name((scenario, grid)));
        Ok(Self {
            out: store.out.clone(),
            folder: OutDir::create(folder)?,
        })
    }

    fn has(&self, shard: SweepShard) -> bool {
        self.folder.path().join(shard.receipt_name()).exists()
    }

    fn add(&self, shard: SweepShard) -> Result<()> {
        let receipt = json!({"format": FORMAT});
        self.folder.write_json(&shard.receipt_name(), &receipt)?;
        Ok(())
    }

    /// The shards of `count`, numbered from 1, that have no receipt.
    fn missing(&self, count: usize) -> Vec<String> {
        let is_missing = |&number: &usize| {
            let index = number % count;
            !self.has(SweepShard { index, count })
        };
        (1..=count)
            .filter(is_missing)
            .map(|number| number.to_string())
            .collect()
    }

    /// Fails unless every shard of some count has run.
    fn check_complete(&self) -> Result<()> {
        let count_of = |path: &Path| path.extension()?.to_str()?.parse::<usize>().ok();
        let files = list_folder(self.folder.path())?;
        let mut counts: Vec<usize> = files.iter().filter_map(|path| count_of(path)).collect();
        counts.sort_unstable();
        counts.dedup();
        counts.retain(|&count| count <= SweepShard::MAX_COUNT);

        let Some(count) = counts
            .into_iter()
            .min_by_key(|&count| self.missing(count).len())
        else {
            return Err(Error::no_result(format!(
                "no shard of this sweep has run into {}; give the merge the same scenario, options and program",
                self.out.path().display()
            )));
        };
        let missing = self.missing(count).join(", ");
        if missing.is_empty() {
            return Ok(());
        }
        Err(Error::no_result(format!(
            "shard {missing} of {count} is missing; run it with --shard, or leave out --merge to run what is missing here"
        )))
    }
}

/// The shell line with which a task of the array runs its shard.
fn task_script(arguments: &[String], count: usize) -> Result<String> {
    let program = Program::current().map_err(Error::external)?;
    let mut words = vec![program.executable.to_string_lossy()];
    words.extend(
        program
            .first_arguments
            .iter()
            .map(|word| word.to_string_lossy()),
    );
    words.extend(arguments.iter().map(Into::into));
    let line = shlex::try_join(words.iter().map(AsRef::as_ref)).map_err(Error::malformed)?;
    Ok(format!(
        "exec {line} --shard \"$SLURM_ARRAY_TASK_ID\"/{count}"
    ))
}

fn submit_and_wait(shards: &str, script: &str, out: &Path, options: &[String]) -> Result<()> {
    // Slurm expands what follows a percent sign.
    let logs = absolute(out)?.replace('%', "%%") + "/slurm-%A-%a.log";
    let output = Command::new("sbatch")
        .args(["--wait", "--parsable", "--job-name=twinfer-sweep"])
        .args(["--array", shards, "--output", &logs])
        .args(options)
        .args(["--wrap", script])
        .output();
    let output = output.map_err(|cause| {
        Error::external(cause).at("cannot run sbatch; use --slurm on a host that can submit jobs")
    })?;
    // A job that was accepted prints its id, even if its tasks then fail.
    if output.stdout.is_empty() {
        let reason = String::from_utf8_lossy(&output.stderr);
        return Err(Error::external(format!(
            "sbatch refused the job: {}",
            reason.trim()
        )));
    }
    Ok(())
}
