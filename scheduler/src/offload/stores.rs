//! What a request leaves in the lower tiers: vLLM's `prepare_store`.

use super::tiers::{LowerTiers, RequestOffload, recency_within_use};
use crate::block_label::BlockLabel;
use crate::copy::{BlockCopy, BlockKind, Place, Tier};
use crate::eviction::Evictor;
use crate::request::Request;
use crate::units::{BlockId, Nanos};

/// What the lower tiers take of an offer. They hold every block that these copies name.
#[derive(Default)]
pub(crate) struct Accepted {
    /// From the GPU to the host.
    pub(crate) store: Vec<BlockCopy>,
    /// From there to the storage tier, once the store has ended.
    pub(crate) spill: Vec<BlockCopy>,
    /// The first block that did not fit.
    pub(crate) refused: Option<BlockLabel>,
}

impl LowerTiers {
    /// Whether it is of no use to offer a request's entries before `end` once more. A request offers
    /// what did not fit in every step, which would take time in proportion to its prompt.
    pub(crate) fn would_refuse_again(
        &self,
        request: &Request,
        offload: &RequestOffload,
        end: u32,
        now: Nanos,
    ) -> bool {
        let first = BlockLabel::attention(offload.cursor).hash(request);
        offload.seen_until >= end && self.host.is_full(now) && self.host.find(first).is_none()
    }

    /// Makes room on the host for the `offered` blocks of the GPU that it lacks, from the first on.
    pub(crate) fn offer(
        &mut self,
        request: &Request,
        offered: &[(BlockLabel, BlockId)],
        offload: &mut RequestOffload,
        evictor: &mut Evictor,
    ) -> Accepted {
        let mut missing = Vec::new();
        let mut present = Vec::new();
        let mut first_unseen = None;
        for &(label, gpu_block) in offered {
            let on_host = self.host.find(label.hash(request));
            if on_host.is_none_or(|id| self.host.is_written(id)) {
                self.see(request, label, offload, evictor);
            } else if !offload.has_seen(label) {
                first_unseen.get_or_insert(label.entry);
            }
            match on_host {
                Some(id) => present.push(id),
                None => missing.push((label, gpu_block)),
            }
        }
        let offer_end = offered.last().map_or(0, |(label, _)| label.entry + 1);
        let is_state = offered
            .iter()
            .any(|(label, _)| label.kind == BlockKind::State);
        if !is_state {
            offload.seen_until = first_unseen.unwrap_or(offer_end);
        }
        if missing.is_empty() {
            return Accepted::default();
        }

        // An offer never evicts its own blocks.
        for &id in &present {
            self.host.hold(id);
        }
        let accepted = self.accept(request, &missing, offload, evictor);
        for &id in &present {
            self.host.release(id);
        }
        accepted
    }

    fn accept(
        &mut self,
        request: &Request,
        missing: &[(BlockLabel, BlockId)],
        offload: &mut RequestOffload,
        evictor: &mut Evictor,
    ) -> Accepted {
        let mut accepted = Accepted::default();
        let storage_use = self.storage.as_mut().map(|storage| storage.next_use());
        for &(label, gpu_block) in missing {
            let recency = self.recency_on_host(label, offload);
            let Some(host_block) = self.host.allocate_cached(request, label, recency, evictor)
            else {
                accepted.refused = Some(label);
                break;
            };
            let on_host = Place::new(Tier::Host, host_block);
            accepted.store.push(BlockCopy {
                kind: label.kind,
                from: Place::new(Tier::Gpu, gpu_block),
                to: on_host,
            });

            if let (Some(storage), Some(number)) = (&mut self.storage, storage_use)
                && storage.find(label.hash(request)).is_none()
                && let Some(storage_block) = storage.allocate_cached(
                    request,
                    label,
                    recency_within_use(number, label),
                    evictor,
                )
            {
                self.host.hold(host_block);
                accepted.spill.push(BlockCopy {
                    kind: label.kind,
                    from: on_host,
                    to: Place::new(Tier::Storage, storage_block),
                });
            }
        }
        accepted
    }
}
