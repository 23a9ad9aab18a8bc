//! Many simulations, and what to make of them.

mod grid;
mod launch_command;
mod point;
mod report;
mod search;
pub(crate) mod shards;
mod store;

use anyhow::{Result, ensure};
pub(crate) use grid::Dial;
use grid::{Grid, Settings};
use point::Point;
use rayon::prelude::*;
use store::Store;

use crate::registry::Plugins;
use crate::report::{OutDir, progress_bar};
use crate::scenario::{Scenario, Source};

pub(crate) struct Sweep<'a> {
    base: Source,
    grid: Grid,
    store: Store,
    plugins: &'a Plugins,
}

/// What a sweep found.
pub(crate) struct Findings {
    points: Vec<Point>,
    /// Candidates of a search that cannot win, and so were not simulated.
    pruned: Vec<Settings>,
}

impl<'a> Sweep<'a> {
    /// With `out`, each simulation's result is kept there as soon as it is known, and is not computed again.
    pub(crate) fn new(
        mut base: Source,
        plugins: &'a Plugins,
        out: Option<&OutDir>,
    ) -> Result<Self> {
        let grid = Grid::take_from(&mut base)?;
        let sweep = Self {
            base,
            grid,
            store: Store::open(out)?,
            plugins,
        };
        // A mistake that every point has is the scenario's.
        let mut scenarios = sweep
            .grid
            .points
            .iter()
            .map(|settings| sweep.scenario(settings));
        let first = scenarios.next().expect("a sweep has a point");
        let scenario = first.or_else(|error| scenarios.find_map(Result::ok).ok_or(error))?;
        scenario.load_workload().map(drop).or_else(|error| {
            if sweep.grid.varies("workload.") {
                Ok(())
            } else {
                Err(error)
            }
        })?;
        ensure!(
            sweep.grid.dial().is_none() || scenario.slo != Default::default(),
            "the most load is that which meets the SLO, and there is none; set slo.ttft_ms or slo.tpot_ms"
        );
        Ok(sweep)
    }

    fn scenario(&self, settings: &Settings) -> Result<Scenario> {
        let mut source = self.base.clone();
        settings
            .iter()
            .try_for_each(|(key, value)| source.set(key, value.clone()))?;
        Scenario::new(&source, self.plugins)
    }

    /// Evaluates the points whose place in the list `is_mine`.
    pub(crate) fn run(&self, is_mine: impl Fn(usize) -> bool) -> Result<Findings> {
        let all = self.grid.gpus.map_or_else(
            || Ok(self.grid.points.clone()),
            |gpus| self.candidates(gpus),
        )?;
        let mine: Vec<Settings> = all
            .into_iter()
            .enumerate()
            .filter(|&(index, _)| is_mine(index))
            .map(|(_, each)| each)
            .collect();
        let bar = progress_bar(mine.len() as u64, "points");
        if self.grid.gpus.is_some() && !self.grid.exhaustive {
            return Ok(self.search(mine, &bar));
        }
        let points = mine
            .into_par_iter()
            .with_max_len(1)
            .map(|settings| self.evaluate(settings, None))
            .inspect(|_| bar.inc(1));
        Ok(Findings {
            points: points.collect(),
            pruned: Vec::new(),
        })
    }
}
