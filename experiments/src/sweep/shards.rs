//! A sweep in parts, which any launcher can run on hosts that share its folder. A part leaves its simulations in the
//! store, and a receipt once it is complete.

use std::collections::BTreeSet;
use std::process::Command;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;

use super::Sweep;
use crate::report::{FORMAT, OutDir, Report, tell};

/// How often a part is submitted before it is given up.
const ATTEMPTS: usize = 3;
pub(crate) const MOST_PARTS: usize = 10_000;

/// One of `count` parts. Part `count` is part 0, so a launcher may count from either end.
#[derive(Clone, Copy)]
pub(crate) struct Part {
    index: usize,
    count: usize,
}

impl FromStr for Part {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let numbers = text.split_once('/').and_then(|(index, count)| {
            Some((
                index.trim().parse::<usize>().ok()?,
                count.trim().parse().ok()?,
            ))
        });
        let valid =
            numbers.filter(|&(index, count)| index <= count && (1..=MOST_PARTS).contains(&count));
        valid
            .map(|(index, count)| Self {
                index: index % count,
                count,
            })
            .ok_or(format!(
                "write it as K/N, with K at most N and N at most {MOST_PARTS}"
            ))
    }
}

impl Sweep<'_> {
    /// The folder for the receipts of this very sweep.
    fn receipts(&self, out: &OutDir) -> Result<OutDir> {
        let name = self
            .store
            .name(|| Ok((self.base.0.to_string(), toml::to_string(&self.grid)?)))?
            .unwrap_or_default();
        OutDir::create(&out.0.join(format!("shards/{name:016x}")))
    }

    /// The parts of `count`, numbered from 1, that have no receipt.
    fn missing(&self, out: &OutDir, count: usize) -> Result<Vec<String>> {
        let folder = self.receipts(out)?.0;
        Ok((1..=count)
            .filter(|part| !folder.join(format!("{}.{count}", part % count)).exists())
            .map(|part| part.to_string())
            .collect())
    }

    pub(crate) fn run_part(&self, Part { index, count }: Part, out: &OutDir) -> Result<Report> {
        let (receipts, name) = (self.receipts(out)?, format!("{index}.{count}"));
        let repeated = receipts.0.join(&name).exists();
        let mut report = self.report(&self.run(|point| (point + 1) % count == index)?, None)?;
        receipts.json(&name, &json!({"format": FORMAT}))?;
        report.json["repeated"] = repeated.into();
        report.text = if repeated {
            "This shard had run before, and its results were kept."
        } else {
            "This shard is done."
        }
        .into();
        Ok(report)
    }

    /// Fails unless every part of some division has run.
    pub(crate) fn check_parts(&self, out: &OutDir) -> Result<()> {
        let files = self.receipts(out)?.0.read_dir()?;
        let counts: BTreeSet<usize> = files
            .filter_map(|file| file.ok()?.path().extension()?.to_str()?.parse().ok())
            .collect();
        let missing = counts
            .into_iter()
            .filter(|&count| count <= MOST_PARTS)
            .map(|count| Ok((self.missing(out, count)?, count)));
        match missing
            .collect::<Result<Vec<_>>>()?
            .into_iter()
            .min_by_key(|(missing, _)| missing.len())
        {
            None => bail!(
                "no shard of this sweep has run into {}; give the merge the same scenario, options and program",
                out.0.display()
            ),
            Some((missing, _)) if missing.is_empty() => Ok(()),
            Some((missing, count)) => bail!(
                "shard {} of {count} is missing; run it with --shard, or leave out --merge to run what is missing here",
                missing.join(", ")
            ),
        }
    }

    /// Submits the missing parts as a job array and waits, until none is missing. `arguments` repeat this sweep.
    pub(crate) fn run_on_slurm(
        &self,
        count: usize,
        arguments: &[String],
        sbatch: &[String],
        out: &OutDir,
    ) -> Result<()> {
        let program = std::env::current_exe()?.to_string_lossy().into_owned();
        let line = shlex::try_join([&program].into_iter().chain(arguments).map(String::as_str))?;
        let logs = std::path::absolute(&out.0)?
            .to_string_lossy()
            .replace('%', "%%")
            + "/slurm-%A-%a.log";
        for attempt in 0.. {
            let missing = self.missing(out, count)?.join(",");
            if missing.is_empty() {
                break;
            }
            ensure!(
                attempt < ATTEMPTS,
                "shard {missing} of {count} failed {ATTEMPTS} times; see the slurm logs in {}",
                out.0.display()
            );
            tell(format_args!(
                "Submitting shard {missing} of {count}, and waiting."
            ));
            let mut command = Command::new("sbatch");
            command
                .args([
                    "--wait",
                    "--parsable",
                    "--job-name=twinfer-sweep",
                    "--array",
                    &missing,
                    "--output",
                    &logs,
                ])
                .args(sbatch);
            command.arg("--wrap").arg(format!(
                "exec {line} --shard \"$SLURM_ARRAY_TASK_ID\"/{count}"
            ));
            let output = command
                .output()
                .context("cannot run sbatch; use --slurm on a host that can submit jobs")?;
            ensure!(
                !output.stdout.is_empty(),
                "sbatch refused the job: {}",
                String::from_utf8_lossy(&output.stderr).trim()
            );
        }
        Ok(())
    }
}
