//! What a request finds in the lower tiers: vLLM's `get_num_new_matched_tokens`. Nothing here
//! changes them.

use std::ops::Range;

use super::tiers::{LowerTiers, ReadableRun};
use crate::block_label::BlockLabel;
use crate::config::Config;
use crate::copy::BlockKind;
use crate::request::Request;

/// All counts are of blocks from the request's start.
pub(crate) enum Lookup {
    /// Part of the hit is still being stored, or is being loaded for another request.
    Wait,
    Found {
        /// Where the request can resume. If that is no further than on the GPU, it loads nothing.
        hit: u32,
        /// How far the attention blocks match, in a model that needs a state or a window too.
        matched: Option<u32>,
    },
}

#[derive(Clone, Copy, PartialEq)]
enum Presence {
    Missing,
    BeingWritten,
    Readable,
}

/// How far one group of layers can resume.
struct GroupFind {
    end: u32,
    is_being_written: bool,
}

/// One request's lookup, from where its hit on the GPU ends.
struct Search<'a> {
    tiers: &'a LowerTiers,
    config: &'a Config,
    request: &'a Request,
    on_gpu: u32,
}

impl LowerTiers {
    /// Makes the lookups of a request that is waiting for memory cheap, for as long as nothing is evicted.
    pub(crate) fn watch(&mut self, config: &Config, request: &Request, on_gpu: u32) {
        let known = self.known_readable(request);
        let limit = config.full_attention_blocks(request.num_tokens() / config.block_size);
        let is_readable = |entry| self.readable(request.block_hash(entry)).is_some();
        let mut end = on_gpu;
        while end < limit && is_readable(end) {
            end = past(&known, end);
        }
        self.last_readable_run = Some(ReadableRun {
            arrival_order: request.arrival_order,
            num_evicted: self.num_evicted(),
            entries: on_gpu..end,
        });
    }

    fn known_readable(&self, request: &Request) -> Range<u32> {
        match &self.last_readable_run {
            Some(run)
                if run.arrival_order == request.arrival_order
                    && run.num_evicted == self.num_evicted() =>
            {
                run.entries.clone()
            }
            _ => 0..0,
        }
    }

    /// `on_gpu` is the request's hit in the GPU's prefix cache, in blocks.
    pub(crate) fn look_up(&self, config: &Config, request: &Request, on_gpu: u32) -> Lookup {
        let search = Search {
            tiers: self,
            config,
            request,
            on_gpu,
        };
        search.run()
    }
}

/// The next entry after `entry` that is not `known` to be readable.
fn past(known: &Range<u32>, entry: u32) -> u32 {
    if known.contains(&entry) {
        known.end
    } else {
        entry + 1
    }
}

impl Search<'_> {
    /// Asks every group in turn, until none shortens the hit.
    fn run(&self) -> Lookup {
        let mut hit = self.furthest_possible();
        let mut matched = None;
        while hit > self.on_gpu {
            let hit_before = hit;
            let mut must_wait = false;
            for (kind, group) in self.groups() {
                let found = self.find(kind, group, hit);
                if found.is_being_written {
                    must_wait = true;
                    continue;
                }
                hit = found.end;
                if hit == self.on_gpu {
                    return Lookup::Found { hit, matched };
                }
                if kind == BlockKind::Attention && self.config.needs_resume_points() {
                    matched.get_or_insert(hit);
                }
            }
            if hit == hit_before {
                if must_wait || self.is_being_loaded(hit) {
                    return Lookup::Wait;
                }
                return Lookup::Found { hit, matched };
            }
        }
        let hit = self.on_gpu;
        Lookup::Found { hit, matched }
    }

    /// Only a model of full attention can load its last token and then compute it again.
    fn furthest_possible(&self) -> u32 {
        let config = self.config;
        let must_leave_a_token = config.needs_resume_points() || config.num_speculative_tokens > 0;
        let num_tokens = self.request.num_tokens() - u32::from(must_leave_a_token);
        let furthest = num_tokens / config.block_size;
        if config.drops_last_hit_block() && !config.only_window_groups {
            let matched = self.find_unbroken_run(furthest).end;
            return matched.saturating_sub(1);
        }
        furthest
    }

    /// Full attention first.
    fn groups(&self) -> impl Iterator<Item = (BlockKind, usize)> {
        let groups_of = |kind, count: u32| (0..count as usize).map(move |group| (kind, group));
        groups_of(BlockKind::Attention, self.config.full_attention_blocks(1))
            .chain(groups_of(BlockKind::State, self.config.state.groups()))
            .chain(groups_of(BlockKind::Window, self.config.window_groups))
    }

    /// The entries that a group of this `kind` must load to resume at `end`.
    fn entries_to_load(&self, kind: BlockKind, end: u32) -> Range<u32> {
        let first = match kind {
            BlockKind::Attention => 0,
            BlockKind::State => end - 1,
            BlockKind::Window => self.config.window_before(end).start,
        };
        first.max(self.on_gpu)..end
    }

    fn find(&self, kind: BlockKind, group: usize, limit: u32) -> GroupFind {
        if kind == BlockKind::Attention {
            return self.find_unbroken_run(limit);
        }
        let presence = |entry| self.presence(BlockLabel::new(kind, group, entry));
        let mut end = limit;
        while end > self.on_gpu {
            let mut entries = self.entries_to_load(kind, end);
            let is_missing = |&entry: &u32| presence(entry) == Presence::Missing;
            let Some(missing) = entries.clone().rfind(is_missing) else {
                let is_being_written =
                    entries.any(|entry| presence(entry) == Presence::BeingWritten);
                return GroupFind {
                    end,
                    is_being_written,
                };
            };
            end = missing;
        }
        GroupFind {
            end,
            is_being_written: false,
        }
    }

    fn find_unbroken_run(&self, limit: u32) -> GroupFind {
        let mut found = GroupFind {
            end: self.on_gpu,
            is_being_written: false,
        };
        let known = self.tiers.known_readable(self.request);
        while found.end < limit {
            match self.presence(BlockLabel::attention(found.end)) {
                Presence::Missing => break,
                Presence::BeingWritten => found.is_being_written = true,
                Presence::Readable => {}
            }
            found.end = past(&known, found.end).min(limit);
        }
        found
    }

    /// A block that is being written to storage counts as missing, since the copy may be another
    /// worker's, whose end this one would not hear of.
    fn presence(&self, label: BlockLabel) -> Presence {
        let hash = label.hash(self.request);
        if self.tiers.readable(hash).is_some() {
            Presence::Readable
        } else if self.tiers.host.find(hash).is_some() {
            Presence::BeingWritten
        } else {
            Presence::Missing
        }
    }

    fn is_being_loaded(&self, hit: u32) -> bool {
        if self.tiers.being_loaded.is_empty() {
            return false;
        }
        self.groups().any(|(kind, group)| {
            self.entries_to_load(kind, hit).any(|entry| {
                let hash = BlockLabel::new(kind, group, entry).hash(self.request);
                self.tiers.being_loaded.contains(&hash)
            })
        })
    }
}
