//! The infeasible points of a sweep, by their causes.

use std::mem::{Discriminant, discriminant};

use indexmap::IndexMap;
use twinfer_model::ModelError;

use super::point::Point;
use super::result::SweepResult;
use crate::error::{Error, ErrorKind};

/// What reasons have in common that differ only in their figures.
#[derive(PartialEq, Eq, Hash)]
enum Cause {
    Model(Discriminant<ModelError>),
    Words(String),
}

fn cause_of(reason: &Error) -> Cause {
    match reason.kind() {
        ErrorKind::Model(ModelError::Setting(message)) => {
            Cause::Words(message.replace(char::is_numeric, ""))
        }
        ErrorKind::Model(error) => Cause::Model(discriminant(error)),
        ErrorKind::Refused { rule, .. } => Cause::Words((*rule).into()),
        ErrorKind::Setting { key, .. } => Cause::Words(key.clone()),
        // What follows a colon is about the one point.
        other => Cause::Words(
            other
                .to_string()
                .split(':')
                .next()
                .unwrap_or_default()
                .into(),
        ),
    }
}

impl SweepResult {
    pub(crate) fn infeasible(&self) -> impl Iterator<Item = (&Point, &Error)> {
        self.points
            .iter()
            .filter_map(|point| Some((point, point.result.as_ref().err()?)))
    }

    /// Each cause's points, in order.
    pub(crate) fn infeasible_by_cause(&self) -> Vec<Vec<(&Point, &Error)>> {
        let mut groups = IndexMap::<Cause, Vec<_>>::new();
        for (point, reason) in self.infeasible() {
            groups
                .entry(cause_of(reason))
                .or_default()
                .push((point, reason));
        }
        groups.into_values().collect()
    }

    /// Gives cures to the first point of each cause, which is the one that a report shows.
    pub(super) fn advise_on_each_cause(&mut self) {
        let mut causes = Vec::new();
        for index in 0..self.points.len() {
            let point = &self.points[index];
            if let Err(reason) = &point.result
                && let cause @ Cause::Model(_) = cause_of(reason)
                && !causes.contains(&cause)
                && let Ok(scenario) = self.scenario(point)
                && let Err(advised) = scenario.deploy()
            {
                causes.push(cause);
                self.points[index].result = Err(advised);
            }
        }
    }
}
