//! A table of measured runs, a row each. docs/validation.md lists the columns, and what is assumed of an empty one.

mod cells;
mod corrections;
mod releases;
mod stated_run;

use self::cells::Cells;
pub(super) use self::corrections::{CORRECTION_COLUMNS, Corrections};
use self::stated_run::StatedRun;
use super::labels::{self, LABEL_COLUMNS, Label};
use super::measurement::{Figure, Measurement, Metric, RowId, Statistic};
use crate::error::{Error, Result};
use crate::input::CsvTable;

/// The caveat of a run that the rest of its own sweep contradicts.
const OUTLIER: &str = "outlier";
/// The caveat of a run whose first requests paid for compilation.
const COLD_START: &str = "cold_start";

pub(super) fn read(text: &str, corrections: &Corrections) -> Result<Vec<Measurement>> {
    let table = CsvTable::new(
        text,
        &[&["model"], &["gpu"], &["engine"], &["isl"], &["osl"]],
    )?;
    let mut number = 0;
    let measurements = table.rows(|row| {
        number += 1;
        measurement(&Cells::new(row, corrections)?, number)
    })?;
    if measurements.is_empty() {
        return Err(Error::malformed("it has no rows; add one"));
    }
    Ok(measurements)
}

/// A cell that cannot be read is an error in the file, where a run that cannot be simulated is only skipped.
fn measurement(cells: &Cells, number: u64) -> Result<Measurement> {
    let id = match cells.id {
        "" => RowId::Number(number),
        text => text
            .parse()
            .map_or_else(|_| RowId::Text(text.into()), RowId::Number),
    };
    let run = StatedRun::read(cells)?;
    let unknown_label = unknown_label(cells)?;
    let stated = match &unknown_label {
        Some(label) => Err(label.reason.clone()),
        None => run.settings().map_err(|reason| reason.to_string()),
    };
    let (settings, unmodelled_flags) = match stated {
        Ok((settings, unmodelled)) => (Ok(settings), unmodelled),
        Err(reason) => (Err(reason), Vec::new()),
    };
    Ok(Measurement {
        id,
        result_file: None,
        settings,
        figures: figures(cells)?,
        unmodelled_flags,
        unknown_label,
    })
}

/// The first of the row's words that names nothing which is modelled. Its model and its GPU are looked up later.
fn unknown_label(cells: &Cells) -> Result<Option<Label>> {
    for column in LABEL_COLUMNS {
        let label = cells.text(column)?;
        if let Some(reason) = labels::why_unknown(column, &label.to_lowercase()) {
            return Ok(Some(Label {
                column,
                text: label.into(),
                reason,
            }));
        }
    }
    Ok(None)
}

/// For each metric, the first of its columns that is filled in. A median is compared with the simulated median.
fn figures(cells: &Cells) -> Result<Vec<Figure>> {
    let column = |name: &str, statistic: Statistic| -> Result<Option<Figure>> {
        let value = cells.positive(name)?;
        Ok(value.map(|value| Figure::new(statistic, value)))
    };
    let mean_ttft = column("ttft_mean_ms", Statistic::MEAN_TTFT)?;
    let median_ttft = column("ttft_p50_ms", Statistic::MEDIAN_TTFT)?;
    let ttft = mean_ttft.or(median_ttft);

    let mean_tpot = column("tpot_mean_ms", Statistic::MEAN_TPOT)?;
    let median_tpot = column("tpot_p50_ms", Statistic::MEDIAN_TPOT)?;
    let user_rate = cells.positive("tok_s_per_user")?;
    let tpot_from_rate = user_rate.map(|rate| Figure::new(Statistic::MEDIAN_TPOT, 1e3 / rate));
    let tpot = mean_tpot.or(median_tpot).or(tpot_from_rate);

    let total = column("total_tok_s_per_gpu", Statistic::TOTAL_TOKENS_PER_GPU)?;
    let output = column("output_tok_s_per_gpu", Statistic::OUTPUT_TOKENS_PER_GPU)?;
    let mut figures: Vec<Figure> = [ttft, tpot, total.or(output)]
        .into_iter()
        .flatten()
        .collect();

    let caveats = cells.word("caveats")?;
    for figure in &mut figures {
        let is_cold = figure.statistic.metric == Metric::Ttft && caveats.contains(COLD_START);
        figure.is_trusted = !is_cold && !caveats.contains(OUTLIER);
    }
    Ok(figures)
}
