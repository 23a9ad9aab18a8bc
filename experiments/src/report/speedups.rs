//! The answer to `sweep --speedups`.

use super::blocks::Block;
use super::output::readable;
use super::sweep_tables::name_of_load;
use super::table::Table;
use crate::sweep::{SPEEDUP_FACTOR, SweepResult};

pub(super) fn describe_gains(sweep: &SweepResult) -> Vec<Block> {
    let load = |load: Option<f64>| load.map_or("none".into(), readable);
    let own = sweep.points[0]
        .result
        .as_ref()
        .ok()
        .and_then(|result| result.max_load);
    let mut rows = vec![vec!["nothing".into(), load(own), String::new()]];
    for each in sweep.speedup_gains() {
        let gain = each.gain.map(|gain| format!("{:+.0}%", 100.0 * gain));
        rows.push(vec![
            each.kind.into(),
            load(each.max_load),
            gain.unwrap_or_default(),
        ]);
    }
    let header = [
        &format!("{SPEEDUP_FACTOR} times as fast"),
        name_of_load(sweep),
        "gain",
    ];
    vec![
        Block::Heading("What a faster kernel is worth"),
        Table::new(&header, 1, rows).into(),
        "Each load is the most within the SLO, and is found to 2%, so a gain that small may be chance.".to_owned().into(),
    ]
}
