//! Which pairs of prefill and decode replicas are worth a search, from the fewest that each role needs by itself.

use super::counts::fewest;
use super::family::{Candidate, Family, Replica, Shelf};
use crate::error::Result;
use crate::sweep::evaluation::{attempt, try_map};
use crate::sweep::evaluator::Evaluator;
use crate::sweep::trial::Trial;

/// The other role has so many times the replicas that can serve whole requests, and so holds nothing back.
const PARTNER_OVERSIZE: u32 = 2;
/// Nor does the link between them, whose rate depends on how many GPUs there are.
const PARTNER_GB_PER_S: f64 = 1e6;

pub(super) struct Floors<'a> {
    pub(super) evaluator: &'a Evaluator,
    /// The best replica that serves whole requests, and how many of it do.
    pub(super) leader: (&'a Replica, u32),
    pub(super) max_cost: f64,
    pub(super) max_excess: f64,
}

impl Floors<'_> {
    pub(super) fn splits_of(&self, shelf: &Shelf) -> Result<Vec<Candidate>> {
        let mut viable = Vec::new();
        for (role, replicas) in shelf.by_role.iter().enumerate() {
            let floors = try_map(replicas, |replica| self.floor(shelf, role, replica))?;
            viable.push(Vec::from_iter(
                replicas
                    .iter()
                    .zip(floors)
                    .filter_map(|(replica, floor)| Some((replica, floor?))),
            ));
        }
        let mut splits = Vec::new();
        for &(prefill, least_prefill) in &viable[0] {
            for &(decode, least_decode) in &viable[1] {
                let family = Family {
                    common: shelf.common.clone(),
                    roles: vec![prefill.clone(), decode.clone()],
                };
                let least = vec![least_prefill, least_decode];
                splits.push(Candidate { family, least });
            }
        }
        Ok(splits)
    }

    /// The fewest of `replica` in `role` that are not hopeless. `None` if all are that cost little enough.
    fn floor(&self, shelf: &Shelf, role: usize, replica: &Replica) -> Result<Option<u32>> {
        let most = ((self.max_cost / replica.cost) as u32).min(replica.max_count);
        let (leader, leaders) = self.leader;
        let partner = shelf.combined.iter().find(|each| each.is_like(leader));
        let Some(partner) = partner.filter(|_| !self.evaluator.grid.exhaustive) else {
            return Ok((most > 0).then_some(1));
        };
        let mut family = Family {
            common: shelf.common.clone(),
            roles: vec![partner.clone(); 2],
        };
        family.roles[role] = replica.clone();
        family
            .common
            .insert("hardware.transfer_gb_per_s".into(), PARTNER_GB_PER_S.into());
        fewest(1..=most, 1, |count| {
            let mut counts = [PARTNER_OVERSIZE * leaders; 2];
            counts[role] = count;
            // The engine may refuse this pair and not another, so that is not asked.
            let is_hopeless = attempt(|| {
                let deployment = self
                    .evaluator
                    .scenario(&family.settings(&counts))?
                    .deploy_without_advice()?;
                Trial::at_own_load(self.evaluator, deployment)?
                    .is_hopeless_at_own_load(self.max_excess)
            })?;
            Ok((!is_hopeless.unwrap_or(false)).then_some(count))
        })
    }
}
