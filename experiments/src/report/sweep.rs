//! A sweep's report and files.

use serde_json::{Value, json};

use super::blocks::{Block, to_text};
use super::commands::describe_commands;
use super::copies::describe_loss;
use super::explanation::LENGTHS_ARE_KNOWN;
use super::headline::describe_evidence;
use super::output::{Report, percent};
use super::page::Page;
use super::sweep_differences::paired_differences;
use super::sweep_figures::{points_json, write_csv};
use super::sweep_infeasible::describe_infeasible;
use super::sweep_labels::{Labeller, describe};
use super::sweep_tables::{classes_table, points_table};
use super::{sizing, speedups, sweep_curves, sweep_plots};
use crate::error::Result;
use crate::metrics::FORMAT;
use crate::out_dir::{OutDir, ResultKind, StagedResult};
use crate::scenario::{Deployment, Scenario};
use crate::sweep::{Aim, PointResult, ShardResult, SweepResult};

/// The most points that are named as losing to recomputing.
const MAX_SHOWN: usize = 12;

/// A sweep's points, and the winner with its launch commands. Its files are `sweep.json`, `points.csv`, plots and a
/// page.
pub fn sweep(sweep: &SweepResult, out: Option<&OutDir>) -> Result<Report> {
    let points = points_json(sweep);
    let mut json = json!({"format": FORMAT, "kind": "simulated", "points": points, "pruned": sweep.pruned, "winner": null});
    if let Some(index) = sweep.winner_index() {
        let deployment = sweep.scenario(&sweep.points[index])?.deploy()?;
        deployment.log_warnings();
        json["winner"] = winner_json(sweep, index, &deployment);
    }
    if sweep.aim == Aim::Speedups {
        json["speedups"] = json!(sweep.speedup_gains());
    }
    let account = SweepAccount::new(sweep)?;
    let text = account.to_text();
    if let Some(out) = out {
        let mut files = StagedResult::new(out, ResultKind::Sweep);
        files.write("points.csv", |file| write_csv(&sweep.points, &points, file))?;
        account.into_page()?.write(&mut files)?;
        files.commit(&json)?;
    }
    Ok(Report::new(json, text))
}

pub(crate) fn sweep_page(sweep: &SweepResult) -> Result<Page> {
    SweepAccount::new(sweep)?.into_page()
}

/// What there is to say of a sweep. A terminal shows its last lines, and a page its first, so their orders differ.
struct SweepAccount<'a> {
    sweep: &'a SweepResult,
    labeller: Labeller<'a>,
    title: String,
    points: Vec<Block>,
    differences: Vec<Block>,
    notes: Vec<Block>,
    winner: Vec<Block>,
}

impl<'a> SweepAccount<'a> {
    fn new(sweep: &'a SweepResult) -> Result<Self> {
        let labeller = Labeller::new(sweep);
        let mut title = "Simulated sweep".to_owned();
        let mut winner = Vec::new();
        if let Some(index) = sweep.winner_index() {
            let scenario = sweep.scenario(&sweep.points[index])?;
            title += &format!(": {}", scenario.model_name());
            if sweep.aim != Aim::FewestGpus {
                title += &format!(" on {}", scenario.profile().device.name);
            }
            winner = describe_winner(sweep, index, &scenario, &labeller)?;
        } else if sweep.aim == Aim::Speedups {
            title += &format!(": {}", sweep.scenario(&sweep.points[0])?.title());
        }
        Ok(Self {
            sweep,
            title,
            points: describe_points(sweep, &labeller),
            differences: paired_differences(sweep, &labeller),
            notes: notes(sweep, &labeller),
            winner,
            labeller,
        })
    }

    fn to_text(&self) -> String {
        let blocks = [
            &self.points[..],
            &self.differences,
            &self.notes,
            &self.winner,
        ];
        format!("{}\n{}", self.title, to_text(&blocks.concat()))
    }

    fn into_page(self) -> Result<Page> {
        let mut plots = Vec::new();
        if matches!(self.sweep.aim, Aim::Grid | Aim::MostLoad) {
            plots = sweep_curves::all(self.sweep, &self.labeller)?;
            plots.push(sweep_plots::front(self.sweep, &self.labeller)?);
        }
        Ok(Page {
            title: self.title,
            blocks: [self.differences, self.winner, self.points, self.notes].concat(),
            plots,
            scenario: Some(self.sweep.base.document.sections().to_string()),
        })
    }
}

/// One shard of a sweep. Its JSON has the shard's own points.
pub fn shard(shard: &ShardResult) -> Result<Report> {
    let mut json = sweep(&shard.sweep, None)?.json;
    json["repeated"] = shard.repeated.into();
    let text = if shard.repeated {
        "This shard had run before, and its results were kept."
    } else {
        "This shard is done."
    };
    Ok(Report::new(json, text.into()))
}

fn tied_points(sweep: &SweepResult) -> Vec<usize> {
    (0..sweep.points.len())
        .filter(|&other| sweep.points[other].tied)
        .collect()
}

fn winner_json(sweep: &SweepResult, index: usize, deployment: &Deployment) -> Value {
    let settings = &sweep.points[index].settings;
    let mut json = json!({"index": index, "settings": settings, "commands": deployment.launch_commands(), "tied": tied_points(sweep)});
    if let Some(range) = sizing::range_json(sweep) {
        json["range"] = range;
    }
    json
}

fn describe_winner(
    sweep: &SweepResult,
    index: usize,
    scenario: &Scenario,
    labeller: &Labeller,
) -> Result<Vec<Block>> {
    let Ok(result) = &sweep.points[index].result else {
        return Ok(Vec::new());
    };
    let mut blocks = vec![Block::Heading("The best point")];
    if sweep.aim == Aim::FewestGpus {
        blocks.extend(sizing::describe_answer(sweep, scenario, result)?);
    } else {
        blocks.push(name_winner(sweep, index, scenario, labeller).into());
        blocks.extend(describe_ties(tied_points(sweep).len()).map(Block::Sentence));
    }
    blocks.extend(describe_evidence(&result.runs[0].summary).map(|fact| Block::Facts(vec![fact])));
    blocks.extend(describe_commands(&scenario.deploy()?));
    Ok(blocks)
}

fn name_winner(
    sweep: &SweepResult,
    index: usize,
    scenario: &Scenario,
    labeller: &Labeller,
) -> String {
    let measure = match sweep.load_axis {
        Some(_) => "load within the SLO",
        None if scenario.has_slo() => "goodput per GPU",
        None => "throughput per GPU",
    };
    let mut name = describe(&labeller.labels_at(index));
    if name.is_empty() {
        name = "the scenario as it is".into();
    }
    format!("The most {measure}: {name}")
}

fn describe_points(sweep: &SweepResult, labeller: &Labeller) -> Vec<Block> {
    let of_points = match sweep.aim {
        Aim::Speedups => return speedups::describe_gains(sweep),
        Aim::FewestGpus => sizing::table(sweep, labeller),
        Aim::Grid | Aim::MostLoad => points_table(sweep, labeller),
    };
    let tables = [of_points, classes_table(sweep, labeller)];
    let mut blocks = vec![Block::Heading("Points")];
    blocks.extend(tables.into_iter().flatten().map(Block::Table));
    blocks
}

/// How to read the tables, and what they leave out.
fn notes(sweep: &SweepResult, labeller: &Labeller) -> Vec<Block> {
    let results = || sweep.finished().map(|(_, result)| result);
    let summaries = || {
        results()
            .flat_map(|result| &result.runs)
            .map(|run| &run.summary)
    };
    let compares_policies = !sweep.baselines().is_empty();
    let mut notes = Vec::new();
    let seeds = results().next().map_or(1, |result| result.runs.len());
    if results().any(PointResult::depends_on_seed) {
        let star = if compares_policies {
            ", and a star marks a difference beyond it"
        } else {
            ""
        };
        notes.push(format!(
            "± is a 95% confidence interval over {seeds} seeds{star}."
        ));
    } else if seeds > 1 {
        notes.push("Nothing in this workload is drawn at random, so all seeds give the same run, and there are no intervals.".into());
    } else if compares_policies {
        notes.push("With --seeds 5, say, the differences get confidence intervals.".into());
    }
    let longest = results().map(|result| result.lengthened_by).max();
    if let Some(times @ 2..) = longest {
        notes.push(format!(
            "To show that a load can be kept up, the runs are up to {times} times as long as the workload."
        ));
    }
    if sweep.aim != Aim::Speedups && results().any(|result| result.max_load_interval.is_some()) {
        notes.push("In brackets is where 80% of measurements would fall.".into());
    }
    if results().any(|result| !sweep.meets_slo(result)) {
        notes.push(format!(
            "Only points with {} of their requests in the SLO, and of each class's, can be on the front.",
            percent(sweep.attainment)
        ));
    }
    if compares_policies && summaries().any(|summary| summary.max_tokens_reveals_length) {
        notes.push(LENGTHS_ARE_KNOWN.into());
    }
    if summaries().any(|summary| summary.fcfs_takeovers > 0) {
        notes.push("At some points fcfs had to take over from the policy; fcfs_takeovers in points.csv says how often.".into());
    }
    if sweep.aim == Aim::FewestGpus && sweep.winner().is_none() {
        notes.push("No deployment meets the SLO at this traffic.".into());
    }
    if sweep.aim == Aim::MostLoad {
        let measured = results().count();
        let pruned = sweep.pruned.len();
        notes.push(format!(
            "{measured} of the candidates had their most load measured, and {pruned} more cannot come near the best one's."
        ));
    }
    notes.extend(describe_losses(sweep, labeller));
    notes.extend(describe_infeasible(sweep, labeller));
    notes.into_iter().map(Block::Sentence).collect()
}

fn describe_ties(count: usize) -> Option<String> {
    let subject = match count {
        0 => return None,
        1 => "One other candidate is".to_owned(),
        _ => format!("{count} other candidates are"),
    };
    Some(format!(
        "{subject} tied with it: the simulator's error between layouts is larger than their difference."
    ))
}

/// The points whose copies were slower than computing their tokens again, with the figures of the first seed.
fn describe_losses(sweep: &SweepResult, labeller: &Labeller) -> Vec<String> {
    let mut lines = Vec::new();
    for (index, result) in sweep.finished() {
        if let Some(loss) = describe_loss(&result.runs[0].summary) {
            lines.push(match describe(&labeller.labels_at(index)).as_str() {
                "" => format!("The link {loss}."),
                name => format!("With {name}, the link {loss}."),
            });
        }
    }
    if lines.len() > MAX_SHOWN {
        let others = lines.split_off(MAX_SHOWN).len();
        lines.push(format!(
            "It does so at {others} more points; points.csv has their times."
        ));
    }
    lines
}
